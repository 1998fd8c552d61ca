"""What is being served, and what is to be. These are kept in Ray's store, so they outlive every process."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from latentserve.cluster.serve.training_record import TrainingRecord
from latentserve.cluster.settings import Settings
from latentserve.workers.actor import signature

# A pool is `incoming` until a change is through. One that it replaces is `leaving`, and `closed` as its streams end.
PoolState = Literal["incoming", "serving", "leaving", "closed"]


class Version(NamedTuple):
    """The content of a model's files, as a group has loaded them."""

    weights: str  # The weights' fingerprint.
    text: str  # The digest of the `TextFiles`.


@dataclass(frozen=True)
class PoolRecord:
    """One version of one model."""

    key: str
    settings: Settings
    is_default: bool  # It serves requests that name no model.
    state: PoolState = "serving"
    size: int = 0  # The number of decode groups that the pool should have.
    groups: tuple[int, ...] = ()  # The numbers of the pool's current groups.
    version: Version | None = None  # The first group that loads settles it.
    prefill_groups: tuple[int, ...] = ()  # Those of `groups` that are prefill groups.
    training: TrainingRecord = field(default_factory=TrainingRecord)


@dataclass(frozen=True)
class Change:
    """A request to serve other models. A command writes it, and the leading router carries it out."""

    deployment: str
    id: str
    models: tuple[Settings, ...]


@dataclass(frozen=True)
class ChangeState:
    id: str = ""  # The ID of the latest change that a router has begun.
    fallback: tuple[PoolRecord, ...] = ()  # The pools to restore if the change fails. Empty once it is done.
    error: str | None = None


@dataclass(frozen=True)
class FleetRecord:
    """What is being served. The leading router writes it, ingresses follow it, and the next router resumes from it."""

    deployment: str  # Shared by one deployment's replicas, which ignore another deployment's record.
    pools: tuple[PoolRecord, ...]
    change: ChangeState = ChangeState()


def settings_key(key: str) -> str:
    """Returns the key as `pools_for` gave it, without the suffix of a pool that was added by a change."""
    return key.partition("+")[0]


def pools_for(models: Iterable[Settings]) -> list[PoolRecord]:
    """Returns a pool for each model. Two sets of settings get the same key if the same ranks can serve both."""
    pools: list[PoolRecord] = []
    digests: list[str] = []
    for settings in models:
        splits = b"".join(dict.fromkeys(signature(each.options) for each in (settings, settings.for_prefill)))
        adapters = "".join(sorted(module.digest for module in settings.lora_modules))  # New groups try new ones.
        digest = hashlib.sha256(splits + f"{settings.rank_cpus}{adapters}".encode()).hexdigest()[:16]
        key = f"{digest}.{digests.count(digest)}"
        pools.append(PoolRecord(key, settings, is_default=not pools, size=settings.first_groups))
        digests.append(digest)
    return pools
