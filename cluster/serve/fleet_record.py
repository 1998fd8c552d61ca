"""What is being served, and what is to be. These are kept in Ray's store, so they outlive every process."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from latentserve.cluster.settings import Settings
from latentserve.workers.actor import signature

# A pool is `incoming` until a change is through. One that it replaces is `leaving`, and `closed` as its streams end.
PoolState = Literal["incoming", "serving", "leaving", "closed"]


class Version(NamedTuple):
    """The content of a model's files, as a group has loaded them."""

    weights: str  # Their fingerprint.
    text: str  # The digest of the `TextFiles`.


@dataclass(frozen=True)
class PoolRecord:
    """One version of one model."""

    key: str
    settings: Settings
    is_default: bool  # It serves requests that name no model.
    state: PoolState = "serving"
    size: int = 0  # The groups that it is to have.
    groups: tuple[int, ...] = ()  # The numbers of those that it has.
    version: Version | None = None  # The first group that loads settles it.


@dataclass(frozen=True)
class Change:
    """A command writes it, and the router that leads carries it out."""

    deployment: str
    id: str
    models: tuple[Settings, ...]


@dataclass(frozen=True)
class ChangeState:
    id: str = ""  # Of the latest that a router has taken up.
    fallback: tuple[PoolRecord, ...] = ()  # What to go back to if it fails. Empty once it is through.
    error: str | None = None


@dataclass(frozen=True)
class FleetRecord:
    """The router that leads writes it. Ingress replicas follow it, and the next router goes on from it."""

    deployment: str  # Serve's replicas of one deployment share it. A record of another's does not bind them.
    pools: tuple[PoolRecord, ...]
    change: ChangeState = ChangeState()


def settings_key(key: str) -> str:
    """What `pools_for` gave. A pool that replaces another for its files alone has a suffix after that."""
    return key.partition("+")[0]


def pools_for(models: Iterable[Settings]) -> list[PoolRecord]:
    """Two sets of settings have the same key if the same ranks can serve both."""
    pools: list[PoolRecord] = []
    digests: list[str] = []
    for settings in models:
        digest = hashlib.sha256(signature(settings.options) + str(settings.rank_cpus).encode()).hexdigest()[:16]
        key = f"{digest}.{digests.count(digest)}"
        pools.append(PoolRecord(key, settings, is_default=not pools, size=settings.first_groups))
        digests.append(digest)
    return pools
