import os

import pytest

from latentserve.kernels.cuda import needs

os.environ["FLASHINFER_CUDA_ARCH_LIST"] = "9.0a"  # FlashInfer reads this as it is imported.
os.environ.setdefault("MAX_JOBS", "1")  # Each compiler takes gigabytes.


@pytest.fixture(scope="session", autouse=True)
def nvcc():
    needs.expose_ninja()
    return needs.find_nvcc() or pytest.exit("There is no nvcc; install the CUDA toolkit, or set CUDA_HOME.", 1)
