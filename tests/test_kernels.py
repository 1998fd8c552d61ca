"""The C kernels at every vector width, and the Triton kernels in the interpreter, against the reference."""

import os

import pytest
import torch
from kernel_checks import CHECKS

from latentserve.kernels.choose import choose
from latentserve.kernels.types import KernelsUnavailable

CPU = torch.device("cpu")
# The interpreter cannot multiply bf16, so float16 stands in for it.
BACKENDS = ["cpu float32", "cpu bfloat16", "cpu bfloat16 4", "cpu bfloat16 8", "triton float32", "triton float16"]


@pytest.fixture(scope="module", params=BACKENDS)
def kernels(request):
    name, dtype, *lanes = request.param.split()
    with pytest.MonkeyPatch.context() as patch:
        if lanes:
            patch.setenv("CC", f"{os.environ.get('CC', 'cc')} -DLANES={lanes[0]}")
        return choose(name, CPU, getattr(torch, dtype), threads=3)


@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_a_backend_matches_the_reference_in(kernels, check):
    torch.manual_seed(0)
    check(kernels)


def test_without_a_compiler_auto_says_so_and_takes_the_reference(monkeypatch, caplog):
    monkeypatch.setenv("CC", "no-such-compiler")
    assert choose("auto", CPU, torch.float32, 1).name == "reference"
    assert "need a C compiler" in caplog.text
    with pytest.raises(KernelsUnavailable, match="need a C compiler"):
        choose("cpu", CPU, torch.float32, 1)
