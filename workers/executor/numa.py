"""Pins a rank to some of its host's cores. Linux allocates from a thread's own NUMA node, so memory follows."""

import errno
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

NODES = Path("/sys/devices/system/node")
EVEN = 0.75  # Ranks have equal work, so the smallest node must have this share of the largest one's cores.
AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)")  # The page cache can be reclaimed.


@dataclass(frozen=True, slots=True)
class Node:
    number: int
    cores: frozenset[int]  # The node's cores that this thread may use.
    free_bytes: int


@dataclass(frozen=True, slots=True)
class CoreShare:
    """One rank's part of its host."""

    threads: int
    nodes: tuple[Node, ...] = ()  # The NUMA nodes that the rank is pinned to, if any.
    free_bytes: float = 0  # The rank's part of those nodes' free memory.
    claim: socket.socket | None = None  # While this socket is open, no other group takes the rank's cores.


def usable_nodes() -> list[Node]:
    """Return the NUMA nodes that this thread may use, or none if they are unknown or too uneven in size."""
    allowed = os.sched_getaffinity(0)
    try:
        nodes = [read_node(folder, allowed) for folder in NODES.glob("node[0-9]*")]
    except (OSError, ValueError):
        return []
    nodes = sorted((node for node in nodes if node.cores), key=lambda node: node.number)
    counts = [len(node.cores) for node in nodes]
    return nodes if nodes and min(counts) >= EVEN * max(counts) else []


def read_node(folder: Path, allowed: set[int]) -> Node:
    cores: set[int] = set()
    for first, last in re.findall(r"(\d+)(?:-(\d+))?", (folder / "cpulist").read_text()):
        cores.update(range(int(first), int(last or first) + 1))
    kilobytes = dict(re.findall(r"(\S+): +(\d+) kB", (folder / "meminfo").read_text()))
    free = 1024 * sum(int(kilobytes.get(name, 0)) for name in AVAILABLE)
    return Node(int(folder.name.removeprefix("node")), frozenset(cores & allowed), free)


def take_share(cores: int, rank: int, ranks: int, groups: int) -> CoreShare:
    """Pin this thread, and so every thread that it starts later. `rank` is its index among `ranks` on this host."""
    places = ranks * groups
    unpinned = CoreShare(max(1, cores // places))
    nodes = usable_nodes()
    if places == 1 or len(nodes) < 2:
        return unpinned
    group, claim = claim_group(rank, ranks, groups) if groups > 1 else (0, None)
    if group is None:
        return unpinned
    own = nodes_of(group * ranks + rank, places, nodes)
    try:
        os.sched_setaffinity(0, {core for node in own for core in node.cores})
    except OSError:  # A sandbox may forbid pinning, which is only for speed.
        return unpinned
    nodes_each = len(nodes) / places
    threads = min(unpinned.threads, min(len(node.cores) for node in nodes) * len(nodes) // places)
    return CoreShare(max(1, threads), tuple(own), nodes_each * min(node.free_bytes for node in own), claim)


def nodes_of(place: int, places: int, nodes: list[Node]) -> list[Node]:
    """Divide the NUMA nodes evenly among ranks. Of three ranks on two nodes, the middle one has a part of each."""
    first = place * len(nodes) // places
    end = -(-(place + 1) * len(nodes) // places)
    return nodes[first:end]


def claim_group(rank: int, ranks: int, groups: int) -> tuple[int | None, socket.socket | None]:
    """Claim the first group index that is free on this host. Only Ray knows which groups it has placed here.

    The claim is the name of an abstract socket, which never listens, and ends with its process.
    """
    claim = socket.socket(socket.AF_UNIX)
    for group in range(groups):
        try:
            claim.bind(f"\0latentserve-numa-{os.getuid()}-{group * ranks + rank}-of-{groups * ranks}")
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                break
        else:
            return group, claim
    claim.close()
    return None, None
