import functools
import os

import pytest

# The suite runs on the CPU wherever it is; `make gpu-check` is for GPUs. Triton reads this as it is imported.
os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """The folder of a small random checkpoint, by its name in `tiny.CONFIGS`; or of the demo model."""
    import tiny

    from latentserve.workers.checkpoint.locate import locate
    from latentserve.workers.messages import Options

    return functools.cache(
        lambda name: locate(Options()) if name == "demo" else tiny.write(name, tmp_path_factory.mktemp(name))
    )
