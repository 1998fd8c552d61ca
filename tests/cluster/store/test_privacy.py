"""SQLite's files are their owner's alone, and deleted text is in none of them."""

import asyncio
import contextlib
import os
import random
import re
import sqlite3
import stat
import subprocess
import time

import batching
import pytest
import sqlalchemy as sa
from scripted import THINKER, ScriptedServer
from servers import wait_for

from latentserve.cluster.settings import Settings
from latentserve.cluster.store import retention, tables, tasks
from latentserve.cluster.store.database import Store

SECRET = "swordfish"
QUIET_SECONDS = "latentserve.cluster.store.erasure.QUIET_SECONDS"
FILES = ["store.sqlite", "store.sqlite-shm", "store.sqlite-wal"]


def contents(folder):
    """Read by another process: to close a file here would drop this one's locks on it."""
    return subprocess.run(["cat", *folder.iterdir()], capture_output=True).stdout


def holds_secret(folder):
    return SECRET.encode() in contents(folder)


def modes(folder):
    return {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}


def add(store, name, text=SECRET):
    store.transact(lambda records: records.add("thread", [{"id": name, "text": text}]))


@pytest.fixture
def open_folder(tmp_path):
    tmp_path.chmod(0o755)
    before = os.umask(0)
    yield tmp_path
    os.umask(before)


def test_new_files_are_private_whatever_the_umask_and_the_folders_mode(open_folder):
    add(store := Store(Settings(data_dir=str(open_folder))), "first")
    assert modes(open_folder) == dict.fromkeys(FILES, 0o600)
    for path in open_folder.iterdir():
        path.unlink()
    add(store, "second")
    assert modes(open_folder) == dict.fromkeys(FILES, 0o600)


def test_files_that_were_left_open_to_others_and_with_deleted_text_are_put_right(open_folder, monkeypatch):
    monkeypatch.setattr(QUIET_SECONDS, 0)
    with contextlib.closing(sqlite3.connect(open_folder / "store.sqlite")) as earlier:
        earlier.executescript(
            "PRAGMA journal_mode=WAL; PRAGMA secure_delete=OFF; CREATE TABLE old (text);"
            f"INSERT INTO old VALUES ('{SECRET * 2000}'); PRAGMA wal_checkpoint; DELETE FROM old;"
        )
        assert modes(open_folder) == dict.fromkeys(FILES, 0o644)
        store = Store(Settings(data_dir=str(open_folder)))
        store.transact(bool, writing=False)
        assert modes(open_folder) == dict.fromkeys(FILES, 0o600)
        asyncio.run(store.finish_erasing())
        assert not holds_secret(open_folder)


@pytest.fixture(scope="module")
def running(checkpoint, tmp_path_factory):
    """Its SQLite starts as in builds that leave deleted rows in place, and it never has a quiet moment to vacuum in."""

    def as_other_builds(*arguments, **options):
        (connection := connect(*arguments, **options)).execute("PRAGMA secure_delete=OFF")
        return connection

    connect = sqlite3.connect
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sqlite3.dbapi2, "connect", as_other_builds)
        patch.setattr(tasks, "PURGE_SECONDS", 0.05)
        patch.setattr(QUIET_SECONDS, 3600)
        folder = str(tmp_path_factory.mktemp("data"))
        server = ScriptedServer(Settings(model=str(checkpoint("v3")), chat_template=THINKER, data_dir=folder))
        yield server
        server.stop()


def create_file(client, **fields):
    file = client.files.create(file=(SECRET, SECRET.encode() * 5000), purpose="user_data", **fields)
    return lambda: client.files.delete(file.id)


def create_response(client):
    response = client.responses.create(input=SECRET, instructions=SECRET, background=True)
    list(client.responses.retrieve(response.id, stream=True))
    return lambda: client.responses.delete(response.id)


def create_chat(client):
    chat = client.chat.completions.create(model=None, messages=[{"role": "user", "content": SECRET}], store=True)
    return lambda: client.chat.completions.delete(chat.id)


def create_conversation(client):
    talk = client.conversations.create(items=[{"role": "user", "content": SECRET}], metadata={"a": SECRET})
    return lambda: client.conversations.delete(talk.id)


def create_item(client):
    talk = client.conversations.create(items=[{"role": "user", "content": SECRET}])
    [item] = client.conversations.items.list(talk.id)
    return lambda: client.conversations.items.delete(item.id, conversation_id=talk.id)


def create_assistant(client):
    assistant = client.beta.assistants.create(model=None, instructions=SECRET)
    return lambda: client.beta.assistants.delete(assistant.id)


def create_thread(client):
    assistant = client.beta.assistants.create(model=None)
    thread = {"messages": [{"role": "user", "content": SECRET}]}
    run = client.beta.threads.create_and_run_poll(assistant_id=assistant.id, thread=thread, instructions=SECRET)
    return lambda: client.beta.threads.delete(run.thread_id)


def create_message(client):
    thread = client.beta.threads.create()
    message = client.beta.threads.messages.create(thread.id, role="user", content=SECRET)
    return lambda: client.beta.threads.messages.delete(message.id, thread_id=thread.id)


def create_batch(client):
    batch, _, _ = batching.run(client, batching.jsonl([batching.row(SECRET)]))
    return lambda: [client.files.delete(name) for name in (batch.input_file_id, batch.output_file_id)]


RETAINED = [create_file, create_response, create_chat, create_conversation, create_thread, create_batch]


@pytest.mark.parametrize("create", [*RETAINED, create_item, create_assistant, create_message])
def test_deleted_text_is_in_no_file(running, create):
    running.say(SECRET if create in RETAINED else "Yes.")
    delete = create(running.client)
    assert holds_secret(running.settings.data_folder)
    delete()
    wait_for(lambda: not holds_secret(running.settings.data_folder), 5, pause=0.02)


def test_text_that_retention_or_an_expiry_removes_is_in_no_file(running):
    def change_objects(*conditions, **values):
        assert holds_secret(running.settings.data_folder)
        store.transact(lambda records: records.execute(tables.objects.update().where(*conditions).values(values)))

    store = Store(running.settings)
    create_file(running.client, expires_after={"anchor": "created_at", "seconds": 3600})
    change_objects(tables.objects.c.kind == "file", expires=1)
    wait_for(lambda: not holds_secret(running.settings.data_folder), 5, pause=0.02)
    for create in RETAINED:
        create(running.client)
    change_objects(sa.true(), written=0)
    asyncio.run(retention.expire(store, 3600))
    wait_for(lambda: not holds_secret(running.settings.data_folder), 5, pause=0.02)


def test_a_long_reader_holds_up_no_deletion_and_the_text_goes_when_it_has_left(tmp_path):
    add(store := Store(Settings(data_dir=str(tmp_path))), "first")
    with contextlib.closing(sqlite3.connect(tmp_path / "store.sqlite")) as backup:
        backup.executescript("BEGIN; SELECT * FROM latentserve_objects")
        began = time.monotonic()
        store.transact(lambda records: records.delete("thread", "first"))
        assert time.monotonic() - began < 10
        assert holds_secret(tmp_path)
    asyncio.run(store.finish_erasing())
    assert not holds_secret(tmp_path)


def test_copies_that_were_left_behind_as_rows_moved_between_pages_go_in_a_quiet_moment(tmp_path, monkeypatch):
    def text_of(number):
        return f"<{number}>" * rng.choice([10, 30, 60, 150, 200, 900])

    def churn(records):
        for number in range(1500):
            records.add("thread", [{"id": f"t{number}", "text": text_of(number)}])
            changed = rng.randint(max(0, number - 4), number)
            records.patch("thread", f"t{changed}", text=text_of(changed))
        for number in deleted:
            records.delete("thread", f"t{number}")

    def found():
        return set(map(int, re.findall(rb"<(\d+)><\1><", contents(tmp_path))))

    rng = random.Random(0)
    deleted = rng.sample(range(1500), 1000)
    store = Store(Settings(data_dir=str(tmp_path)))
    store.transact(churn)
    monkeypatch.setattr(QUIET_SECONDS, 0)
    asyncio.run(store.finish_erasing())
    assert found() == set(range(1500)) - set(deleted)
