"""What a rank knows of its model without importing transformers. Each rank here is a new process."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import tiny

from latentserve.workers.checkpoint import remembered as module
from latentserve.workers.checkpoint.describe import describe
from latentserve.workers.checkpoint.files import read_config
from latentserve.workers.models.registry import model_spec
from latentserve.workers.protocol.startup import Options

RANK = """
import json, subprocess, sys, types
from pathlib import Path
from unittest import mock
from latentserve.workers.checkpoint.describe import describe
from latentserve.workers.protocol.startup import Options, StartupError

sys.modules["torch"] = types.ModuleType("torch")
for folder in sys.stdin:
    with mock.patch.object(subprocess, "run", wraps=subprocess.run) as run:
        try:
            facts = describe(Path(folder.strip()), Options())
            seen = {"context": facts.context, "ends": facts.end_tokens}
        except StartupError as error:
            seen = {"error": str(error)}
    assert "transformers" not in sys.modules
    print(json.dumps(seen | {"children": run.call_count}), flush=True)
"""


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.slow
def test_a_rank_asks_a_child_once_for_each_version_of_a_file(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("v3"), tmp_path / "model")
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-P", "-c", RANK], env=environment, **pipes) as rank:

        def seen():
            print(folder, file=rank.stdin, flush=True)
            return json.loads(rank.stdout.readline())

        def expected(children):
            facts = describe(folder, Options())
            return {"context": facts.context, "ends": list(facts.end_tokens), "children": children}

        first = expected(children=2)
        assert (seen(), seen()) == (first, first | {"children": 0})
        edit(folder / "tokenizer_config.json", eos_token="a")
        edit(folder / "config.json", max_position_embeddings=9999)
        assert seen() == (second := expected(children=2))
        assert second["context"] == 9999 and second["ends"] != first["ends"]
        edit(folder / "config.json", hidden_size="wide")
        assert "config.json is not valid" in seen()["error"]


@pytest.fixture
def cache(monkeypatch, tmp_path):
    """Makes this process use a cache, as one without torch does. Returns the folder of answers."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    without_torch = SimpleNamespace(modules={"transformers": None}, version=sys.version)
    monkeypatch.setattr(module, "sys", without_torch)
    return tmp_path / "latentserve" / "answers"


def test_a_remembered_spec_leaves_the_config_as_transformers_does(checkpoint, cache, monkeypatch):
    """The weights' fingerprint covers that config, and spills and stored responses know it."""
    rope = {"type": "yarn", "factor": 4.0}
    published = read_config(checkpoint("v3") / "config.json") | {"rope_parameters": None, "rope_scaling": rope}
    expected, first, second = (copy.deepcopy(published) for _ in range(3))
    model_spec(expected)
    module.remembered_spec(first)
    monkeypatch.setattr(module, "model_spec", None)
    module.remembered_spec(second)
    assert first == second == expected != published


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-3], lambda data: data.replace(b"ri", b"ti")])
def test_a_damaged_answer_is_replaced(cache, damage):
    work = mock.Mock(return_value="right")
    module.remembered(work, str)
    [path] = cache.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [module.remembered(work, str) for _ in range(2)] == ["right"] * 2 and work.call_count == 2


def test_another_users_answer_is_not_loaded(cache, monkeypatch):
    module.remembered(lambda: "theirs", str)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert module.remembered(lambda: "ours", str) == "ours"


def test_an_answer_needs_no_cache_folder(cache):
    cache.parent.write_text("A file is in the folder's place.")
    assert module.remembered(lambda: "right", str) == "right"


@pytest.mark.parametrize("name", tiny.CONFIGS)
def test_a_spec_holds_nothing_of_transformers_and_its_layers_stay_alike(name, checkpoint):
    model = model_spec(read_config(checkpoint(name) / "config.json"))
    stored = pickle.dumps(model)
    assert b"transformers" not in stored
    assert len(pickle.loads(stored).mixers) == len(model.mixers)
