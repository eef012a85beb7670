"""A relay in front of a store, which can answer 500 in its place."""

from __future__ import annotations

import socket
import socketserver
import threading
from contextlib import suppress

BODY = b"<Error><Code>InternalError</Code><Message>We encountered an internal error.</Message></Error>"
FAILURE = b"HTTP/1.1 500 Internal Server Error\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % len(BODY)


class Relay(socketserver.ThreadingTCPServer):
    """Passes connections on to a port on loopback, unless it is `failing`."""

    daemon_threads = True

    def __init__(self, address: str, port: int) -> None:
        super().__init__((address, 0), _Connection)
        self.port, self.failing, self.failures = port, False, 0
        self.url = f"http://{address}:{self.server_address[1]}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


class _Connection(socketserver.BaseRequestHandler):
    server: Relay

    def handle(self) -> None:
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.server.port)) as store:
            threading.Thread(target=self._pass_answers, args=(store,), daemon=True).start()
            while data := self.request.recv(2**16):
                if self.server.failing:
                    self.server.failures += 1
                    self.request.sendall(FAILURE + (b"" if data.startswith(b"HEAD") else BODY))
                    break
                store.sendall(data)
            store.shutdown(socket.SHUT_RDWR)

    def _pass_answers(self, store: socket.socket) -> None:
        with suppress(OSError):
            while data := store.recv(2**16):
                self.request.sendall(data)
            self.request.shutdown(socket.SHUT_RDWR)
