"""The store comes back from each fault by itself, and logs one line each way."""

import ctypes
import logging
import os
import resource
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from latentserve.cluster.errors import ApiError
from latentserve.cluster.settings import Settings
from latentserve.cluster.store.database import Store
from latentserve.cluster.store.health import Health

CAPABILITY_VERSION = 0x20080522


@pytest.fixture
def lines(caplog, monkeypatch):
    monkeypatch.setattr("latentserve.cluster.store.health.log", logging.getLogger("store"))
    return lambda: [record.getMessage() for record in caplog.records if record.name == "store"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "data"


def open_store(folder, first="before"):
    store = Store(Settings(data_dir=str(folder)))
    add(store, first)
    return store


def add(store, name):
    store.transact(lambda records: records.add("thread", [{"id": name}]))


def names(store):
    threads = store.transact(lambda records: list(records.newest_first("thread", "")), writing=False)
    return [thread["id"] for thread in reversed(threads)]


def assert_refuses(store):
    for attempt in (lambda: add(store, "refused"), store.probe, lambda: add(store, "refused")):
        with pytest.raises(ApiError, match="The store cannot be used"):
            attempt()
    assert store.health.state == "unavailable"


def assert_recovered(store, lines, expected):
    add(store, "after")
    store.probe()
    assert (names(store), store.health.state) == (expected, "ok")
    lost, back = lines()
    assert lost.startswith("The store cannot be used: ")
    assert back == "The store works again."


def bound_by_modes(scenario):
    """Run it in a thread that has given up root's right to ignore file modes."""

    def run():
        if os.geteuid() == 0:
            header = (ctypes.c_uint32 * 2)(CAPABILITY_VERSION, 0)
            if sys.platform != "linux" or ctypes.CDLL(None).capset(header, (ctypes.c_uint32 * 6)()):
                pytest.skip("Root cannot give up its capabilities here, so no file is read-only to it.")
        scenario()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(run).result()


@contextmanager
def read_only(paths):
    modes = {path: path.stat().st_mode for path in paths}
    for path, mode in modes.items():
        path.chmod(mode & ~0o222)
    try:
        yield
    finally:
        for path, mode in modes.items():
            path.chmod(mode)


@pytest.mark.parametrize("patterns", [["data"], ["data/*.sqlite"], ["data", "data/*"]], ids=["folder", "file", "both"])
def test_writes_work_again_after_the_data_was_read_only(folder, lines, patterns):
    def scenario():
        store = open_store(folder)
        store.engine.dispose()  # The modes bind only the connections that are opened later.
        with read_only([path for pattern in patterns for path in folder.parent.glob(pattern)]):
            assert_refuses(store)
        assert_recovered(store, lines, ["before", "after"])

    bound_by_modes(scenario)


def test_a_connection_that_only_read_while_the_file_was_read_only_fails_no_later_write(folder, lines):
    def scenario():
        store = open_store(folder)
        store.engine.dispose()
        with read_only([folder / "store.sqlite"]):
            assert names(store) == ["before"]
        add(store, "after")
        assert (names(store), lines()) == (["before", "after"], [])

    bound_by_modes(scenario)


def test_writes_work_again_after_the_disk_was_full(folder, lines):
    store = open_store(folder)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        assert_refuses(store)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_recovered(store, lines, ["before", "after"])


def test_after_the_folder_is_deleted_writes_go_to_a_new_one(folder, lines):
    store = open_store(folder)
    shutil.rmtree(folder)
    assert_recovered(store, lines, ["after"])
    assert names(open_store(folder, "restarted")) == ["after", "restarted"]


def test_a_folder_that_is_replaced_by_a_backup_is_read_and_written(folder, lines, tmp_path):
    store = open_store(folder)
    open_store(tmp_path / "backup", "backed_up").engine.dispose()
    folder.rename(tmp_path / "old")
    (tmp_path / "backup").rename(folder)
    assert_recovered(store, lines, ["backed_up", "after"])
    assert "deleted or replaced" in lines()[0]


def test_a_write_to_a_file_that_is_deleted_meanwhile_is_not_acknowledged(folder):
    with pytest.raises(ApiError, match="deleted or replaced"):
        open_store(folder).transact(lambda records: shutil.rmtree(folder))


def test_postgresql_may_reset_its_connections_and_restart(postgres, lines):
    store = Store(Settings(database_url=postgres.new_database()))
    add(store, "before")
    with store.engine.connect() as idle, store.engine.connect() as other:
        victim = idle.exec_driver_sql("SELECT pg_backend_pid()").scalar()
        idle.close()
        other.exec_driver_sql(f"SELECT pg_terminate_backend({victim}, 5000)")
    add(store, "reset")
    assert lines() == []
    postgres.stop()
    try:
        assert_refuses(store)
    finally:
        postgres.start()
    assert_recovered(store, lines, ["before", "reset", "after"])
    store.engine.dispose()


def test_a_cause_is_told_without_the_password(lines):
    error = Health("db-secret").fail("no route to tester:db-secret@host\nDETAIL: more")
    assert str(error) == "The store cannot be used: no route to tester:***@host."
    assert "db-secret" not in lines()[0]
