"""Rank 0's ports, and how the other ranks dial them. Whatever else connects is dropped, and delays nobody."""

import contextlib
import secrets
import selectors
import socket
import struct
import time
from datetime import timedelta
from typing import NamedTuple

from torch.distributed import Store, TCPStore

HELLO = struct.Struct("<32si")  # The group's secret and a rank.
START_TIMEOUT = timedelta(days=1)  # It allows for the slowest rank's start. The launcher watches for dead ranks.
MAX_STRANGERS = 64  # This limits the connections that have not identified themselves. The oldest is dropped.


class LeaderAddress(NamedTuple):
    host: str
    port: int
    secret: bytes

    @classmethod
    def find(cls, store: Store) -> "LeaderAddress":
        host, port, secret = store.get("control").decode().split()
        return cls(host, int(port), secret.encode())

    def dial(self, rank: int, timeout: float) -> socket.socket:
        connection = socket.create_connection((self.host, self.port), timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(HELLO.pack(self.secret, rank))
        connection.settimeout(None)
        return connection


class Acceptor:
    """Rank 0's port, which is open until every rank has connected."""

    def __init__(self, store: Store, host: str) -> None:
        self.secret = secrets.token_hex(16)
        self.server = listen(host)
        self.selector = selectors.DefaultSelector()
        self.selector.register(self.server, selectors.EVENT_READ)
        self.strangers: dict[socket.socket, bytes] = {}  # The values are the bytes received so far.
        self.followers: dict[int, socket.socket] = {}  # Connected ranks that `accept` has not returned yet.
        store.set("control", f"{host} {self.server.getsockname()[1]} {self.secret}")

    def accept(self, rank: int, timeout: float) -> socket.socket:
        """Returns the rank's connection, on which `timeout` applies too."""
        deadline = time.monotonic() + timeout
        while rank not in self.followers:
            if time.monotonic() > deadline:
                raise TimeoutError(f"it has not connected in {timeout:g} s")
            ready = [key.fileobj for key, _ in self.selector.select(deadline - time.monotonic())]
            for stranger in [each for each in self.strangers if each in ready]:
                self._hear(stranger)
            if self.server in ready:
                self._let_in()
        self.followers[rank].settimeout(timeout)
        return self.followers.pop(rank)

    def close(self) -> None:
        self.selector.close()
        for each in (self.server, *self.strangers):
            each.close()

    def _let_in(self) -> None:
        if len(self.strangers) == MAX_STRANGERS:
            self._forget(next(iter(self.strangers))).close()
        with contextlib.suppress(ConnectionError):
            stranger, _ = self.server.accept()
            self.strangers[stranger] = b""
            self.selector.register(stranger, selectors.EVENT_READ)

    def _hear(self, stranger: socket.socket) -> None:
        try:
            data = stranger.recv(HELLO.size - len(self.strangers[stranger]))
        except OSError:
            data = b""
        hello = self.strangers[stranger] = self.strangers[stranger] + data
        if data and len(hello) < HELLO.size:
            return
        self._forget(stranger)
        if not data or not secrets.compare_digest(HELLO.unpack(hello)[0], self.secret.encode()):
            stranger.close()
            return
        _, rank = HELLO.unpack(hello)
        stranger.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.followers[rank] = stranger

    def _forget(self, stranger: socket.socket) -> socket.socket:
        del self.strangers[stranger]
        self.selector.unregister(stranger)
        return stranger


def open_store(host: str) -> TCPStore:
    """Open a TCPStore on this host's address only. By default it would listen on every interface."""
    server = listen(host)
    port = server.getsockname()[1]
    return TCPStore(host, port, is_master=True, timeout=START_TIMEOUT, master_listen_fd=server.detach())


def join_store(host: str, port: int) -> TCPStore:
    return TCPStore(host, port, timeout=START_TIMEOUT)


def listen(host: str) -> socket.socket:
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
