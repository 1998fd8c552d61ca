"""Downloads, from a mirror on loopback that can list a branch but not a commit."""

import hashlib
import json
import os
import signal
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from faulty_hub import FAULTS, with_faults
from filelock import FileLock
from huggingface_hub import constants

from latentserve.workers.checkpoint import hub_outages
from latentserve.workers.checkpoint.locate import locate
from latentserve.workers.inspection import remove_partial_downloads
from latentserve.workers.protocol.startup import Options, StartupError

COMMIT = "c" * 40
FILES = {"config.json": b"{}", "tokenizer.json": b"[]", "model.safetensors": b"weights", "model.bin": b"twice"}


@with_faults
class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        path = self.path.partition("?")[0]
        body = None
        if path == "/api/models/owner/model/tree/main":
            sizes = {name: len(data) for name, data in FILES.items()} | self.server.claimed_sizes
            ids = {name: hashlib.sha1(data).hexdigest() for name, data in FILES.items()}
            body = json.dumps([{"type": "file", "oid": ids[n], "path": n, "size": sizes[n]} for n in FILES]).encode()
        elif path.startswith(("/owner/model/resolve/main/", f"/owner/model/resolve/{COMMIT}/")):
            body = FILES.get(path.rpartition("/")[2])
        self.server.paths.append(path)
        self.send_response(404 if body is None or self.server.broken else 200)
        self.send_header("Content-Length", str(len(body or b"")))
        self.send_header("ETag", hashlib.sha1(body or b"").hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body or b""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.claimed_sizes, server.paths, server.broken = {}, [], False
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_a_rank_gets_the_weights_of_the_commit_that_the_command_pinned(mirror):
    small = locate(Options("owner/model"), weights=False)
    assert (small.name, names(small)) == (COMMIT, ["config.json", "tokenizer.json"])
    whole = locate(Options("owner/model", revision=COMMIT))
    assert names(whole) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert (whole / "model.safetensors").read_bytes() == b"weights"


@pytest.mark.parametrize("revision", [None, COMMIT])
def test_what_was_downloaded_is_served_without_the_hub(mirror, monkeypatch, revision):
    folder = locate(Options("owner/model"))
    mirror.broken = True
    assert locate(Options("owner/model", revision=revision)) == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert locate(Options("owner/model", revision=revision)) == folder


def test_weights_that_the_disk_cannot_hold_are_refused_before_they_are_fetched(mirror):
    mirror.claimed_sizes = {"model.safetensors": 10**18}
    with pytest.raises(StartupError, match=r"needs 1,000,000,000.0 GB more.*set HF_HOME"):
        locate(Options("owner/model"))
    assert not any(path.endswith(".safetensors") for path in mirror.paths)


def test_a_new_commit_of_the_same_weights_needs_no_room_for_them(mirror):
    folder = locate(Options("owner/model"))
    folder.rename(folder.with_name("b" * 40))
    mirror.claimed_sizes = {"model.safetensors": 10**18}
    assert (locate(Options("owner/model")) / "model.safetensors").read_bytes() == b"weights"


def test_an_unknown_repository_or_revision_is_named(mirror):
    for options in (Options("owner/other"), Options("owner/model", revision="d" * 40)):
        with pytest.raises(StartupError, match=f"{options.model} is not a folder here.*404"):
            locate(options)


@pytest.mark.parametrize("has_index", [True, False])
def test_a_vision_tower_and_mistrals_second_copy_are_not_fetched(mirror, monkeypatch, has_index):
    more = {"consolidated.safetensors": b"again", "consolidated.safetensors.index.json": b"{ }", "params.json": b"{  }"}
    if has_index:
        index = {"language_model.lm_head.weight": "model.safetensors", "vision_tower.w": "vision.safetensors"}
        more["vision.safetensors"] = b"eyes"
        more["model.safetensors.index.json"] = json.dumps({"weight_map": index}).encode()
    for name, content in more.items():
        monkeypatch.setitem(FILES, name, content)
    folder = locate(Options("owner/model"))
    fetched = [name for name in names(folder) if name != "model.safetensors.index.json"]
    assert fetched == ["config.json", "model.safetensors", "params.json", "tokenizer.json"]
    mirror.broken = True
    assert locate(Options("owner/model")) == folder


def test_a_tower_is_fetched_unless_only_the_language_model_is_served(mirror, monkeypatch):
    index = {"language_model.lm_head.weight": "text.safetensors", "vision_tower.w": "vision.safetensors"}
    config = {"model_type": "mistral3", "text_config": {}, "vision_config": {"patch_size": 14}}
    more = {"model.safetensors.index.json": {"weight_map": index}, "config.json": config}
    more |= {"preprocessor_config.json": {}, "text.safetensors": "words", "vision.safetensors": "eyes"}
    for name, content in more.items():
        monkeypatch.setitem(FILES, name, json.dumps(content).encode())
    assert "vision.safetensors" not in names(locate(Options("owner/model", language_model_only=True)))
    assert "vision.safetensors" in names(locate(Options("owner/model")))


@pytest.mark.parametrize("fault", FAULTS)
def test_a_hub_that_is_down_is_asked_once_in_a_start_of_a_cached_model(mirror, monkeypatch, fault):
    folder = locate(Options("owner/model"))
    monkeypatch.setattr(hub_outages, "PROBE_SECONDS", 0.1)
    asked = []
    mirror.fault = lambda request: asked.append(request.path) or fault
    assert locate(Options("owner/model"), weights=False) == folder
    assert locate(Options("owner/model", revision=COMMIT)) == folder
    assert len(asked) <= 1


@pytest.mark.parametrize("fault", [429, 500, 503, "hang up"])
def test_every_request_is_retried_though_the_small_files_are_cached(mirror, monkeypatch, fault):
    waits, seen = [], set()
    monkeypatch.setattr(time, "sleep", waits.append)

    def fail_once(request):
        is_new = (request.command, request.path) not in seen
        seen.add((request.command, request.path))
        return fault if is_new else None

    mirror.fault = fail_once
    locate(Options("owner/model"), weights=False)
    seen.clear()
    assert (locate(Options("owner/model", revision=COMMIT)) / "model.safetensors").read_bytes() == b"weights"
    assert fault not in (429, 503) or min(waits) >= 30  # Retry-After


def test_a_listing_that_never_answers_is_given_up(mirror, monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.02)
    mirror.fault = lambda _: "silence"
    with pytest.raises(StartupError, match="timed out"):
        locate(Options("owner/model"))


def test_only_the_partial_file_of_a_live_download_stays(mirror, tmp_path):
    blobs = locate(Options("owner/model"), weights=False).parents[1] / "blobs"
    for clean in (locate, remove_partial_downloads):
        for name in ("dead.0123abcd.incomplete", "older.incomplete", "live.0123abcd.incomplete"):
            (blobs / name).write_bytes(b"begun")
        with FileLock(tmp_path / ".locks" / "models--owner--model" / "live.lock"):
            clean(Options("owner/model"))
        assert [path.name for path in blobs.glob("*.incomplete")] == ["live.0123abcd.incomplete"]


def test_ctrl_c_neither_waits_for_a_download_nor_leaves_its_file(mirror, tmp_path):
    interrupted = threading.Event()

    def interrupt(request):
        if request.command == "GET" and request.path.endswith("model.safetensors"):
            os.kill(os.getpid(), signal.SIGINT)
            interrupted.wait(10)

    mirror.fault = interrupt
    with pytest.raises(KeyboardInterrupt):
        locate(Options("owner/model"))
    left = [*tmp_path.rglob("*.incomplete"), *tmp_path.rglob("*.safetensors")]
    interrupted.set()
    assert not left


@pytest.mark.parametrize("absent", ["config.json", "model.safetensors"])
def test_an_adapter_is_named_as_one(mirror, monkeypatch, absent):
    monkeypatch.delitem(FILES, absent)
    monkeypatch.setitem(FILES, "adapter_model.safetensors", b"factors")
    monkeypatch.setitem(FILES, "adapter_config.json", b"{}")
    with pytest.raises(StartupError, match=r"adapter.*base model"):
        locate(Options("owner/model"))
