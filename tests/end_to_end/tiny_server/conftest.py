import pytest
from servers import Server


@pytest.fixture(scope="package")
def server(checkpoint):
    limits = ["--cache-tokens", 256, "--max-context", 1024, "--step-timeout", 8, "--shard-cache", "--cache-api"]
    limits += ["--host-cache-gb", 0]  # So that an evicted page is gone.
    with Server(checkpoint("v3"), "--tensor-parallel", 2, "--retention", "2s", *limits, key="test-key") as server:
        yield server
