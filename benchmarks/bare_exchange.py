"""Workload w3 with no framework, on TLS sockets, hashlib and NumPy. `network.py` runs it.

Usage: python bare_exchange.py FOLDER CERTIFICATE SITES VALUES ROUNDS

It prints each round's seconds as JSON. CERTIFICATE is a PEM file that holds a key and its
certificate for 127.0.0.1. docs/benchmarks.md says what is hashed and saved.
"""

import hashlib
import json
import multiprocessing
import os
import socket
import ssl
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

PIECE_VALUES = 2**18


def pieces(array):
    """Cut an array into views that fit the processor's cache."""
    return [array[at : at + PIECE_VALUES] for at in range(0, len(array), PIECE_VALUES)]


def save(buffers, path, sync=False):
    path.unlink(missing_ok=True)  # ext4 would write a truncated file to disk when it is closed
    with path.open("wb") as file:
        file.writelines(buffers)
        if sync:
            file.flush()
            os.fsync(file.fileno())


def receive_into(link, buffer):
    view = memoryview(buffer).cast("B")
    while view:
        if not (count := link.recv_into(view)):
            raise EOFError
        view = view[count:]


def received(link, buffers):
    """Fill and yield each buffer in turn, and then check them against the digest that follows."""
    digest, stated = hashlib.sha256(), bytearray(32)
    for buffer in buffers:
        receive_into(link, buffer)
        digest.update(buffer)
        yield buffer
    receive_into(link, stated)
    if digest.digest() != stated:
        raise ValueError("The checksum is wrong.")


def sent_change(link, weights, constant):
    """Compute, hash, send and yield a site's change piece by piece, and then send its digest."""
    digest, scratch = hashlib.sha256(), np.empty(PIECE_VALUES, np.float32)
    for piece in pieces(weights):
        change = np.add(piece, constant, out=scratch[: len(piece)])
        change -= piece
        digest.update(change)
        link.sendall(change)
        yield change
    link.sendall(digest.digest())


def updated(weights, changes):
    """Add the mean of the changes to the weights, and yield the weights piece by piece."""
    scratch = np.empty(PIECE_VALUES, np.float32)
    for piece, first, *others in zip(pieces(weights), *map(pieces, changes), strict=True):
        total = scratch[: len(piece)]
        total[:] = first
        for change in others:
            total += change
        total /= len(changes)
        piece += total
        yield piece


def site(folder, certificate, port, number, values, rounds):
    context = ssl.create_default_context(cafile=certificate)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    plain, weights = socket.create_connection(("127.0.0.1", port)), np.empty(values, np.float32)
    with context.wrap_socket(plain, server_hostname="127.0.0.1") as link:
        for _ in range(rounds):
            save(received(link, pieces(weights)), folder / f"inbox-{number}")
            save(sent_change(link, weights, np.float32(number + 1)), folder / f"outbox-{number}")


def exchange(link, weights, digest, path):
    """Send the weights to one site, save its change at `path`, and return that file's values."""
    link.sendall(weights)
    link.sendall(digest.result())
    scratch = np.empty(PIECE_VALUES, np.float32)
    save(received(link, (scratch[: len(piece)] for piece in pieces(weights))), path)
    return np.asarray(np.memmap(path, np.float32, "r"))


def run_round(folder, links, weights, number):
    with ThreadPoolExecutor(len(links) + 1) as threads:
        digest = threads.submit(lambda: hashlib.sha256(weights).digest())
        exchanges = [
            threads.submit(exchange, link, weights, digest, folder / f"reply-{site}")
            for site, link in enumerate(links)
        ]
    changes = [done.result() for done in exchanges]
    save(updated(weights, changes), folder / f"round-{number}", sync=True)
    (folder / f"round-{number - 1}").unlink(missing_ok=True)


def main():
    folder, certificate = Path(sys.argv[1]), sys.argv[2]
    sites, values, rounds = map(int, sys.argv[3:])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for number in range(sites):
            arguments = folder, certificate, listener.getsockname()[1], number, values, rounds
            multiprocessing.Process(target=site, args=arguments, daemon=True).start()
        links = [context.wrap_socket(listener.accept()[0], server_side=True) for _ in range(sites)]
    weights, seconds = np.random.default_rng(0).random(values, np.float32), []
    expected = weights[::1000] + rounds * (sites + 1) / 2
    for number in range(rounds):
        started = time.perf_counter()
        run_round(folder, links, weights, number)
        seconds.append(time.perf_counter() - started)
    np.testing.assert_allclose(weights[::1000], expected, rtol=1e-5)
    print(json.dumps(seconds))


if __name__ == "__main__":
    main()
