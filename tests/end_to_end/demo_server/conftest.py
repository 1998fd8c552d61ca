import pytest
from servers import Server


@pytest.fixture(scope="package")
def server():
    as_for_vllm = ["-tp", 2, "--dtype=float", "--override-generation-config.max_new_tokens", 400]
    as_for_vllm += ["--max_model_len", "auto", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with Server(*as_for_vllm, "--cache-api") as server:
        yield server
