"""Frees the bytes of files that have expired or been deleted, which the routes already treat as absent."""

import functools

import sqlalchemy as sa

from latentserve.cluster.store.database import Store
from latentserve.cluster.store.leases import NOW
from latentserve.cluster.store.records import GONE, Records
from latentserve.cluster.store.tables import objects

row = objects.c


async def purge(store: Store) -> None:
    for upload in list(store.discarded):
        await store.write(functools.partial(Records.expire_at, name=upload, moment=0))
        store.discarded.discard(upload)
    while name := await store.read(lambda records: records.execute(due()).scalar()):
        await store.write(functools.partial(erase_some, name))


def due() -> sa.Select:
    """Selects an expired object that nothing follows. A running batch follows its input file."""
    is_followed = sa.exists().where(objects.alias().c.follows == row.id)
    return sa.select(row.id).where(row.expires <= NOW, ~is_followed).limit(1)


def erase_some(name: str, records: Records) -> None:
    records.lock(name)
    if not records.execute(due().where(row.id == name)).scalar():
        return
    records.has_deleted = True
    if not records.contents.erase_some(name):
        records.execute(
            objects.update().where(row.id == name, row.parent == "").values(kind=GONE, body="", expires=None)
        )
