"""Rank 0's view of all the nodes' caches. It asks its own node first, and the others for what that one lacks."""

import contextlib
import logging
import socket
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor

from latentserve.workers.protocol.connection import NUMBER
from latentserve.workers.protocol.messages import VERSION, Address
from latentserve.workers.tiers.node_cache import DISK_SECONDS
from latentserve.workers.tiers.store import Bytes, Found, Sealed, Tier
from latentserve.workers.tiers.wire import Kind, Mark, Message, Record, Wire, together

PATIENCE = 1.0  # The seconds that a node may stay silent, unless it may be moving data to or from its disk.
REDIAL_SECONDS = 0.5
CALLS_AT_ONCE = 32
log = logging.getLogger(__name__)


class Link:
    """The connections to one node. After a failure, calls miss at once until a thread has reached the node again."""

    def __init__(self, address: Address) -> None:
        self.address = address
        self.idle: deque[Wire] = deque()
        self.is_closed = False
        self.redialling = threading.Lock()

    @property
    def is_up(self) -> bool:
        return not (self.is_closed or self.redialling.locked())

    def call(self, request: Message) -> list[Record] | None:
        """Return None if the node does not answer."""
        if not self.is_up:
            return None
        try:
            if wire := self._take_idle():
                with contextlib.suppress(ConnectionError):  # It may have been reset while it was idle.
                    return self._exchange(wire, request)
            return self._exchange(self._dial(), request)
        except OSError as error:
            self._fail(error)
            return None

    def close(self) -> None:
        self.is_closed = True
        self._close_idle()

    def _exchange(self, wire: Wire, request: Message) -> list[Record]:
        try:
            wire.send(request)
            answer = wire.receive(DISK_SECONDS if request.kind in (Kind.GET, Kind.PUT) else 0, together)
        except OSError:
            wire.socket.close()
            raise
        self._keep(wire)
        return answer.records

    def _dial(self) -> Wire:
        with contextlib.ExitStack() as on_failure:
            wire = Wire(on_failure.enter_context(socket.create_connection(self.address[:2], PATIENCE)), PATIENCE)
            wire.write([self.address.secret + NUMBER.pack(VERSION)])
            if wire.read(NUMBER.size) != NUMBER.pack(VERSION):
                raise ConnectionError("It speaks another protocol.")
            on_failure.pop_all()
        return wire

    def _fail(self, error: OSError) -> None:
        if self.redialling.acquire(blocking=False):
            log.warning("The cache on %s is left out until it answers (%s).", self.address.host, error)
            threading.Thread(target=self._redial, name="cache redial", daemon=True).start()

    def _redial(self) -> None:
        self._close_idle()
        while not self.is_closed:
            with contextlib.suppress(OSError):
                self._keep(self._dial())
                break
            time.sleep(REDIAL_SECONDS)
        self.redialling.release()

    def _keep(self, wire: Wire) -> None:
        self.idle.append(wire)
        if self.is_closed:
            self._close_idle()

    def _take_idle(self) -> Wire | None:
        try:
            return self.idle.pop()
        except IndexError:
            return None

    def _close_idle(self) -> None:
        while wire := self._take_idle():
            wire.socket.close()


class ClusterCache:
    """A `PageStore` over the caches of all nodes."""

    def __init__(self, node: str) -> None:
        """`node` is the ID of this process's node."""
        self.node = node
        self.links: dict[str, Link] = {}
        self.threads = ThreadPoolExecutor(CALLS_AT_ONCE, "cache call")
        self.lock = threading.Lock()

    def use(self, addresses: dict[str, Address]) -> None:
        """Use these nodes' caches from now on. Its own node's stays if it is not among them."""
        with self.lock:
            last = self.links
            links = {node: link for node, link in last.items() if node == self.node}
            for node, address in addresses.items():
                links[node] = last[node] if node in last and last[node].address == address else Link(address)
            self.links = links
        for link in set(last.values()) - set(links.values()):
            link.close()

    def start_with(self, own: Address) -> None:
        """Use this cache on its own node, unless `use` has named one."""
        with self.lock:
            self.links = {self.node: Link(own)} | self.links

    def contains(self, keys: list[bytes]) -> list[bool]:
        found = {record.key for record in self._call_own(asking(Kind.CONTAINS, keys)) or []}
        for _, held in self._holders([key for key in keys if key not in found]):
            found.update(held)
        return [key in found for key in keys]

    def get(self, keys: list[bytes]) -> list[Found | None]:
        found = intact(self._call_own(asking(Kind.GET, keys)), "host", "disk")
        for link, held in self._holders([key for key in keys if key not in found]):
            if wanted := [key for key in held if key not in found]:
                found |= intact(link.call(asking(Kind.GET, wanted)), "remote", "remote")
        return [found.get(key) for key in keys]

    def put(
        self, items: list[tuple[bytes, Bytes]], replicate: bool = False, returns: bool = False, transient: bool = False
    ) -> None:
        records = [Record(key, Sealed.of(key, value)) for key, value in items]
        self._call_own(Message(Kind.HOLD if transient else Kind.PUT, records, returns))
        if replicate:
            self._call_next(Message(Kind.HOLD, records))

    def discard(self, keys: list[bytes]) -> None:
        self._call_own(asking(Kind.DISCARD, keys))
        self._call_next(asking(Kind.DISCARD, keys))

    def mark_used(self, prefixes: list[list[bytes]], returns: bool = False) -> list[bytes]:
        """Other nodes are told only of what this one lacks, so second copies age out before pages that have none."""
        gone = [record.key for record in self._call_own(marking(prefixes, returns)) or []]
        lacking = set(gone)
        request = marking([[key for key in prefix if key in lacking] for prefix in prefixes], returns)
        for _, records in self._call_peers(request):
            lacking.intersection_update(record.key for record in records)
        return [key for key in gone if key in lacking]

    def _holders(self, keys: list[bytes]) -> list[tuple[Link, list[bytes]]]:
        """Return the keys that each other node has, the node with the most first."""
        answers = self._call_peers(asking(Kind.CONTAINS, keys))
        holders = [(link, [record.key for record in records]) for link, records in answers]
        return sorted(holders, key=lambda holder: -len(holder[1]))

    def _call_own(self, request: Message) -> list[Record] | None:
        link = self.links.get(self.node)
        return link.call(request) if link and request.records else None

    def _call_next(self, request: Message) -> None:
        for link in self._peers()[:1]:
            link.call(request)

    def _call_peers(self, request: Message) -> list[tuple[Link, list[Record]]]:
        peers = self._peers() if request.records else []
        answers = zip(peers, self.threads.map(lambda link: link.call(request), peers), strict=True)
        return [(link, records) for link, records in answers if records is not None]

    def _peers(self) -> list[Link]:
        """The other nodes that answer, as a ring from this one. So each node gets the second copies of one other."""
        links = self.links
        ring = sorted(links, key=lambda node: (node < self.node, node))
        return [links[node] for node in ring if node != self.node and links[node].is_up]


def asking(kind: Kind, keys: list[bytes]) -> Message:
    return Message(kind, [Record(key) for key in keys])


def marking(prefixes: list[list[bytes]], returns: bool) -> Message:
    records = [
        Record(key, mark=Mark.NONE if index else Mark.STARTS_PREFIX)
        for prefix in prefixes
        for index, key in enumerate(prefix)
    ]
    return Message(Kind.MARK_USED, records, returns)


def intact(records: list[Record] | None, from_memory: Tier, from_disk: Tier) -> dict[bytes, Found]:
    return {
        key: Found(memoryview(sealed.value), from_disk if mark == Mark.ON_DISK else from_memory)
        for key, sealed, mark in records or []
        if sealed.is_intact(key)
    }
