"""Which cores of its host a rank takes. Linux gives a thread memory from its own NUMA node, so that follows."""

import errno
import os
import re
import socket
from dataclasses import dataclass
from pathlib import Path

NODES = Path("/sys/devices/system/node")
EVEN = 0.75  # Ranks have equal work, so the smallest node must have this share of the largest one's cores.
AVAILABLE = ("MemFree", "Active(file)", "Inactive(file)")  # Cached files would give way.


@dataclass(frozen=True, slots=True)
class Node:
    number: int
    cores: frozenset[int]  # That this thread may use.
    free_bytes: int


@dataclass(frozen=True, slots=True)
class CoreShare:
    """One rank's part of its host."""

    threads: int
    nodes: tuple[Node, ...] = ()  # That it is pinned to, if any.
    free_bytes: float = 0  # Its part of those nodes' memory.
    claim: socket.socket | None = None  # Keeps other groups off its place for as long as it is open.


def usable_nodes() -> list[Node]:
    """Those with cores that this thread may use. None where the system does not say, or they are too uneven."""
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
    """Pin this thread, and so all that it starts later. `rank` counts among its group's `ranks` on this host."""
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
    except OSError:  # A sandbox may forbid it, and it is only for speed.
        return unpinned
    nodes_each = len(nodes) / places
    threads = min(unpinned.threads, min(len(node.cores) for node in nodes) * len(nodes) // places)
    return CoreShare(max(1, threads), tuple(own), nodes_each * min(node.free_bytes for node in own), claim)


def nodes_of(place: int, places: int, nodes: list[Node]) -> list[Node]:
    """The row of nodes is cut into equal lengths. Of three places on two nodes, the middle one has a part of each."""
    first = place * len(nodes) // places
    end = -(-(place + 1) * len(nodes) // places)
    return nodes[first:end]


def claim_group(rank: int, ranks: int, groups: int) -> tuple[int | None, socket.socket | None]:
    """The first number that no other group's rank holds here. Only Ray knows which groups it put on this host.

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
