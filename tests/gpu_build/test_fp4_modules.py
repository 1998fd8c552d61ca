"""nvcc builds each module that FlashInfer asks for on Blackwell. One of them downloads headers from NVIDIA."""

from unittest import mock

import pytest
from blackwell_stand_ins import blackwell_on_a_cpu
from flashinfer.jit.core import current_compilation_context

from latentserve.workers.check import fp4_checks as checks

ARCHITECTURES = {100: (10, "0a"), 120: (12, "0f")}


@pytest.mark.parametrize("capability", ARCHITECTURES)
@pytest.mark.parametrize("check", [checks.nvfp4_matmuls, checks.nvfp4_experts])
def test_the_fp4_modules_build(check, capability):
    asked = []
    with blackwell_on_a_cpu(capability, asked) as kernels:
        check(kernels)
    assert asked
    with mock.patch.object(current_compilation_context, "TARGET_CUDA_ARCHS", {ARCHITECTURES[capability]}):
        for module in (describe() for describe in asked):
            module.build(need_lock=True)
            assert f"code=sm_{capability}" in module.ninja_path.read_text()
            assert b"__tvm_ffi_" in module.jit_library_path.read_bytes()
