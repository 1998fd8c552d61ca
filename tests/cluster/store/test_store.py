"""The store, on SQLite and on PostgreSQL."""

import asyncio
import random
import resource
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from paths import DUMPS

from latentserve.cluster.api.assistants import states
from latentserve.cluster.api.assistants.history import history
from latentserve.cluster.api.responses.history import as_chat
from latentserve.cluster.api.responses.states import abandon_response, chained_items
from latentserve.cluster.errors import ApiError
from latentserve.cluster.settings import Settings
from latentserve.cluster.store.database import VERSIONS, Store
from latentserve.cluster.store.records import Paging
from latentserve.cluster.store.tables import schema
from latentserve.cluster.store.tasks import LeasedTask, TaskRunner

TEXT = "nul \0 emoji 🦩 quote ' \" %s :name \\ \r\n"
WRITER = """
import itertools
from latentserve.cluster.settings import Settings
from latentserve.cluster.store.database import Store
store = Store(Settings())
for number in itertools.count():
    store.transact(lambda records: records.add("message", [{"id": f"m{number}_{half}"} for half in "ab"], "t"))
    print(number, flush=True)
"""


def execute(store, *statements):
    with store.engine.begin() as connection:
        for statement in statements:
            connection.connection.cursor().execute(statement)


def load_first_dump(store):
    dump = DUMPS / f"schema-1.{store.engine.name}.sql"
    execute(store, *dump.read_text().split(";\n")[:-1])


def test_any_text_comes_back_and_no_id_reaches_the_database_as_anything_but_text(store):
    store.transact(lambda records: records.add("thread", [{"id": "t", TEXT: TEXT}]))
    assert store.transact(lambda records: records.get("thread", "t")) == {"id": "t", TEXT: TEXT}
    with pytest.raises(ApiError, match="No thread found"):
        store.transact(lambda records: records.get("thread", TEXT))


def test_pages_are_slices_of_the_list_even_when_the_cursor_has_been_deleted(store):
    names, rng = [f"m{number}" for number in range(40)], random.Random(0)
    store.transact(lambda records: records.add("message", [{"id": name} for name in names], "t"))
    store.transact(lambda records: [records.delete("message", name, "t") for name in names[::3]])
    for _ in range(100):
        after, before = (rng.choice([None, rng.randrange(40)]) for _ in range(2))
        order = names[:: rng.choice([1, -1])]
        cursors = {key: order[at] for key, at in {"after": after, "before": before}.items() if at is not None}
        paging = Paging(limit=rng.randint(1, 30), order="asc" if order == names else "desc", **cursors)
        between = [name for name in order[0 if after is None else after + 1 : before] if name not in names[::3]]
        expected = between[-paging.limit :] if list(cursors) == ["before"] else between[: paging.limit]
        page = store.transact(lambda records, paging=paging: records.page("message", "t", paging), writing=False)
        assert ([each["id"] for each in page["data"]], page["has_more"]) == (expected, len(between) > paging.limit)


def test_of_replicas_that_race_to_migrate_and_to_start_a_run_one_wins(settings):
    command = "from latentserve.cluster.store.database import *; Store(Settings()).transact(bool)"
    assert [each.wait() for each in [subprocess.Popen([sys.executable, "-c", command]) for _ in range(2)]] == [0, 0]
    stores = [Store(settings) for _ in range(4)]
    assert [store.transact(bool) for store in stores] == [True] * 4

    def start(store, thread):
        def begin(records):
            states.require_idle(records, thread)
            records.leases.grant(thread, "run", "run", "owner", 60)

        try:
            return store.transact(begin) or "won"
        except ApiError as error:
            return str(error.status)

    with ThreadPoolExecutor(4) as pool:
        for thread in "abcdefghij":
            stores[0].transact(lambda records, thread=thread: records.add("thread", [{"id": thread}]))
            assert sorted(pool.map(start, stores, thread * 4)) == ["400"] * 3 + ["won"]


def test_what_was_acknowledged_survives_a_kill_and_nothing_is_half_there(store):
    with subprocess.Popen([sys.executable, "-c", WRITER], stdout=subprocess.PIPE) as writer:
        acknowledged = [writer.stdout.readline() for _ in range(30)]
        writer.kill()
        acknowledged += writer.stdout.readlines()
    found = store.transact(lambda records: list(records.newest_first("message", "t")))
    assert len(found) in (2 * len(acknowledged), 2 * len(acknowledged) + 2)


def test_the_migrations_give_todays_schema(store):
    store.transact(bool)
    with store.engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection, opts=VERSIONS), schema) == []


def test_a_dump_of_the_first_schema_opens_whole(store):
    load_first_dump(store)

    def read(records):
        [assistant] = records.page("assistant", "", Paging())["data"]
        *_, thread = records.page("thread", "", Paging())["data"]
        [run], response = records.newest_first("run", thread["id"]), next(records.newest_first("response", ""))
        records.add("message", [{"id": "later", "content": []}], thread["id"])
        return assistant, history(records, run, 100), as_chat(chained_items(records, response["id"]))

    assistant, thread, responses = store.transact(read)
    assert (assistant["name"], thread[0]["content"]) == ("Keeper", [TEXT])
    assert [message["role"] for message in thread] == ["user", "assistant", "tool", "assistant"]
    assert [message["content"] for message in responses] == [["One"], ["1"], ["Two"], ["2"]]


def test_a_store_from_a_newer_version_is_refused_untouched(store, tmp_path):
    load_first_dump(store)
    execute(store, "UPDATE latentserve_version SET version_num = '999'", "DROP TABLE latentserve_leases")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(ApiError, match="a newer latentserve wrote it"):
        store.transact(bool)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    assert not sa.inspect(store.engine).has_table("latentserve_leases")


def test_a_full_disk_is_a_503_that_changes_nothing(tmp_path):
    store, limits = Store(Settings(data_dir=str(tmp_path))), resource.getrlimit(resource.RLIMIT_FSIZE)
    store.transact(lambda records: records.add("thread", [{"id": "small"}]))
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, limits[1]))
    try:
        with pytest.raises(ApiError) as refused:
            store.transact(lambda records: records.add("thread", [{"id": "large", "text": "x" * (2 << 20)}]))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    page = store.transact(lambda records: records.page("thread", "", Paging()))
    assert (refused.value.status, page["data"]) == (503, [{"id": "small"}])


def test_a_run_that_waits_too_long_for_tools_expires_and_its_late_owner_cannot_write(store):
    run = {"id": "r", "object": "thread.run", "thread_id": "t", "status": "requires_action"}
    store.transact(lambda records: (records.add("run", [run], "t"), records.leases.grant("t", "run", "r", "", -2)))

    async def watch():
        runner = TaskRunner(store, 2, {"run": states.abandon_run})
        async with asyncio.timeout(20):
            while await store.read(lambda records: records.leases.on("t")):
                await asyncio.sleep(0.05)
        with pytest.raises(ApiError, match="given up for lost"):
            await LeasedTask(runner, "run", "r", "t").write(bool)

    asyncio.run(watch())
    assert store.transact(lambda records: records.get("run", "r", "t"))["status"] == "expired"


def test_a_lease_from_the_first_schema_has_no_checkpoint_and_ends_as_it_did(store):
    load_first_dump(store)
    with store.engine.connect() as connection:
        objects = connection.exec_driver_sql("SELECT kind, id, parent FROM latentserve_objects ORDER BY number").all()
    [(run, thread)] = [(name, parent) for kind, name, parent in objects if kind == "run"]
    failed, cancelled = [name for kind, name, _ in objects if kind == "response"]
    execute(
        store,
        f"INSERT INTO latentserve_leases VALUES ('{thread}', 'run', '{run}', 'dead', 0, false)",
        f"INSERT INTO latentserve_leases VALUES ('{failed}', 'response', '{failed}', 'dead', 0, false)",
        f"INSERT INTO latentserve_leases VALUES ('{cancelled}', 'response', '{cancelled}', 'dead', 0, true)",
    )

    async def watch():
        TaskRunner(store, 2, {"run": states.abandon_run, "response": abandon_response})
        async with asyncio.timeout(20):
            while await store.read(lambda records: records.leases.overdue()):
                await asyncio.sleep(0.02)

    def read(records):
        return [records.get("run", run, thread), records.get("response", failed), records.get("response", cancelled)]

    asyncio.run(watch())
    assert [each["status"] for each in store.transact(read)] == ["failed", "failed", "cancelled"]


def test_a_chain_is_one_query_and_ends_where_a_link_is_deleted_or_another_tenant_s(store):
    def add(records):
        for number in range(5):
            records.add("response", [{"id": f"r{number}"}], follows=f"r{number - 1}" if number else "")
            records.add("item", [{"id": f"i{number}"}], f"r{number}")
        for number in reversed(range(5)):
            records.add("output", [{"id": f"o{number}"}], f"r{number}")

    def chain(tenant=""):
        last, first, items = store.transact(lambda records: records.chain("response", "r3"), False, tenant)
        return last["id"], first["id"], " ".join(item["id"] for item in items)

    store.transact(add)
    statements = []
    sa.event.listen(store.engine, "before_execute", lambda *call: statements.append(call))
    assert (chain(), len(statements)) == (("r3", "r0", "i0 o0 i1 o1 i2 o2 i3 o3"), 1)
    store.transact(lambda records: records.delete("response", "r1"))
    assert chain() == ("r3", "r2", "i2 o2 i3 o3")
    with pytest.raises(ApiError, match="No response found"):
        chain("other")
