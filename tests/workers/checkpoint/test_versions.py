"""What a rank takes for one version of a model, as its files are replaced, rewritten, touched and copied."""

import dataclasses
import hashlib
import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import groups
import pytest
import torch.distributed as dist
from engines import PLAIN, generate, open_rank, outputs_of

from latentserve.workers import rank as ranks
from latentserve.workers.checkpoint import fingerprint
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options, StartupError

REQUEST = Submit(Key("a", 0, 0), [5, 6, 7], Sampling(0, 8, temperature=0))


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("v3"), tmp_path / "model")


def flip_one_bit(folder):
    """In place, between two of the samples, and with the file's time of modification put back."""
    path = folder / "model.safetensors"
    before, samples = path.stat(), fingerprint.sampled(path)
    with path.open("r+b") as file:
        file.seek(before.st_size - 4)
        [byte] = file.read(1)
        file.seek(before.st_size - 4)
        file.write(bytes([byte ^ 1]))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fingerprint.sampled(path) == samples


def rename_over(folder, change=flip_one_bit):
    other = shutil.copytree(folder, folder.with_name("other"))
    change(other)
    (other / "model.safetensors").rename(folder / "model.safetensors")


def edit_json(name, **values):
    return lambda folder: (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | values))


CHANGES = {
    "one bit in place": flip_one_bit,
    "a rename": rename_over,
    "the config": edit_json("config.json", rms_norm_eps=0.01),
    "the tokenizer": edit_json("tokenizer_config.json", model_max_length=77),
    "a new template": lambda folder: (folder / "chat_template.jinja").write_text("{{ messages[0].content }}"),
}


def version_of(rank):
    return rank.facts.weights, rank.facts.text


def is_outdated(rank):
    return any(inventory.is_outdated() for inventory in rank.inventories)


@pytest.mark.parametrize("change", CHANGES)
def test_any_change_of_the_files_is_another_version(folder, change):
    before = open_rank(folder)
    assert not is_outdated(before)
    CHANGES[change](folder)
    assert is_outdated(before) and version_of(open_rank(folder)) != version_of(before)


def test_touching_copying_or_adding_other_files_is_the_same_version(folder):
    before = open_rank(folder)
    rename_over(folder, change=bool)
    (folder / "config.json").touch()
    (folder / "trainer_state.json").write_text("{}")
    assert not is_outdated(before)
    assert version_of(open_rank(shutil.copytree(folder, folder.with_name("copy")))) == version_of(before)


def test_a_link_that_is_pointed_elsewhere_is_another_version_if_the_files_there_differ(folder):
    link, copy = folder.with_name("current"), shutil.copytree(folder, folder.with_name("copy"))
    link.symlink_to(folder)
    rank = open_rank(link)
    link.unlink()
    link.symlink_to(copy)
    assert not is_outdated(rank)
    flip_one_bit(copy)
    assert is_outdated(rank)


def test_a_new_draft_model_calls_for_a_rollout_but_ends_no_reply(folder):
    draft = shutil.copytree(folder, folder.with_name("draft"))
    before = open_rank(folder, speculate=str(draft))
    flip_one_bit(draft)
    assert is_outdated(before) and version_of(open_rank(folder, speculate=str(draft))) == version_of(before)


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_rank_keeps_its_weights_when_their_file_is_overwritten_in_place(folder, kernels, dtype):
    engine = open_rank(folder, kernels=kernels, dtype=dtype).engine
    before = generate(engine, [REQUEST])
    path = folder / "model.safetensors"
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert str(path) not in Path("/proc/self/maps").read_text()
    assert generate(engine, [dataclasses.replace(REQUEST, key=Key("b", 0, 0))]) == before


def test_a_reply_resumes_whether_or_not_there_is_a_spill_but_not_on_other_weights(folder, tmp_path):
    def resume(weights, **options):
        begun = dataclasses.replace(REQUEST, generated=whole[:3], weights=weights)
        [outputs] = outputs_of(open_rank(folder, **options).engine, [begun])
        return outputs[-1].error or whole[:3] + [token for output in outputs for token in output.tokens]

    first = open_rank(folder)
    [whole] = generate(first.engine, [REQUEST])
    assert resume(first.facts.weights, spill_dir=str(tmp_path / "spill")) == whole
    assert resume(Checkpoint(folder).fingerprint(False, bool)) == whole
    flip_one_bit(folder)
    assert "weights changed" in resume(first.facts.weights)


def test_files_that_change_during_the_load_are_not_served(folder):
    def set_status(stage=None, **fields):
        if stage == "loading":
            rename_over(folder)

    with pytest.raises(StartupError, match="changed while they were being loaded"):
        ranks.Rank.load(ranks.RankContext(dist.HashStore()), Options(str(folder), **PLAIN), set_status)


def test_ranks_that_read_different_files_do_not_form_a_group(folder):
    other, store = shutil.copytree(folder, folder.with_name("other")), dist.HashStore()
    flip_one_bit(other)

    def load(number):
        seat = ranks.RankContext(store, number, 2, deadline=groups.DEADLINE)
        with pytest.raises(StartupError, match="Ranks 0 and 1 have read different model files"):
            ranks.Rank.load(seat, Options(str([folder, other][number]), kernels="cpu", **PLAIN))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(load, range(2)))


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The files that are read whole."""
    found, read = [], fingerprint.read_digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(fingerprint, "read_digest", lambda path, tick: found.append(path) or read(path, tick))
    return found


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def in_the_hubs_cache(path):
    blob = path.parent / "blobs" / sha256(b"weights")
    blob.parent.mkdir()
    blob.write_bytes(b"weights")
    path.symlink_to(blob)


def in_a_local_dir(path):
    from huggingface_hub._local_folder import write_download_metadata

    path.write_bytes(b"weights")
    write_download_metadata(path.parent, path.name, "c" * 40, sha256(b"weights"))


@pytest.mark.parametrize("download", [in_the_hubs_cache, in_a_local_dir])
def test_a_file_from_the_hub_is_not_read_for_its_digest_until_it_is_written_to(tmp_path, reads, download):
    download(path := tmp_path / "model.safetensors")
    assert (fingerprint.whole_digests([path], bool), reads) == ([sha256(b"weights")], [])
    time.sleep(0.02)
    path.write_bytes(b"tuned")
    assert fingerprint.whole_digests([path], bool) == [sha256(b"tuned")]


def test_a_machine_reads_an_untouched_file_once_for_all_its_ranks(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(fingerprint, "SETTLED_SECONDS", 0)
    (path := tmp_path / "model.safetensors").write_bytes(b"weights")
    assert (fingerprint.whole_digests([path] * 8, bool), reads) == ([sha256(b"weights")] * 8, [path])
