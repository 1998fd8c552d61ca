"""Changes a pool's weights in place, so that only groups with the whole of the latest version take requests.

Before a group is written to, the record says that it holds no version. So if the write fails, or the trainer or this
router dies, that group stays out of service. It returns when it has loaded the version's folder, or when a trainer has
sent it every tensor that may differ from that folder's.
"""

import asyncio
import dataclasses
import logging
import secrets
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Any

from ray.exceptions import RayError

from latentserve.cluster.observability.events import log_event
from latentserve.cluster.router.pool import Pool
from latentserve.cluster.router.replicas import Replica
from latentserve.cluster.serve.training_record import Holding, TrainingRecord
from latentserve.workers.protocol.messages import Refusal

NOT_JOINED = "The trainer's process group does not exist or has lost a rank; call /init_weight_transfer_engine."
NOT_STARTED = "No update is under way; call /start_weight_update."
INCOMPLETE = "No group has the rest of the latest version, so an update must hold all that earlier ones held."


@dataclass(slots=True)
class Update:
    """An update from a trainer, between its start and its finish."""

    groups: list[Replica]
    names: set[str] = field(default_factory=set)
    heard_at: float = field(default_factory=time.monotonic)


class WeightUpdates:
    """Only one of its coroutines may run at a time."""

    def __init__(self, pool: Pool, router: str, save: Callable[[], Awaitable[None]]) -> None:
        self.pool = pool
        self.router = router
        self.save = save
        self.update: Update | None = None
        self.why_closed = NOT_STARTED
        self.unrestorable: set[str] = set()  # The incarnations that could not load the latest folder.

    @property
    def record(self) -> TrainingRecord:
        return self.pool.training

    @property
    def groups(self) -> list[Replica]:
        return self.pool.dispatcher.connected

    @property
    def restorable(self) -> list[Replica]:
        """The stale groups that loading the latest folder would bring up to date, or closer to that."""
        record = self.record
        return [
            group
            for group in self.pool.dispatcher.stale
            if group.incarnation not in self.unrestorable
            and self.pool.holding(group).stamp != record.stamp
            and (record.stamp == record.base or self.pool.holding(group).base != record.base)
        ]

    async def change(self, **fields: Any) -> None:
        self.pool.training = dataclasses.replace(self.record, **fields)
        self.pool.steer()
        await self.save()

    async def join(self, init_info: dict[str, Any]) -> None:
        groups = self._require_groups()
        ranks, first = sum(group.ranks for group in groups), init_info["rank_offset"]
        if first + ranks > init_info["world_size"]:
            raise Refusal(
                f"The server now has {ranks} ranks, so world_size must be at least {first + ranks}.", "invalid"
            )
        self.close("The trainer has joined again.")
        await self.change(members=frozenset())
        calls = []
        for group in groups:
            calls.append(self.call(group, "join", init_info | {"rank_offset": first}))
            first += group.ranks
        raise_any(await asyncio.gather(*calls))
        await self.change(members=incarnations(groups))

    async def leave(self) -> None:
        self.close("The trainer has left.")
        raise_any(await self._hang_up())

    async def start(self) -> None:
        self._require_groups()
        self.close("Another update has started.")
        groups = [group for group in self.groups if group.incarnation in self.record.members]
        if not groups or len(groups) < len(self.record.members):
            raise Refusal(NOT_JOINED, "missing")
        await self.restore()
        raise_any(await self.call_all(groups, "begin"))
        self.update = Update(groups)

    async def receive(self, names: list[str], dtype_names: list[str], shapes: list[list[int]]) -> None:
        """The ranks only stage these tensors, so the groups go on serving."""
        if not self.update:  # The trainer is broadcasting already, and stops only when the ranks hang up.
            await self._hang_up()
        update = self._require_update()
        results = await self.call_all(update.groups, "receive", names, dtype_names, shapes)
        if any(isinstance(result, Refusal) for result in results):
            await self.change(members=frozenset())  # A transfer that breaks off leaves the process group unusable.
        self._close_on_failure(results)
        update.names.update(names)
        update.heard_at = time.monotonic()

    async def finish(self, label: str | None) -> None:
        update = self._require_update()
        if not update.names:
            self.close()
            return await self.change(label=label or self.record.label)
        record, groups = self.record, update.groups
        whole = [group for group in groups if self._completes(update, self.pool.holding(group))]
        self._close_on_failure([] if whole else [Refusal(INCOMPLETE, "missing")])
        self.pool.hold_for_update(True)
        torn = {group.name: self.pool.holding(group)._replace(stamp=None) for group in groups}
        changes = {"streamed": record.streamed | update.names, "epoch": new_epoch()}
        results = await self._write(groups, torn, changes, "finish")
        if all(map(wrote_nothing, results)):
            await self.change(streamed=record.streamed)
        self._close_on_failure(results)
        stamp = secrets.token_hex(8)
        holdings = {group.name: Holding(group.incarnation, record.base, stamp) for group in whole}
        await self._commit(label, holdings, stamp=stamp)

    async def load(self, folder: str, label: str | None) -> None:
        groups = self._require_groups()
        self.close("An update from a folder has started.")
        self.pool.hold_for_update(True)
        results = await self._load(groups, folder, epoch=new_epoch())
        self._close_on_failure(results)
        fingerprints, mtimes = zip(*results, strict=True)
        if len(set(fingerprints)) > 1:
            self._close_on_failure([Refusal(f"The groups have read different files in {folder}.", "failed")])
        self.unrestorable.clear()
        base = secrets.token_hex(8)
        holdings = {group.name: Holding(group.incarnation, base, base) for group in groups}
        files = {"folder": folder, "fingerprint": fingerprints[0], "mtimes": frozenset().union(*mtimes)}
        await self._commit(label, holdings, **files, base=base, stamp=base, streamed=frozenset())

    async def restore(self) -> None:
        """Has the groups in `restorable` load the latest folder."""
        record, groups = self.record, self.restorable
        results = await self._load(groups, record.folder) if groups else []
        for group, result in zip(groups, results, strict=True):
            if isinstance(result, Refusal) or (record.folder and not record.has_files(*result)):
                reason = result.args[0] if isinstance(result, Refusal) else f"{record.folder} has changed since."
                self._log(f"{group.name} cannot load the latest weights, and stays idle. {reason}", logging.ERROR)
                self.unrestorable.add(group.incarnation)
            else:
                await self.note({group.name: Holding(group.incarnation, record.base, record.base)})

    def close(self, failure: str = "") -> None:
        """Ends any update. Groups that it has written to stay out of service, unless it was committed."""
        if failure and (self.update or self.pool.is_updating):
            self._log(f"A weight update has been dropped. {failure}", logging.ERROR)
        self.why_closed = f"The update has been dropped. {failure}" if failure and self.update else NOT_STARTED
        self.update = None
        self.pool.hold_for_update(False)

    async def note(self, holdings: dict[str, Holding], **fields: Any) -> None:
        await self.change(holdings=self.record.holdings | holdings, **fields)

    async def call_all(self, groups: list[Replica], method: str, *arguments: Any) -> list[Any]:
        return await asyncio.gather(*(self.call(group, method, *arguments) for group in groups))

    async def call(self, group: Replica, method: str, *arguments: Any) -> Any:
        """Returns the group's result, or a `Refusal`."""
        try:
            return await group.leader.train.remote(self.router, method, *arguments)
        except RayError as error:
            return Refusal(f"{group.name} has failed ({type(error).__name__}).", "failed")

    async def _hang_up(self) -> list[Any]:
        await self.change(members=frozenset())
        return await self.call_all(self.groups, "leave")

    def _completes(self, update: Update, holding: Holding) -> bool:
        """Whether a group with these weights has the whole new version, once the update is written over them."""
        record = self.record
        return holding.stamp == record.stamp or (holding.base == record.base and update.names >= record.streamed)

    async def _load(self, groups: list[Replica], folder: str | None, **fields: Any) -> list[Any]:
        return await self._write(groups, emptied(groups), fields, "load", folder)

    async def _write(
        self, groups: list[Replica], meanwhile: dict[str, Holding], fields: dict[str, Any], method: str, *arguments: Any
    ) -> list[Any]:
        """Saves what the groups hold meanwhile, and calls them. One that writes nothing keeps what it held."""
        before = [self.pool.holding(group) for group in groups]
        await self.note(meanwhile, **fields)
        results = await self.call_all(groups, method, *arguments)
        outcomes = zip(groups, before, results, strict=True)
        if untouched := {group.name: holding for group, holding, result in outcomes if wrote_nothing(result)}:
            await self.note(untouched)
        return results

    async def _commit(self, label: str | None, holdings: dict[str, Holding], **fields: Any) -> None:
        count = self.record.updates + 1
        await self.note(holdings, label=label or str(count), updates=count, epoch=new_epoch(), **fields)
        self.close()
        self._log(f"{len(holdings)} of {len(self.pool.groups)} groups serve the weights {self.record.label!r}.")

    def _close_on_failure(self, results: list[Any]) -> None:
        try:
            raise_any(results)
        except Refusal as refusal:
            self.close(refusal.args[0])
            raise

    def _require_groups(self) -> list[Replica]:
        if "weights" in self.record.asleep:
            raise Refusal("The weights are asleep; call /wake_up?tags=weights first.", "missing")
        if not self.groups:
            raise Refusal("No group is ready; /v1/cluster says why.", "error")
        return self.groups

    def _require_update(self) -> Update:
        if not self.update:
            raise Refusal(self.why_closed, "missing")
        return self.update

    def _log(self, message: str, level: int = logging.INFO) -> None:
        log_event("weights", message, level, model=self.pool.settings.name)


def raise_any(results: list[Any]) -> None:
    for result in results:
        if isinstance(result, Refusal):
            raise result


def wrote_nothing(result: Any) -> bool:
    return isinstance(result, Refusal) and result.args[1] == "invalid"


def emptied(groups: list[Replica]) -> dict[str, Holding]:
    return {group.name: Holding(group.incarnation, None, None) for group in groups}


def incarnations(groups: list[Replica]) -> frozenset[str]:
    return frozenset(group.incarnation for group in groups)


def new_epoch() -> str:
    return secrets.token_hex(8)
