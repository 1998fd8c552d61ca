"""How the processes of an engine without Ray talk to their parents: lines of JSON on stdin and stdout."""

import os
import queue
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from latentserve.workers.protocol.messages import Address, EngineFacts
from latentserve.workers.protocol.startup import Options

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class RankLaunch:
    options: Options
    rank: int
    rendezvous: str  # The file through which the group's ranks meet.


@dataclass(frozen=True, slots=True)
class RankNews:
    facts: EngineFacts | None = None
    address: Address | None = None  # Only rank 0 has one.
    refusal: str | None = None  # Why an adapter cannot be applied.
    error: str | None = None  # Why the rank has stopped.


def as_line(message: Any) -> bytes:
    return msgspec.json.encode(message) + b"\n"


class Parent:
    """A child's end of the pipes. The child ends as soon as its stdin closes, and whatever it prints goes to stderr."""

    def __init__(self) -> None:
        self.answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb", buffering=0)
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
        self.lines: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self.on_end: Callable[[], None] = lambda: None
        threading.Thread(target=self._read, daemon=True).start()

    def receive(self, kind: type[T]) -> T:
        return msgspec.json.decode(self.lines.get(), type=kind)

    def send(self, message: Any) -> None:
        self.answers.write(as_line(message))

    def _read(self) -> None:
        for line in os.fdopen(os.dup(sys.stdin.fileno()), "rb"):  # A thread that held `sys.stdin` would abort an exit.
            self.lines.put(line)
        self.on_end()
        os._exit(0)
