"""How rank 0 tells the others what to compute, and how they prove that they agree.

Plain sockets on the host: reading them never stalls a GPU, and an idle rank sleeps in `recv`, outside any collective.
Nothing is resent. A broken connection stops the group, and the router rebuilds it and resubmits its requests.
"""

import contextlib
import socket
import struct
from collections.abc import Sequence

import torch
from torch.distributed import Store

from latentserve.workers.distributed.sockets import Acceptor, LeaderAddress

HEADER = struct.Struct("<qq?")  # Step number, length in bytes, error flag. With the flag set, a message follows.


class GroupError(RuntimeError):
    """The ranks cannot go on together."""


class StepBroadcast:
    def __init__(
        self, store: Store, rank: int, size: int, host: str, deadline: float, names: Sequence[int] = ()
    ) -> None:
        """If these ranks are only a part of the group, `names` are their numbers in the whole group."""
        self.rank = rank
        self.names = names or range(size)
        self.deadline = deadline
        self.step = 0
        self.peers: dict[int, socket.socket] = {}
        if rank:
            self.peers[0] = LeaderAddress.find(store).dial(rank, deadline)
        elif size > 1:
            with contextlib.closing(Acceptor(store, host)) as acceptor:
                self.peers = {follower: acceptor.accept(follower, deadline) for follower in range(1, size)}

    def send(self, words: torch.Tensor) -> None:
        self.send_bytes(words.numpy().data)

    def receive(self) -> torch.Tensor:
        return torch.frombuffer(self.receive_bytes(), dtype=torch.int32)

    def send_bytes(self, *parts: memoryview) -> None:
        """Send a step from rank 0, and wait for every other rank to acknowledge it."""
        self.step += 1
        if not self.peers:
            return
        length = sum(part.nbytes for part in parts)
        message = b"".join([HEADER.pack(self.step, length, False), *parts])
        try:
            for rank in self.peers:
                self.peers[rank].sendall(message)
            for rank in self.peers:
                if (read := self._read_header(rank)) != length:
                    raise GroupError(f"Rank {self.names[rank]} read {read} bytes of step {self.step}, not {length}.")
        except OSError as error:
            raise GroupError(f"Rank {self.names[rank]} did not answer at step {self.step} ({error}).") from error

    def receive_bytes(self) -> bytearray:
        """Receive and acknowledge a step from rank 0. This blocks for as long as the group is idle."""
        self.step += 1
        try:
            payload = read_exactly(self.peers[0], self._read_header(0))
            self.peers[0].sendall(HEADER.pack(self.step, len(payload), False))
            return payload
        except OSError as error:
            raise GroupError(f"Rank {self.names[0]} did not answer at step {self.step} ({error}).") from error

    def close(self, reason: str) -> None:
        """Tell the peers why this rank is stopping, if they still listen."""
        message = reason.encode(errors="replace")
        for peer in self.peers.values():
            with peer, contextlib.suppress(OSError):
                peer.sendall(HEADER.pack(self.step, len(message), True) + message)

    def _read_header(self, rank: int) -> int:
        peer = self.peers[rank]
        step, length, failed = HEADER.unpack(read_exactly(peer, HEADER.size))
        if failed:
            raise GroupError(f"Rank {self.names[rank]} stopped: {read_exactly(peer, length).decode(errors='replace')}")
        if step != self.step:
            own, other = self.names[self.rank], self.names[rank]
            raise GroupError(f"Rank {own} is at step {self.step}, but rank {other} is at step {step}.")
        return length


def read_exactly(peer: socket.socket, length: int) -> bytearray:
    buffer = bytearray(length)
    rest = memoryview(buffer)
    while rest:
        if not (count := peer.recv_into(rest)):
            raise ConnectionError("the connection closed")
        rest = rest[count:]
    return buffer
