"""--retention, and whose the objects of a released store are. On SQLite and on PostgreSQL."""

import asyncio
import json

import pytest
import sqlalchemy as sa
from paths import DUMPS

from latentserve.cluster.errors import ApiError
from latentserve.cluster.store.journal import Entry
from latentserve.cluster.store.retention import expire
from latentserve.cluster.store.tables import events, objects

DAY = 86400


def add(store, kind, name, parent="", tenant="", **more):
    store.transact(lambda records: records.add(kind, [{"id": name}], parent, **more), tenant=tenant)


def pass_days(store, days):
    store.transact(lambda records: records.execute(objects.update().values(written=objects.c.written - days * DAY)))


def left_after(store, days):
    asyncio.run(expire(store, days * DAY))
    return store.transact(lambda records: sorted(records.execute(sa.select(objects.c.id)).scalars()))


def test_what_has_not_changed_goes_with_all_that_is_under_it_whoevers_it_is(store):
    for number in range(45):
        add(store, "response", f"old{number}", tenant="ab"[number % 2])
    add(store, "item", "under_old", "old0", tenant="a")
    store.transact(lambda records: records.events.add([Entry("old0", 0, "event")]))
    for kind, name in [("thread", "added_to"), ("thread", "patched"), ("thread", "at_work"), ("assistant", "kept")]:
        add(store, kind, name)
    add(store, "thread", "deleted")
    store.transact(lambda records: records.delete("thread", "deleted"))
    store.transact(lambda records: records.leases.grant("at_work", "run", "run", "owner", 60))
    pass_days(store, 8)
    add(store, "message", "new", "added_to")
    store.transact(lambda records: records.patch("thread", "patched", metadata={}))
    assert len(left_after(store, 9)) == 52
    assert left_after(store, 7) == ["added_to", "at_work", "kept", "new", "patched"]
    assert store.transact(lambda records: records.execute(sa.select(events)).all()) == []


def test_a_chain_of_responses_lasts_as_long_as_its_newest(store):
    add(store, "conversation", "c")
    for name, followed in [("r1", "c"), ("r2", "r1"), ("r3", "r2"), ("branch", "r1")]:
        add(store, "response", name, follows=followed)
    pass_days(store, 8)
    add(store, "response", "r4", follows="r3")
    assert left_after(store, 7) == ["c", "r1", "r2", "r3", "r4"]
    pass_days(store, 8)
    assert left_after(store, 7) == []


def test_a_released_store_is_the_plain_keys_row_for_row_and_ages_from_its_upgrade(store):
    def rows():
        with store.engine.connect() as connection:
            query = "SELECT number, id, kind, parent, run, body FROM latentserve_objects ORDER BY number"
            return connection.exec_driver_sql(query).all()

    with store.engine.begin() as connection:
        for statement in (DUMPS / f"schema-1.{store.engine.name}.sql").read_text().split(";\n")[:-1]:
            connection.connection.cursor().execute(statement)
    released = rows()
    left_after(store, 1)
    assert rows() == released
    for row in (row for row in released if row.body):

        def get(records, row=row):
            return records.get(row.kind, row.id, row.parent)

        assert store.transact(get) == json.loads(row.body)
        with pytest.raises(ApiError, match="found"):
            store.transact(get, tenant="red")
    first, second = [row.id for row in released if row.kind == "response"]
    pass_days(store, 2)
    add(store, "response", "third", follows=second)
    assert {first, second} <= set(left_after(store, 1))
