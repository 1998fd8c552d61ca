"""A batch outlives its replicas, with every row in its files once. Files last until they are deleted or expire."""

import asyncio
import functools
import json
import os
import subprocess
from types import SimpleNamespace
from unittest import mock

import openai
import pytest
import sqlalchemy as sa
from batching import CHAT, ENDED, jsonl, row
from replicas import Replica, until

from latentserve.cluster.api.batches import files, job, window
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.settings import Settings
from latentserve.cluster.store import database, expiry, retention, tables, tasks
from latentserve.workers.protocol.messages import SHUTTING_DOWN, Delivery, Opening, Output

on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


class BatchReplica(Replica):
    """Its rows wait until the test answers them. A row's seed is its number."""

    def __init__(self, settings, language):
        super().__init__(settings, language)
        self.end = min(language.model.end_tokens)
        self.held = {}
        self.router.submit = lambda submit, sink: self.held.update({submit.key: (submit, sink)})
        self.router.abort = lambda key: self.held.pop(key, None)

    async def begin(self, count, url=CHAT, **body):
        data = jsonl(row(number, url, seed=number, **body) for number in range(count))
        file = await self.client.files.create(file=data, purpose="batch")
        return await self.client.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")

    async def answer(self, batch, count):
        """The newest rows, so that the stored ones are no prefix. Returns their numbers once they are stored."""
        wanted = (await self.client.batches.retrieve(batch.id)).request_counts.completed + count
        numbers = []
        for _ in range(count):
            await until(lambda: self.held)
            key, (submit, sink) = self.held.popitem()
            sink.put([Output(key, 0, [self.end], "stop", opening=Opening(0.0, 0, [], ""))])
            numbers.append(submit.sampling.seed)
        await self.wait(batch, lambda found: found.request_counts.completed == wanted)
        return numbers

    async def wait(self, batch, condition=lambda found: found.status in ENDED):
        while not condition(found := await self.client.batches.retrieve(batch.id)):
            await asyncio.sleep(0.005)
        return found

    async def lines(self, file):
        return [json.loads(line) for line in (await self.client.files.content(file)).text.splitlines()]

    def count(self, table, *conditions):
        query = sa.select(sa.func.count()).select_from(table).where(*conditions)
        return self.store.transact(lambda records: records.execute(query).scalar())

    def change_objects(self, **values):
        self.store.transact(lambda records: records.execute(tables.objects.update().values(**values)))


@pytest.fixture(scope="module")
def language(checkpoint):
    return Language(Settings(model=str(checkpoint("v3"))))


@pytest.fixture
def start(settings, language, monkeypatch):
    monkeypatch.setattr(tasks, "TICK", 0.02)
    monkeypatch.setattr(tasks, "RENEWAL_SECONDS", 0.03)
    monkeypatch.setattr(tasks, "MAX_TAKEOVERS", 1)
    monkeypatch.setattr(job, "COMMIT_SECONDS", 0.01)
    monkeypatch.setattr(window, "RECHECK_SECONDS", 0.01)
    started = []

    def start():
        started.append(BatchReplica(settings, language))
        return started[-1]

    yield start
    for replica in started:
        replica.store.threads.shutdown()
        replica.store.engine.dispose()


@in_loop
async def test_a_batch_that_gets_further_outlives_any_number_of_replicas_and_answers_each_row_once(start):
    lives = tasks.MAX_TAKEOVERS + 1
    replica = start()
    batch = await replica.begin(2 * lives + 3, "/v1/responses", input="Hi")
    answered = []
    for _ in range(lives):
        await until(lambda: len(replica.held) > 2)  # noqa: B023
        answered += await replica.answer(batch, 2)
        await replica.kill()
        replica = start()
    answered += await replica.answer(batch, 3)
    batch = await replica.wait(batch)
    numbers = list(range(2 * lives + 3))
    assert (batch.status, batch.usage.output_tokens, sorted(answered)) == ("completed", len(numbers), numbers)
    assert [each["custom_id"] for each in await replica.lines(batch.output_file_id)] == numbers
    assert replica.count(tables.objects, tables.objects.c.kind == "response") == len(numbers)
    assert replica.count(tables.leases) == 0


@on_sqlite
@in_loop
async def test_a_batch_that_gets_no_further_fails_with_each_row_in_one_file(start):
    replica = start()
    batch = await replica.begin(3)
    answered = await replica.answer(batch, 1)
    for _ in range(tasks.MAX_TAKEOVERS + 1):
        await until(lambda: replica.held)  # noqa: B023
        await replica.kill()
        replica = start()
    batch = await replica.wait(batch)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "server_error")
    assert [each["custom_id"] for each in await replica.lines(batch.output_file_id)] == answered
    errors = [(each["custom_id"], each["error"]["code"]) for each in await replica.lines(batch.error_file_id)]
    assert errors == [(number, "batch_failed") for number in range(3) if number not in answered]
    assert (batch.request_counts.completed, batch.request_counts.failed) == (1, 2)


@in_loop
async def test_a_replica_that_has_lost_its_lease_stores_no_result(start, monkeypatch):
    old = start()
    batch = await old.begin(1)
    await until(lambda: old.held)
    [task] = old.runner.leased.values()
    monkeypatch.setattr(task.stopped, "set", lambda: None)  # It has not heard yet.
    old.router.can_generate = False
    await old.store.write(lambda records: records.leases.vacate(task.owner, graceful=False))
    new = start()
    await until(lambda: new.held)
    key, (_, sink) = old.held.popitem()
    sink.put([Output(key, 0, [5, old.end], "stop", opening=Opening(0.0, 0, [], ""))])
    await until(lambda: not old.runner.leased)
    await new.answer(batch, 1)
    batch = await new.wait(batch)
    assert (batch.request_counts.completed, batch.usage.output_tokens) == (1, 1)


@on_sqlite
@in_loop
async def test_a_draining_replica_hands_its_batch_over_which_is_not_counted_against_it(start, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_TAKEOVERS", 0)
    old = start()
    batch = await old.begin(6)
    answered = await old.answer(batch, 1)
    old.router.can_generate = False
    old.router.news = Delivery([], draining=True)
    for key, (_, sink) in old.held.items():
        sink.put([Output(key, 0, [], "error", SHUTTING_DOWN)])
    new = start()
    answered += await new.answer(batch, 5)
    assert ((await new.wait(batch)).error_file_id, sorted(answered)) == (None, list(range(6)))


@on_sqlite
@in_loop
async def test_rows_in_flight_follow_the_slots_and_batches_share_them(start):
    replica = start()
    replica.router.can_generate = False
    with mock.patch.object(window.Window, "enter", autospec=True, side_effect=window.Window.enter) as enter:
        for count in (1, 2):
            await replica.begin(30, max_tokens=count)
        await until(lambda: enter.call_count == 2)  # Each batch's first row waits for a place.
    assert not replica.held
    replica.router.news = Delivery([], slots=8)
    replica.router.can_generate = True
    await until(lambda: len(replica.held) >= 12)
    await asyncio.sleep(0.1)
    assert len(replica.held) == 12
    assert {submit.sampling.max_tokens for submit, _ in replica.held.values()} == {1, 2}


@pytest.mark.parametrize(
    ("settings", "status"), [("postgresql", "cancelled"), ("sqlite", "expired")], indirect=["settings"]
)
@in_loop
async def test_a_batch_that_ends_early_keeps_its_results_and_lists_the_other_rows(start, status, monkeypatch):
    owner = start()
    batch = await owner.begin(8)
    answered = await owner.answer(batch, 2)
    other = start()
    if status == "cancelled":
        assert (await other.client.batches.cancel(batch.id)).status == "cancelling"
    else:
        later = batch.created_at + 24 * 3600
        monkeypatch.setattr(job, "time", SimpleNamespace(time=lambda: later))
    batch = await other.wait(batch)
    errors = await other.lines(batch.error_file_id)
    assert batch.status == status and getattr(batch, f"{status}_at") and not owner.held
    assert [each["custom_id"] for each in await other.lines(batch.output_file_id)] == sorted(answered)
    assert [each["custom_id"] for each in errors] == sorted(set(range(8)) - set(answered))
    assert {each["error"]["code"] for each in errors} == {f"batch_{status}"}


@in_loop
async def test_a_deleted_input_lasts_until_its_batch_has_ended_and_an_expired_output_is_gone(start):
    old = start()
    batch = await old.begin(2)
    await old.client.files.delete(batch.input_file_id)
    await expiry.purge(old.store)
    await old.kill()
    new = start()
    await new.answer(batch, 2)
    batch = await new.wait(batch)
    await expiry.purge(new.store)
    assert new.count(tables.contents) == 2
    await new.store.write(lambda records: records.expire_at(batch.output_file_id, batch.created_at - 5))
    assert (await new.client.files.list()).data == []
    with pytest.raises(openai.NotFoundError):
        await new.client.files.content(batch.output_file_id)
    await expiry.purge(new.store)
    assert new.count(tables.contents) == 0


@in_loop
async def test_retention_spares_a_batch_at_work_and_its_input_and_then_leaves_nothing(start):
    async def a_period_passes():
        replica.change_objects(written=0)
        await retention.expire(replica.store, 60)
        await expiry.purge(replica.store)

    replica = start()
    batch = await replica.begin(2)
    await replica.answer(batch, 1)
    await a_period_passes()
    assert len(await replica.lines(batch.input_file_id)) == 2
    await replica.answer(batch, 1)
    await replica.wait(batch)
    await a_period_passes()
    assert (await replica.client.files.list()).data == (await replica.client.batches.list()).data == []
    assert replica.count(tables.contents) == 0
    await a_period_passes()
    assert replica.count(tables.objects) == 0


@on_sqlite
@in_loop
async def test_a_batch_waits_out_a_full_disk_however_often_it_is_taken_over(start, monkeypatch):
    def full(*_):
        failures.append(True)
        raise OSError("No space left on device")

    monkeypatch.setattr(database, "OUTAGE_SECONDS", 0)
    failures = []
    replica = start()
    batch = await replica.begin(2)
    with monkeypatch.context() as patch:
        patch.setattr(job.states, "add_results", full)
        while len(failures) <= tasks.MAX_TAKEOVERS + 2:
            assert (await replica.client.batches.retrieve(batch.id)).status != "failed"
            while replica.held:
                key, (_, sink) = replica.held.popitem()
                sink.put([Output(key, 0, [replica.end], "stop", opening=Opening(0.0, 0, [], ""))])
    await replica.answer(batch, 2)
    batch = await replica.wait(batch)
    assert [each["custom_id"] for each in await replica.lines(batch.output_file_id)] == [0, 1]


@pytest.fixture
def small_disk(tmp_path):
    """The store's folder is a disk of 24 MiB."""
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "none", tmp_path], capture_output=True).returncode:
        pytest.skip("Only root can mount a small disk.")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@on_sqlite
@in_loop
async def test_a_batch_keeps_the_rows_that_finish_while_its_disk_is_full(small_disk, start):
    replica = start()
    batch = await replica.begin(3)
    await until(lambda: len(replica.held) == 3)
    with (small_disk / "filler").open("wb", buffering=0) as filler:
        filler.write(bytes(32 << 20))
    await until(lambda: replica.store.health.fault)
    for key, (_, sink) in list(replica.held.items()):
        sink.put([Output(key, 0, [replica.end], "stop", opening=Opening(0.0, 0, [], ""))])
    await asyncio.sleep(0.3)
    (small_disk / "filler").unlink()
    batch = await replica.wait(batch)
    assert [each["custom_id"] for each in await replica.lines(batch.output_file_id)] == [0, 1, 2]


@on_sqlite
@in_loop
async def test_an_upload_that_would_fill_the_disk_leaves_it_free(small_disk, start):
    replica = start()
    with pytest.raises(openai.InternalServerError, match="no room for this file"):
        await replica.client.files.create(file=os.urandom(30 << 20), purpose="batch")
    assert replica.count(tables.contents) == 0
    data = os.urandom(9 << 20)
    file = await replica.client.files.create(file=data, purpose="batch")
    assert (await replica.client.files.content(file.id)).content == data


@pytest.mark.parametrize("fault", [OSError("No space left on device"), MemoryError()])
@on_sqlite
@in_loop
async def test_an_upload_that_is_broken_off_frees_its_bytes(start, monkeypatch, fault):
    monkeypatch.setattr(files.Records, "change_kind", mock.Mock(side_effect=fault))
    monkeypatch.setattr(tasks, "PURGE_SECONDS", 0.01)
    replica = start()
    with pytest.raises((openai.APIError, MemoryError)):  # Starlette raises it again once it has answered.
        await replica.client.files.create(file=bytes(5 << 20), purpose="batch")
    await until(lambda: not replica.count(tables.contents))
    assert (await replica.client.files.list()).data == []
