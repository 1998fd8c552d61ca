"""The messages between a rank and a node's cache.

They go over blocking sockets, so that the kernel moves megabytes in one call while other threads have the GIL.
After the greeting of `protocol/connection.py`, a message is a `HEADER`, a `RECORD` for each key, and then the values.
"""

import enum
import itertools
import socket
import struct
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from latentserve.workers.tiers.store import KEY_BYTES, Bytes, Sealed

HEADER = struct.Struct(">B?I")  # The `Kind`, the flag `returns`, and the count of records.
RECORD = struct.Struct(f">{KEY_BYTES}sBII")  # The key, a `Mark`, and the value's length and checksum.
TIMEVAL = struct.Struct("ll")
MAX_RECORDS = 1 << 22
MAX_BYTES = 8 << 30  # One snapshot may take gigabytes.
MAX_PARTS = 1024  # Linux's limit on the buffers of one `sendmsg`.
LEAST_RATE = 20e6  # In bytes a second. A slower peer counts as dead.
NO_VALUE = Sealed(b"", 0)


class Kind(enum.IntEnum):
    CONTAINS = 0
    GET = 1
    PUT = 2
    HOLD = 3  # A put that does not go on to the disk.
    MARK_USED = 4
    DISCARD = 5


class Mark(enum.IntEnum):
    NONE = 0
    ON_DISK = 1  # In the answer to GET.
    STARTS_PREFIX = 2  # In MARK_USED.


class Record(NamedTuple):
    key: bytes
    sealed: Sealed = NO_VALUE
    mark: int = Mark.NONE


class Message(NamedTuple):
    """A request or its answer, which has a record for each key that was found or, for MARK_USED, is gone."""

    kind: int
    records: list[Record]
    returns: bool = False


class Wire:
    """Raises OSError if the connection breaks, or if a part of a message takes `patience` too long for its size."""

    def __init__(self, connection: socket.socket, patience: float) -> None:
        connection.settimeout(None)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = connection
        self.patience = patience

    def send(self, message: Message) -> None:
        table = [RECORD.pack(key, mark, len(sealed.value), sealed.checksum) for key, sealed, mark in message.records]
        head = b"".join([HEADER.pack(message.kind, message.returns, len(table)), *table])
        self.write([head, *(record.sealed.value for record in message.records)])

    def receive(self, wait: float, allocate: Callable[[list[int]], list[memoryview]]) -> Message:
        """`wait` is the time for the message to begin. `allocate` returns memory for values of the given lengths."""
        kind, returns, count = HEADER.unpack(self.read(HEADER.size, wait))
        if kind > max(Kind) or count > MAX_RECORDS:
            raise ConnectionError("A message is malformed.")
        table = list(RECORD.iter_unpack(self.read(count * RECORD.size)))
        lengths = [length for _, _, length, _ in table]
        if sum(lengths) > MAX_BYTES:
            raise ConnectionError("A message is too large.")
        values = allocate(lengths) if any(lengths) else [NO_VALUE.value] * count
        self._move(values, socket.SO_RCVTIMEO, 0)
        records = [
            Record(key, Sealed(value, checksum), mark)
            for (key, mark, _, checksum), value in zip(table, values, strict=True)
        ]
        return Message(kind, records, returns)

    def read(self, count: int, wait: float = 0) -> bytearray:
        data = bytearray(count)
        self._move([data], socket.SO_RCVTIMEO, wait)
        return data

    def write(self, parts: list[Bytes]) -> None:
        self._move(parts, socket.SO_SNDTIMEO, 0)

    def _move(self, parts: Sequence[Bytes], direction: int, wait: float) -> None:
        """Send or fill all the parts. The timeouts are the kernel's, as Python's own would split the calls."""
        views = [memoryview(part) for part in parts if part]
        deadline = time.monotonic() + wait + self.patience + sum(map(len, views)) / LEAST_RATE
        done = 0
        while done < len(views):
            if (left := deadline - time.monotonic()) < 1e-3:
                raise TimeoutError("The other end is too slow.")
            self.socket.setsockopt(socket.SOL_SOCKET, direction, TIMEVAL.pack(*divmod(int(left * 1e6), 10**6)))
            batch = views[done : done + MAX_PARTS]
            try:
                if direction == socket.SO_SNDTIMEO:
                    moved = self.socket.sendmsg(batch, [], socket.MSG_NOSIGNAL)
                elif not (moved := self.socket.recvmsg_into(batch, 0, socket.MSG_WAITALL)[0]):
                    raise ConnectionResetError("The other end closed the connection.")
            except BlockingIOError:
                continue
            while done < len(views) and moved >= len(views[done]):
                moved -= len(views[done])
                done += 1
            if moved:
                views[done] = views[done][moved:]


def apart(lengths: list[int]) -> list[memoryview]:
    """Allocate each value by itself, so that it can be freed by itself."""
    return [np.empty(length, np.uint8).data for length in lengths]


def together(lengths: list[int]) -> list[memoryview]:
    """Allocate one block. NumPy asks for huge pages for a large one, which saves most of the page faults."""
    block = np.empty(sum(lengths), np.uint8).data
    return [block[start:end] for start, end in itertools.pairwise(itertools.accumulate(lengths, initial=0))]
