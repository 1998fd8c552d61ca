"""One rank of a small random model, behind a key. Its checkpoint asks for greedy sampling; its operator does not."""

import json
import shutil

import pytest
from servers import Server


@pytest.fixture(scope="package")
def server(checkpoint, tmp_path_factory):
    folder = shutil.copytree(checkpoint("v3"), tmp_path_factory.mktemp("api") / "model")
    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0, "top_k": 200, "eos_token_id": [1, 2]}))
    flags = ["--override-generation-config", '{"temperature": 1}', "--cache-tokens", 16384]
    flags += ["--allowed-origins", "https://App.example/", "--allowed-origins", "http://localhost:3000"]
    flags += ["--root-path", "/llm", "--cache-api"]
    with Server(folder, *flags, key="test-key-7f3a") as server:
        yield server
