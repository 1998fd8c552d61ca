"""The disk tier alone, with values that follow from their keys."""

import functools
import hashlib
import itertools
import random
import resource
import shutil
import sqlite3
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from paths import DUMPS
from safetensors import deserialize

from latentserve.workers.protocol.startup import StartupError
from latentserve.workers.tiers import disk_index
from latentserve.workers.tiers.disk import INDEX_FILE, DiskTier

PAGE = 10_000
CAP = 1_050_000  # Nine tenths of what the index leaves hold 90 pages.
DIES_IN_A_WRITE = """
import os, pathlib, sys
from latentserve.workers.tiers import disk, disk_index
tier = disk.DiskTier(pathlib.Path(sys.argv[1]), int(sys.argv[2]))
disk_index.Index.add = lambda *_: os._exit(9)
tier.put([(bytes([number]) * 20, bytes(10_000)) for number in range(int(sys.argv[3]))])
"""


def keys(name, count):
    return [hashlib.sha1(f"{name} {number}".encode()).digest() for number in range(count)]


@functools.cache
def value(key):
    return hashlib.shake_128(key).digest(PAGE)


def put(tier, some):
    tier.put([(key, value(key)) for key in some])


def hits(tier, some):
    """Whether each key is a hit. No value may be wrong."""
    found = tier.get(some)
    assert all(each is None or each == value(key) for key, each in zip(some, found, strict=True))
    return [each is not None for each in found]


def use(tier, prefix):
    """What a request does. Returns how many pages it wrote."""
    missing = [key for key, there in zip(prefix, tier.contains(prefix), strict=True) if not there]
    for start in range(0, len(missing), 8):
        put(tier, missing[start : start + 8])
    put(tier, lost := tier.mark_used([prefix]))
    return len(missing) + len(lost)


def size(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


def test_many_pages_share_a_private_file_and_outlive_their_writer(tmp_path):
    put(DiskTier(folder := tmp_path / "a b?#%", 10**9), keys("a", 1000))
    assert hits(DiskTier(folder, 10**9), keys("a", 1001)) == [True] * 1000 + [False]
    assert [path.stat().st_mode & 0o777 for path in [folder, *folder.iterdir()]] == [0o700, 0o600, 0o600]


def test_the_most_recently_used_pages_survive_under_the_cap_whatever_extent_they_are_in(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    tiers, chance, order = [DiskTier(tmp_path, CAP) for _ in range(2)], random.Random(0), {}
    for turn in range(90):
        prefix = keys(chance.randrange(turn + 1), 1 + turn % 7)
        use(chance.choice(tiers), prefix)
        order = dict.fromkeys([*prefix, *order])
        assert all(hits(tiers[0], list(order)[:88])) and size(tmp_path) <= CAP
    assert not any(hits(tiers[1], list(order)[95:])) and (tmp_path / "notes.txt").read_text() == "mine"


def test_a_prefix_larger_than_the_cap_keeps_its_start_and_asks_for_no_more(tmp_path):
    tier, prefix = DiskTier(tmp_path, CAP), keys("long", 300)
    use(tier, prefix)
    assert all(hits(tier, prefix[:88])) and tier.mark_used([prefix]) == []
    use(tier, keys("other", 60))
    assert hits(tier, prefix[:25] + prefix[35:]) == [True] * 25 + [False] * 265


def test_a_lower_cap_shrinks_the_folder_and_a_value_above_it_evicts_nothing(tmp_path):
    put(DiskTier(tmp_path, 10**9), keys("old", 2000))
    put(tier := DiskTier(tmp_path, CAP), keys("new", 5))
    tier.put([(bytes(20), bytes(CAP))])
    assert size(tmp_path) <= CAP and all(hits(tier, keys("new", 5))) and tier.contains([bytes(20)]) == [False]


@pytest.mark.parametrize("files", ["*.extent", INDEX_FILE])
@pytest.mark.parametrize(
    "damage",
    [None, lambda data: b"", lambda data: data[:5000], lambda data: data[::-1], lambda data: data[PAGE + 32 :] + data],
    ids=["deleted", "empty", "cut", "noise", "other pages"],
)
def test_damage_is_a_miss_and_is_written_again(tmp_path, files, damage):
    use(tier := DiskTier(tmp_path, CAP), prefix := keys("a", 8))
    for path in tmp_path.glob(files):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    assert not any(hits(tier, prefix))
    for _ in range(2):  # The first write deletes a damaged index.
        use(tier, prefix)
    assert all(hits(tier, prefix))


def test_a_flipped_bit_costs_one_page(tmp_path):
    put(tier := DiskTier(tmp_path, 10**9), prefix := keys("a", 3))
    [extent] = tmp_path.glob("*.extent")
    data = bytearray(extent.read_bytes())
    data[len(data) // 2] ^= 1
    extent.write_bytes(data)
    assert (hits(tier, prefix), tier.mark_used([prefix])) == ([True, False, True], [prefix[1]])


def test_no_flipped_bit_in_the_index_gives_a_wrong_value_or_an_error(tmp_path):
    put(DiskTier(whole := tmp_path / "whole", CAP // 8), prefix := keys("a", 8))
    data, chance = (whole / INDEX_FILE).read_bytes(), random.Random(0)
    for place in chance.sample([place for place, byte in enumerate(data) if byte], 60):
        folder = shutil.copytree(whole, tmp_path / str(place))
        (folder / INDEX_FILE).write_bytes(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])
        hits(tier := DiskTier(folder, CAP // 8), prefix)
        use(tier, longer := keys("a", 12))
        assert len(hits(tier, longer)) == 12


def test_a_full_disk_stops_only_the_writes_and_warns_once(tmp_path, caplog):
    put(tier := DiskTier(tmp_path, 10**9), keys("a", 5))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (55_000, limits[1]))
    try:
        use(tier, keys("a", 30))
        assert hits(tier, keys("a", 6)) == [True] * 5 + [False] and len(tier.mark_used([keys("a", 30)])) == 1
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    use(tier, keys("a", 30))
    assert all(hits(tier, keys("a", 30))) and caplog.text.count("not being spilled") == 1


@pytest.mark.parametrize("pages", [2, 60], ids=["appending", "evicting"])
def test_a_crash_in_a_write_leaves_nothing_behind_and_spares_the_recent_pages(tmp_path, pages):
    tier = DiskTier(tmp_path, CAP)
    use(tier, keys("old", 70))
    use(tier, keys("recent", 10))
    assert subprocess.call([sys.executable, "-P", "-c", DIES_IN_A_WRITE, tmp_path, str(CAP), str(pages)]) == 9
    assert all(hits(tier, keys("recent", 10))) and tier.contains([bytes(20)]) == [False]
    use(tier, keys("new", 85))
    assert all(hits(tier, keys("new", 85))) and size(tmp_path) <= CAP


def test_servers_share_a_folder_that_is_deleted_again_and_again(tmp_path):
    def serve(name):
        tier = DiskTier(tmp_path, CAP)
        for turn in range(15):
            use(tier, prefix := keys(f"{name} {turn}", 20))
            hits(tier, prefix)
        return tier

    with ThreadPoolExecutor(3) as pool:
        servers = [pool.submit(serve, name) for name in "abc"]
        while not all(server.done() for server in servers):
            shutil.rmtree(tmp_path, ignore_errors=True)
            time.sleep(0.03)
    for turn, (writer, reader) in enumerate(itertools.permutations([server.result() for server in servers], 2)):
        use(writer, keys(turn, 40))
        assert all(hits(reader, keys(turn, 40))) and size(tmp_path) <= CAP


def test_a_server_that_hangs_in_a_write_blocks_no_reads_and_no_call_for_long(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_index, "BUSY_SECONDS", 0.01)
    put(tier := DiskTier(tmp_path, CAP), keys("a", 2))
    other = sqlite3.connect(tmp_path / INDEX_FILE)
    other.execute("BEGIN IMMEDIATE")
    put(tier, keys("a", 3))
    assert hits(tier, keys("a", 3)) == [True, True, False]
    other.close()


def test_the_first_formats_files_count_toward_the_cap_until_they_are_replaced_or_evicted(tmp_path):
    folder = shutil.copytree(DUMPS / "spill-1", tmp_path / "spill")
    files = {bytes.fromhex(path.stem): path.read_bytes() for path in folder.iterdir()}
    (folder / f"{'0' * 40}.page.0123abcd").write_text("An unfinished file.")
    DiskTier(folder, CAP)
    tier = DiskTier(folder, CAP)
    assert tier.get(list(files)) == list(files.values())
    put(tier, first := list(files)[:1])
    assert hits(tier, first) == [True] and len(list(folder.glob("*.page*"))) == len(files) - 1
    use(tier, keys("a", 100))
    assert not list(folder.glob("*.page")) and size(folder) <= CAP


def test_a_folder_that_cannot_be_made_is_refused_by_name(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StartupError, match=r"--spill-dir .*file/spill cannot be made: Not a directory"):
        DiskTier(tmp_path / "file/spill", CAP)


def test_a_stored_folder_of_extents_still_gives_the_pages_of_the_first_formats_sample(tmp_path):
    """`dumps/spill-2` is a tier that was given the rows of each file in `dumps/spill-1`."""
    pages = {bytes.fromhex(path.stem): dict(deserialize(path.read_bytes())) for path in (DUMPS / "spill-1").iterdir()}
    tier = DiskTier(shutil.copytree(DUMPS / "spill-2", tmp_path / "spill"), 10**9)
    assert tier.get(list(pages)) == [tensors["rows"]["data"] for tensors in pages.values()]
