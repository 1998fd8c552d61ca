import functools

import pytest
import tiny

from latentserve.workers.checkpoint.locate import locate


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small random checkpoint, by its name in `tiny.CONFIGS`; or of the demo model."""
    return functools.cache(
        lambda name: locate(None) if name == "demo" else tiny.write(name, tmp_path_factory.mktemp(name))
    )
