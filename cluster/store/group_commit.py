"""Commits the steps of all of a replica's tasks in one transaction. Steps that arrive meanwhile go in the next."""

import asyncio
import functools
from typing import NamedTuple

from latentserve.cluster.store.database import Store
from latentserve.cluster.store.journal import Entry
from latentserve.cluster.store.records import Records
from latentserve.workers.protocol.tasks import Mailbox


class Append(NamedTuple):
    owner: str
    checkpoint: Entry
    events: list[Entry]
    outcome: asyncio.Future[set[str]]  # The owners whose entries were stored.


class GroupCommit:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.waiting: Mailbox[Append] = Mailbox()

    async def append(self, owner: str, checkpoint: Entry, events: list[Entry]) -> bool:
        """Returns True once the entries are on disk, or False with nothing stored if the owner has lost its lease."""
        outcome = asyncio.get_running_loop().create_future()
        self.waiting.put([Append(owner, checkpoint, events, outcome)])
        return owner in await outcome

    async def commit_next(self) -> None:
        batch = await self.waiting.take()
        try:
            holders = await self.store.write(functools.partial(add_all, batch))
        except Exception as error:
            for outcome in awaited(batch):
                outcome.set_exception(error)
        else:
            for outcome in awaited(batch):
                outcome.set_result(holders)


def awaited(batch: list[Append]) -> list[asyncio.Future[set[str]]]:
    return [append.outcome for append in batch if not append.outcome.cancelled()]


def add_all(batch: list[Append], records: Records) -> set[str]:
    holders = records.leases.lock_held([append.owner for append in batch])
    allowed = [append for append in batch if append.owner in holders]
    records.checkpoints.add(append.checkpoint for append in allowed)
    records.events.add(event for append in allowed for event in append.events)
    return holders
