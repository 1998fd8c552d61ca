import resource
import shutil
import threading

import pytest
import torch
from engines import call_from_thread, flush, open_rank, outputs_of, scored
from safetensors.torch import save

from latentserve.workers.kv_cache import spill
from latentserve.workers.protocol.messages import Key, Prefix, Sampling, Scope, Submit

PROMPT = list(range(100))


def cached_after_a_restart(folder, place, salts=("",), **options):
    engine = open_rank(folder, spill_dir=str(place), **options).engine
    counts = [scored(engine, PROMPT, scope=Scope(salt))[0] for salt in salts]
    flush(engine)
    return counts


def test_salts_x_y_x_miss_miss_hit_in_memory_and_in_spill(checkpoint, tmp_path):
    assert cached_after_a_restart(checkpoint("v3"), tmp_path / "a", "xyx") == [0, 0, 96]
    assert [cached_after_a_restart(checkpoint("v3"), tmp_path / "b", salt) for salt in "xyx"] == [[0], [0], [96]]


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-9], lambda data: b"", lambda data: data[:999] + bytes([data[999] ^ 1]) + data[1000:], None],
    ids=["cut", "empty", "one bit", "another page"],
)
def test_a_damaged_file_is_a_miss_and_is_written_again(checkpoint, tmp_path, damage):
    cached_after_a_restart(checkpoint("v3"), tmp_path)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for (path, own), other in zip(files.items(), reversed(files.values()), strict=True):
        path.write_bytes(damage(own) if damage else other)
    assert [cached_after_a_restart(checkpoint("v3"), tmp_path) for _ in range(2)] == [[0], [96]]


def test_other_weights_dtypes_and_versions_miss_and_a_copy_of_the_weights_hits(checkpoint, tmp_path, monkeypatch):
    cached_after_a_restart(checkpoint("v3"), place := tmp_path / "spill")
    assert cached_after_a_restart(shutil.copytree(checkpoint("v3"), tmp_path / "copy"), place) == [96]
    assert cached_after_a_restart(checkpoint("v2"), place) == [0]
    assert cached_after_a_restart(checkpoint("v3"), place, dtype="bfloat16") == [0]
    assert cached_after_a_restart(checkpoint("v3"), place, kv_cache_dtype="fp8") == [0]
    assert cached_after_a_restart(checkpoint("v3"), place, kv_cache_dtype="fp8", dtype="bfloat16") == [0]
    monkeypatch.setattr(spill, "VERSION", spill.VERSION + 1)
    assert cached_after_a_restart(checkpoint("v3"), place) == [0]


def test_the_folder_stays_under_its_cap_and_keeps_other_files(checkpoint, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    cached_after_a_restart(checkpoint("v3"), tmp_path, "abcdefgh", spill_gb=2e-4)
    assert 1e5 < sum(path.stat().st_size for path in tmp_path.glob("*.page")) <= 2e5
    assert cached_after_a_restart(checkpoint("v3"), tmp_path, "ha", spill_gb=2e-4) == [96, 0]
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_full_disk_stops_spilling_and_not_serving(checkpoint, tmp_path, caplog):
    engine, limits = (
        open_rank(checkpoint("v3"), spill_dir=str(tmp_path)).engine,
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        counts = [scored(engine, PROMPT)[0] for _ in range(2)]
        flush(engine)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (counts, list(tmp_path.iterdir()), caplog.text.count("not being spilled")) == ([0, 96], [], 1)


def test_a_prefix_loses_its_end_first_and_the_folder_may_be_deleted(checkpoint, tmp_path):
    engine = open_rank(checkpoint("v3"), spill_dir=str(tmp_path), spill_gb=2e-4).engine
    shutil.rmtree(tmp_path)
    for prompt in (PROMPT * 2, [9] * 170):
        scored(engine, prompt)
        flush(engine)
    assert cached_after_a_restart(checkpoint("v3"), tmp_path) == [96]


def use(engine, prompt):
    cached, _ = scored(engine, prompt)
    flush(engine)
    return cached


@pytest.fixture
def written(monkeypatch):
    """The name of each page that is handed to the spill."""
    names, write = [], spill.Spill.save
    monkeypatch.setattr(spill.Spill, "save", lambda self, name, rows: (names.append(name), write(self, name, rows)))
    return names


@pytest.mark.parametrize("deleted", [2, 6])
def test_deleted_files_are_written_again_when_their_prefix_is_used(checkpoint, tmp_path, written, deleted):
    engine = open_rank(checkpoint("v3"), spill_dir=str(tmp_path)).engine
    use(engine, PROMPT)
    files = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for path in list(files)[:deleted]:
        path.unlink()
    assert use(engine, PROMPT) == 96
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == files
    assert len(written) == 6 + deleted


def test_the_engines_thread_leaves_the_disk_alone_as_lost_pages_are_written_again(checkpoint, tmp_path, monkeypatch):
    engine = open_rank(checkpoint("v3"), spill_dir=str(tmp_path)).engine
    use(engine, PROMPT)
    shutil.rmtree(tmp_path)
    threads, path = set(), spill.Spill._path
    monkeypatch.setattr(spill.Spill, "_path", lambda *both: threads.add(threading.current_thread()) or path(*both))
    use(engine, PROMPT)
    assert len(list(tmp_path.iterdir())) == 6
    assert threads and threading.current_thread() not in threads


def test_pages_that_the_cap_evicted_come_back_and_their_start_still_goes_last(checkpoint, tmp_path):
    engine = open_rank(checkpoint("v3"), spill_dir=str(tmp_path), spill_gb=2e-4).engine  # About 20 pages.
    for prompt in (PROMPT * 2, [9] * 400, PROMPT * 2, [8] * 170):
        use(engine, prompt)
    assert cached_after_a_restart(checkpoint("v3"), tmp_path) == [96]


def test_a_prefix_longer_than_the_spill_keeps_its_start_there_without_churn(checkpoint, tmp_path, written):
    engine = open_rank(checkpoint("v3"), spill_dir=str(tmp_path), spill_gb=2e-4).engine
    use(engine, PROMPT * 8)
    written.clear()
    assert [use(engine, PROMPT * 8) for _ in range(3)] == [784] * 3
    assert written == []
    assert cached_after_a_restart(checkpoint("v3"), tmp_path) == [96]


def test_a_request_that_waits_while_its_pages_are_evicted_gets_them_from_the_spill_in_another_thread(
    checkpoint, tmp_path, monkeypatch
):
    readers, read = set(), spill.Spill.load
    monkeypatch.setattr(spill.Spill, "load", lambda *given: readers.add(threading.current_thread()) or read(*given))
    rank = open_rank(checkpoint("v3"), spill_dir=str(tmp_path), cache_tokens=256)
    body = save({"kv": torch.ones(1, 3, 70, 48), "tokens": torch.tensor(PROMPT[:70])})
    call_from_thread(rank.engine, rank.editor.store, Prefix(Scope("edit", 70), []), body, 0)
    flush(rank.engine)
    rank.engine.scheduler.max_sequences = 1
    first = Submit(Key("first", 0, 0), [7] * 170, Sampling(0, 85))
    second = Submit(Key("second", 0, 0), PROMPT, Sampling(0, 1), arrived=1, scope=Scope("edit", 70))
    rank.engine.handle([first])
    while not rank.engine.scheduler.running:
        rank.engine.turn()
    [[output]] = outputs_of(rank.engine, [second])
    assert (output.finish, output.opening.cached) == ("length", 70)
    assert threading.current_thread() not in readers and any(each.name.startswith("fetch") for each in readers)


def test_a_transfer_that_fails_costs_its_pages_and_not_the_group(checkpoint, tmp_path, monkeypatch, caplog):
    def out_of_memory(*arguments):
        raise torch.OutOfMemoryError("no room")

    assert cached_after_a_restart(checkpoint("v3"), tmp_path) == [0]
    rank = open_rank(checkpoint("v3"), spill_dir=str(tmp_path))
    for name in ("_import", "_export"):
        monkeypatch.setattr(rank.runner.cache, name, out_of_memory)
    assert scored(rank.engine, PROMPT)[0] == 0
    with pytest.raises(torch.OutOfMemoryError):
        call_from_thread(rank.engine, rank.editor.retrieve, Prefix(Scope(), PROMPT), 0)
    assert scored(rank.engine, PROMPT)[0] == 96
    assert rank.engine.scheduler.load().cache_tokens_in_use == 0
    assert "could not be loaded" in caplog.text and "could not be spilled" in caplog.text
