"""What trainers have done to one model. It is part of the fleet's record, so the next router carries on from it."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Holding(NamedTuple):
    """One group's weights. `base` and `stamp` are as in `TrainingRecord`, or None after a partial write."""

    incarnation: str
    base: str | None = ""
    stamp: str | None = ""


@dataclass(frozen=True)
class TrainingRecord:
    """The latest version of the weights is a checkpoint, with any tensors that a trainer has since sent over it."""

    label: str = "default"  # What replies call the version.
    updates: int = 0  # The count of updates, which labels a version that the trainer does not.
    folder: str | None = None  # The checkpoint. None stands for the files that the groups start with.
    fingerprint: str = ""  # It covers only samples of the folder's files.
    mtimes: frozenset[int] = frozenset()  # The files' modification times in nanoseconds, on every node that read them.
    base: str = ""  # Identifies the loading of that folder.
    stamp: str = ""  # Identifies the version. It equals `base` until tensors are sent.
    streamed: frozenset[str] = frozenset()  # The tensors that may differ from the checkpoint's in some group.
    holdings: dict[str, Holding] = field(default_factory=dict)  # By the group's name.
    members: frozenset[str] = frozenset()  # The incarnations that have joined the trainer's process group.
    epoch: str = ""  # A part of every page's hash. A new epoch puts all older pages out of reach, in every tier.
    is_paused: bool = False
    asleep: frozenset[str] = frozenset()  # Of "weights", "kv_cache" and "scheduling".
    sleepers: frozenset[str] = frozenset()  # The incarnations that were put to sleep, and not yet wholly woken.

    def has_files(self, fingerprint: str, mtimes: list[int]) -> bool:
        """Whether a group has found the same files in the folder as the update did."""
        return fingerprint == self.fingerprint and self.mtimes.issuperset(mtimes)

    def holding(self, group: str, incarnation: str) -> Holding:
        """A group that has been rebuilt since the last entry holds the files that it started with."""
        known = self.holdings.get(group)
        return known if known and known.incarnation == incarnation else Holding(incarnation)
