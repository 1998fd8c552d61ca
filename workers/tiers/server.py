"""Offers a node's cache to the ranks of every node, with a thread for each connection."""

import contextlib
import secrets
import socket
import threading
import time

from latentserve.workers.protocol.connection import GREETING_SECONDS, NUMBER, SECRET_BYTES
from latentserve.workers.protocol.messages import VERSION, Address
from latentserve.workers.tiers.node_cache import NodeCache
from latentserve.workers.tiers.wire import Kind, Mark, Message, Record, Wire, apart

FOR_EVER = 1e9
MAX_STRANGERS = 64  # Callers that have yet to greet. Each holds a thread, so the oldest makes room for the next.


class CacheServer:
    """Serves each caller that knows the secret and speaks this version. Any other is dropped."""

    def __init__(self, cache: NodeCache, host: str) -> None:
        self.cache = cache
        self.listener = socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        self.address = Address(host, self.listener.getsockname()[1], secrets.token_bytes(SECRET_BYTES))
        self.strangers: dict[socket.socket, None] = {}
        threading.Thread(target=self._accept, name="cache listener", daemon=True).start()

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self.listener.accept()
                self.strangers[connection] = None
                threading.Thread(target=self._serve, args=(connection,), name="cache", daemon=True).start()
                for oldest in list(self.strangers)[:-MAX_STRANGERS]:
                    self.strangers.pop(oldest, None)
                    oldest.shutdown(socket.SHUT_RDWR)
            except (OSError, RuntimeError):  # The process has no file or thread to spare.
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            try:
                wire = Wire(connection, GREETING_SECONDS)
                if not self._admits(wire):
                    return
            finally:
                self.strangers.pop(connection, None)
            while True:
                wire.send(self._answer(wire.receive(FOR_EVER, apart)))

    def _admits(self, wire: Wire) -> bool:
        if not secrets.compare_digest(wire.read(SECRET_BYTES), self.address.secret):
            return False
        version = wire.read(NUMBER.size)
        wire.write([NUMBER.pack(VERSION)])
        return version == NUMBER.pack(VERSION)

    def _answer(self, request: Message) -> Message:
        keys = [record.key for record in request.records]
        records = []
        if request.kind == Kind.CONTAINS:
            records = [Record(key) for key, is_there in zip(keys, self.cache.contains(keys), strict=True) if is_there]
        elif request.kind == Kind.GET:
            hits = [(key, *hit) for key, hit in zip(keys, self.cache.read(keys), strict=True) if hit]
            records = [Record(key, sealed, Mark.ON_DISK if tier == "disk" else Mark.NONE) for key, sealed, tier in hits]
        elif request.kind == Kind.MARK_USED:
            records = [Record(key) for key in self.cache.mark_used(prefixes_in(request.records), request.returns)]
        elif request.kind == Kind.DISCARD:
            self.cache.discard(keys)
        else:
            items = [(record.key, record.sealed) for record in request.records]
            self.cache.write(items, request.returns, transient=request.kind == Kind.HOLD)
        return Message(request.kind, records)


def prefixes_in(records: list[Record]) -> list[list[bytes]]:
    prefixes: list[list[bytes]] = [[]]
    for record in records:
        if record.mark == Mark.STARTS_PREFIX:
            prefixes.append([])
        prefixes[-1].append(record.key)
    return [prefix for prefix in prefixes if prefix]
