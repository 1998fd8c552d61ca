import pytest
from team import Team


@pytest.fixture(scope="package")
def server(checkpoint, tmp_path_factory):
    with Team(tmp_path_factory.mktemp("team"), checkpoint("v3"), checkpoint("v2")) as server:
        yield server
