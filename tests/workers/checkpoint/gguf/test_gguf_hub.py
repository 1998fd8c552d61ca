"""GGUF models from a mirror on loopback, which can list a branch but not a commit."""

import hashlib
import json
import re
import shutil
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import huggingface_hub
import pytest
from faulty_hub import FAULTS, with_faults
from huggingface_hub import constants
from tiny_gguf import Draft

from latentserve.workers.checkpoint import hub_outages
from latentserve.workers.checkpoint.gguf.files import choose
from latentserve.workers.checkpoint.load import read_model_spec
from latentserve.workers.checkpoint.locate import downloaded_bytes, locate
from latentserve.workers.inspection import hub_commit, plan, prepare
from latentserve.workers.protocol.startup import Options, StartupError

COMMIT = "c" * 40
MODEL = "owner/model:q4_k_m"
PARTS = [f"Q4_K_M/model-Q4_K_M-0000{number}-of-00002.gguf" for number in (1, 2)]
OTHERS = ["model-UD-Q4_K_XL.gguf", "model-Q8_0.gguf", "mmproj-Q4_K_M.gguf", "config.json"]


@with_faults
class Mirror(BaseHTTPRequestHandler):
    def do_HEAD(self):
        server = self.server
        path = unquote(self.path.partition("?")[0])
        body = None
        if path == "/api/models/owner/model/tree/main":
            names = [name for name in server.files if "/" not in name or "recursive=true" in self.path.lower()]
            body = json.dumps([{"type": "file", "oid": "0", "path": name, "size": 1} for name in names]).encode()
        elif match := re.fullmatch(f"/owner/model/resolve/(main|{COMMIT})/(.*)", path):
            body = server.files.get(match[2])
        status = 404 if body is None or server.broken else 200
        body = body if status == 200 else b""
        etag = hashlib.sha1(body).hexdigest()
        if status == 200 and server.takes_ranges and (span := re.findall(r"\d+", self.headers.get("Range", ""))):
            status = 206
            body = body[int(span[0]) : int(span[1]) + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Linked-Size", str(server.claimed_size or len(body)))
        self.send_header("ETag", etag)
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.server.sent += len(body)
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """A Llama 3, whose rotary factors are a tensor at the end of the last part."""
    folder = tmp_path_factory.mktemp("published")
    draft = Draft("llama", ["Q8_0"])
    draft.keys["general.description"] = "long " * 30000
    return draft.write(folder / "model-Q4_K_M.gguf", 12)


@pytest.fixture
def mirror(monkeypatch, tmp_path, published, own_cache):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.files = {f"Q4_K_M/{path.name}": path.read_bytes() for path in published.parent.iterdir()}
    server.files |= dict.fromkeys(OTHERS, b"{}")
    server.sent = server.claimed_size = 0
    server.broken = False
    server.takes_ranges = True
    server.handle_error = lambda *_: None  # A client that has read enough hangs up.
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    url = f"http://127.0.0.1:{server.server_port}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_the_command_and_the_ingress_fetch_only_headers(mirror, published, takes_ranges):
    mirror.takes_ranges = takes_ranges
    facts = prepare(Options(MODEL), weights=True)
    assert (facts.commit, facts.vocabulary, facts.end_tokens) == (COMMIT, 300, (1,))
    assert plan(Options(MODEL), *[1e9] * 4) == plan(Options(str(published)), *[1e9] * 4)
    rotaries = [
        read_model_spec(path, Options()).mixers[0].rotary for path in (locate(Options(MODEL), False), published)
    ]
    assert rotaries[0].table(9).equal(rotaries[1].table(9))
    assert downloaded_bytes(MODEL) == 0
    assert not takes_ranges or mirror.sent < sum(map(len, mirror.files.values())) / 4


def test_a_rank_on_another_node_downloads_only_the_tag_s_files_of_the_pinned_commit(mirror, tmp_path):
    options = Options(MODEL, revision=hub_commit(Options(MODEL)))
    shutil.rmtree(tmp_path / "cache")
    snapshot = locate(options).parents[1]
    found = {str(path.relative_to(snapshot)): path.read_bytes() for path in snapshot.rglob("*.*")}
    assert (snapshot.name, found) == (COMMIT, {name: mirror.files[name] for name in PARTS})
    assert downloaded_bytes(MODEL) == sum(map(len, found.values()))


@pytest.mark.parametrize("revision", [None, COMMIT])
@pytest.mark.parametrize("by_us", [True, False])
def test_what_was_downloaded_is_served_without_the_hub(mirror, monkeypatch, revision, by_us):
    paths = [locate(Options(MODEL)) if by_us else huggingface_hub.hf_hub_download("owner/model", n) for n in PARTS]
    mirror.broken = True
    for offline in (False, True):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
        assert prepare(Options(MODEL, revision=revision), weights=True).commit == COMMIT
        assert str(locate(Options(MODEL, revision=revision))) == str(paths[0])


def test_a_new_commit_of_the_same_files_needs_no_room_for_them(mirror):
    first = locate(Options(MODEL))
    first.parents[1].rename(first.parents[2] / ("b" * 40))
    mirror.claimed_size = 10**18
    mirror.sent = 0
    assert locate(Options(MODEL)) == first and first.exists()
    assert mirror.sent < min(len(mirror.files[name]) for name in PARTS)


@pytest.mark.parametrize("model", ["owner/model", "owner/model:", "owner/model:Q4_K"])
def test_a_missing_or_unknown_tag_lists_those_there_are(mirror, model):
    with pytest.raises(StartupError, match=r"owner/model:TAG, with one of Q4_K_M, Q8_0, UD-Q4_K_XL\.$"):
        locate(Options(model))


def test_what_cannot_be_served_is_refused_before_weights_are_fetched(mirror):
    with pytest.raises(StartupError, match=r"owner/model is not a folder here.*404"):
        locate(Options(MODEL, revision="d" * 40))
    whole = mirror.files[PARTS[1]]
    mirror.files[PARTS[1]] = whole[:-999]
    with pytest.raises(StartupError, match=r"00002-of-00002.gguf' of owner/model is cut short"):
        locate(Options(MODEL))
    mirror.claimed_size = 10**18
    mirror.files[PARTS[1]] = whole
    with pytest.raises(StartupError, match=r"GB more.*set HF_HOME"):
        locate(Options(MODEL))
    del mirror.files[PARTS[1]]
    with pytest.raises(StartupError, match=f"lacks the part '{PARTS[1]}'"):
        locate(Options(MODEL))
    assert downloaded_bytes(MODEL) == 0


NAMES = {
    "Q4_0": "Qwen2.5-7B-Instruct-Q4_0.gguf",
    "q4_0_4_4": "Qwen2.5-7B-Instruct-Q4_0_4_4.gguf",
    "IQ4_XS": "qwen2.5-7b-instruct.i1-iq4_xs.gguf",
    "Q2_K": "DeepSeek-R1-Q2_K/DeepSeek-R1-Q2_K-00001-of-00005.gguf",
    "Q2_K_L": "DeepSeek-R1-Q2_K_L/DeepSeek-R1-Q2_K_L-00001-of-00005.gguf",
    "UD-IQ1_S": "UD-IQ1_S/Kimi-K2-UD-IQ1_S-00001-of-00006.gguf",
    "Q4_K_XL": "GLM-4.7-Flash-UD-Q4_K_XL.gguf",
    "Q4_K_M": "GLM-4.7-Flash-Q4_K_M.gguf",
    "UD-Q4_K_M": "GLM-4.7-Flash-UD-Q4_K_M.gguf",
    "F16": "model.BF16-f16.gguf",
    "BF16": "BF16/model-00001-of-00002.gguf",
    "small-Q8_0.gguf": "small-Q8_0.gguf",
    "large-q8_0.gguf": "large-Q8_0.gguf",
}


def test_a_tag_picks_one_model_as_publishers_name_them():
    names = [*NAMES.values(), "mmproj-F16.gguf"]
    assert {tag: choose("owner/model", names, tag) for tag in NAMES} == NAMES
    with pytest.raises(StartupError, match=r"no single model for the tag 'Q8_0'.*large-Q8_0.gguf, small-Q8_0.gguf"):
        choose("owner/model", names, "Q8_0")


@pytest.mark.parametrize("fault", FAULTS)
def test_a_hub_that_is_down_is_asked_once_in_a_start_of_a_cached_model(mirror, monkeypatch, fault):
    first = locate(Options(MODEL))
    monkeypatch.setattr(hub_outages, "PROBE_SECONDS", 0.1)
    asked = []
    mirror.fault = lambda request: asked.append(request.path) or fault
    assert locate(Options(MODEL)) == locate(Options(MODEL)) == first
    assert len(asked) <= 1


@pytest.mark.parametrize("fault", [429, 502, "hang up"])
def test_the_listing_the_headers_and_the_download_are_retried(mirror, monkeypatch, fault):
    monkeypatch.setattr(time, "sleep", lambda _: None)
    seen = set()

    def fail_once(request):
        key = request.command, request.path, request.headers["Range"]
        is_new = key not in seen
        seen.add(key)
        return fault if is_new else None

    mirror.fault = fail_once
    assert locate(Options(MODEL)).read_bytes() == mirror.files[PARTS[0]]
