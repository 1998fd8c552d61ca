"""What `plan` finds on a node."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Memory:
    """The memory of a GPU or of a host, in bytes, and the bytes that are read from it in a second."""

    name: str
    total: float
    free: float
    bandwidth: float


@dataclass(frozen=True, slots=True)
class Machine:
    host: Memory
    cores: int
    gpus: tuple[Memory, ...]
