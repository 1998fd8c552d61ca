"""nvcc builds, for sm_90, each module that FlashInfer asks for as it takes our calls. It needs no GPU."""

import functools
import pkgutil

import pytest
from flashinfer_stand_ins import kernels_on_a_cpu

from latentserve.kernels.cuda.flash.prefill import WIDTHS
from latentserve.workers.check import flashinfer_checks as checks

# Quickest first. Each with a function that the module must export.
MODULES = {
    "attention": (checks.paged_attention, "run"),
    "attention-512-0": (checks.paged_attention_with_no_rotary_part, "run"),
    "sparse": (checks.sparse_attention, "run"),
    "filters": (checks.filters, "top_p_renorm_probs"),
    "products": (checks.fp8_products, "init"),
    **{
        f"prefill-{key}-{value}": (functools.partial(checks.prefill_attention, key=key, value=value), "ragged_run")
        for key, value in sorted(WIDTHS)
    },
    "experts": (checks.fp8_experts, "init"),
}


@pytest.mark.parametrize("name", MODULES)
def test_the_module_builds(name):
    check, function = MODULES[name]
    asked = []
    with kernels_on_a_cpu(90, asked) as kernels:
        check(kernels)
    [module] = (describe() for describe in asked)
    assert_builds(module, function)


@pytest.mark.parametrize(
    ("generator", "function"),
    [
        ("flashinfer.jit:gen_dsv3_router_gemm_module", "dsv3_router_gemm_op"),
        ("flashinfer.jit:gen_dsv3_fused_routing_module", "NoAuxTc"),
        ("flashinfer.jit.comm:gen_trtllm_comm_module", "trtllm_allreduce_fusion"),
    ],
)
def test_a_module_that_has_no_variants_builds(generator, function):
    assert_builds(pkgutil.resolve_name(generator)(), function)


def assert_builds(module, function):
    module.build(need_lock=True)
    assert "code=sm_90a" in module.ninja_path.read_text()
    assert f"__tvm_ffi_{function}\0".encode() in module.jit_library_path.read_bytes()
