"""The back end that spreads sites over worker processes on this machine.

A forked worker inherits the examples and the model, and shares their memory with its parent. A
call's arguments are written once, into memory that all workers read. A worker sums a whole block
of sites before it answers.
"""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, Self

import torch

from potluck.core import messages
from potluck.core.errors import PotluckError, RunError
from potluck.core.steps import Reducer
from potluck.engine.calls import Answers, Call, Errand, fold_block, reducers_of
from potluck.engine.devices import keep_freed_memory
from potluck.engine.host import Host
from potluck.simulation.inprocess import InProcess
from potluck.simulation.mailbox import Mailbox, Slip
from potluck.simulation.shipping import ship

WAITING_BYTES = 2**30
"""How much in answers may wait for an earlier block before workers are held back."""


class WorkerError(Exception):
    """The traceback of an error in a worker."""


@dataclass
class _Worker:
    process: BaseProcess
    pipe: Connection
    box: Mailbox
    """Carries the sites' own arguments there, and then their answers back."""
    block: int | None = None


class Workers(InProcess):
    """A context. The host must have adopted its agreement before it is entered."""

    def __init__(self, host: Host, count: int, threads: int) -> None:
        super().__init__(host)
        self._count = count
        self._threads = threads
        self._workers: list[_Worker] = []

    def __enter__(self) -> Self:
        forks = can_fork(self.host, self._threads)
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        host = self.host if forks else ship(self.host)
        self._shared = Mailbox()
        for _ in range(self._count):
            (ours, theirs), box = context.Pipe(), Mailbox()
            arguments = (host, self._threads, theirs, self._shared, box)
            process = context.Process(target=_serve, args=arguments, daemon=True)
            process.start()
            theirs.close()
            self._workers.append(_Worker(process, ours, box))
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.process.kill()
        for worker in self._workers:
            worker.process.join()
            worker.pipe.close()
            worker.box.close()
        self._shared.close()

    def deliver(
        self,
        call: Call,
        reducers: Mapping[str, Reducer],
        blocks: list[list[str]],
        errand: Callable[[str], Errand],
    ) -> Iterator[Answers]:
        for worker in self._workers:
            if worker.block is not None:  # left over from a call that failed
                worker.block = None
                with suppress(PotluckError):
                    _receive(worker)
        header = replace(call, send={}), self._shared.put(call.send)
        unsent = list(enumerate(blocks))[::-1]
        waiting: dict[int, Answers] = {}

        def keep_busy() -> None:
            for worker in self._workers:
                if unsent and worker.block is None and _bytes(waiting) < WAITING_BYTES:
                    worker.block, sites = unsent.pop()
                    errands = worker.box.put([vars(errand(site)) for site in sites])
                    _send(worker, (*header, errands))

        for block in range(len(blocks)):
            keep_busy()
            while block not in waiting:
                busy = {w.pipe: w for w in self._workers if w.block is not None}
                for pipe in wait(list(busy)):
                    worker = busy[pipe]  # type: ignore[index]
                    done, worker.block = worker.block or 0, None
                    waiting[done] = _receive(worker)
                keep_busy()
            yield waiting.pop(block)


def can_fork(host: Host, threads: int) -> bool:
    """GPUs, OpenMP's threads and macOS's system libraries do not survive a fork."""
    return sys.platform == "linux" and threads == 1 and host.trainer.compute.device.type == "cpu"


def _bytes(waiting: dict[int, Answers]) -> int:
    return sum(max(note["bytes"] for note in part.notes.values()) for part in waiting.values())


def _send(worker: _Worker, order: object) -> None:
    try:
        worker.pipe.send(order)
    except OSError:
        raise _lost(worker) from None


def _receive(worker: _Worker) -> Answers:
    try:
        slip, failure = worker.pipe.recv()
    except (EOFError, OSError):
        raise _lost(worker) from None
    if failure:
        error, trace = failure
        raise error from (trace and WorkerError(trace))
    return Answers(**messages.copy(worker.box.get(slip)))


def _lost(worker: _Worker) -> RunError:
    worker.process.join()
    return RunError(
        f"A worker ended with status {worker.process.exitcode}, perhaps for lack of memory. "
        "The same command resumes the run; fewer --workers need less."
    )


def _serve(
    host: Host | Callable[[], Host], threads: int, pipe: Connection, shared: Mailbox, box: Mailbox
) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    keep_freed_memory()
    result: tuple[Slip | None, object]
    while True:
        try:
            call, send, errands = pipe.recv()
        except (EOFError, OSError):
            return
        try:
            host = host if isinstance(host, Host) else host()
            result = _answer(host, replace(call, send=shared.get(send)), errands, box), None
        except PotluckError as error:
            cause = error.__cause__
            result = None, (error, cause and "".join(traceback.format_exception(cause)))
        except Exception as error:
            result = None, (RunError(f"{type(error).__name__}: {error}"), traceback.format_exc())
        pipe.send(result)


def _answer(host: Host, call: Call, slip: Slip, box: Mailbox) -> Slip:
    errands = {errand["site"]: Errand(**errand) for errand in messages.copy(box.get(slip))}
    reducers = reducers_of(host.find_step(call.step))
    answers = fold_block(reducers, list(errands), lambda site: host.answer(call, errands[site]))
    return box.put(vars(answers))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
