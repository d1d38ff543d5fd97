"""Proxies on loopback, each of which leads to one port there and nowhere else."""

import contextlib
import select
import socket
import socketserver
import ssl
import threading


class Proxy(socketserver.ThreadingTCPServer):
    """With a certificate it ends TLS. Without one it takes CONNECT, as a company's proxy does."""

    daemon_threads = True

    def __init__(self, certificate=None):
        super().__init__(("127.0.0.1", 0), None)
        self.port = self.server_address[1]
        self.target = None
        """The port that it leads to. Without one, it turns everybody away."""
        self.asked = []
        self._tls = None
        if certificate:
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            self._tls.load_cert_chain(certificate)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def finish_request(self, member, address):
        with contextlib.suppress(OSError):
            if self._tls:
                member = self._tls.wrap_socket(member, server_side=True)
            if self.target is None:
                member.recv(2**16)
                member.sendall(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")
                return
            if not self._tls:
                self.asked.append(member.recv(2**16).split()[1].decode())
                member.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
            with member, socket.create_connection(("127.0.0.1", self.target)) as coordinator:
                _relay({member: coordinator, coordinator: member})


def _relay(sinks):
    for end in sinks:
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    while True:
        for source in select.select(sinks, [], [])[0]:
            if not (chunk := source.recv(2**16)):
                return
            sinks[source].sendall(chunk)
