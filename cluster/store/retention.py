"""--retention: deleting top-level objects that have not changed for a time, with all that is under them."""

import functools

import sqlalchemy as sa

from latentserve.cluster.store.database import Store
from latentserve.cluster.store.leases import NOW
from latentserve.cluster.store.records import GONE, Records
from latentserve.cluster.store.tables import contents, events, leases, objects

KEPT = ["assistant"]  # Using an assistant does not change it, so its age means nothing.
OBJECTS_AT_ONCE = 20  # SQLite has one writer at a time, and streams wait for it.
row = objects.c


async def expire(store: Store, seconds: float) -> None:
    while names := await store.read(lambda records: list(records.execute(expired(seconds)).scalars())):
        await store.write(functools.partial(delete_if_expired, names, seconds))


def expired(seconds: float) -> sa.Select:
    cutoff = NOW - int(seconds)
    other = objects.alias().c
    return (
        sa.select(row.id)
        .where(row.parent == "", row.written < cutoff, row.kind.not_in(KEPT))
        .where(~sa.exists().where(other.parent == row.id, other.written >= cutoff))
        .where(~sa.exists().where(other.follows == row.id))
        .where(row.id.not_in(sa.select(leases.c.scope)), row.id.not_in(sa.select(leases.c.id)))
        .limit(OBJECTS_AT_ONCE)
    )


def delete_if_expired(names: list[str], seconds: float, records: Records) -> None:
    """Deletes the objects that are still expired. Each is locked and checked again, as a write may have intervened."""
    for name in sorted(names):
        records.lock(name)
    names = list(records.execute(expired(seconds).where(row.id.in_(names))).scalars())
    names = sorted(set(names) - leave_to_expiry(names, records))
    records.execute(objects.delete().where(row.parent.in_(names)))
    records.execute(objects.delete().where(row.parent == "", row.id.in_(names)))
    records.execute(events.delete().where(events.c.id.in_(names)))
    records.has_deleted = True


def leave_to_expiry(names: list[str], records: Records) -> set[str]:
    """Marks and returns the objects with contents, which are too large for one transaction. Tombstones go later."""
    query = sa.select(row.id).where(row.id.in_(names), sa.exists().where(contents.c.id == row.id))
    files = set(records.execute(query).scalars())
    records.execute(objects.update().where(row.id.in_(files)).values(kind=GONE, body="", expires=0, written=NOW))
    return files
