"""Our calls through FlashInfer's real wrappers on a CPU, with stand-ins for its compiled modules."""

import dataclasses
import os

import pytest
import torch
from flashinfer_stand_ins import kernels_on_a_cpu

from latentserve.kernels.cuda import needs
from latentserve.kernels.cuda.attention import TritonAttention
from latentserve.kernels.formats import FP8
from latentserve.kernels.prefill import PlainPrefill
from latentserve.kernels.types import SWIGLU, Activation, Gating, PrefillShape
from latentserve.workers.check import flashinfer_checks as checks
from latentserve.workers.check import kernel_checks

flash = pytest.importorskip("latentserve.kernels.cuda.flash.backend", reason="`make test` installs FlashInfer.")


@pytest.fixture
def kernels():
    with kernels_on_a_cpu() as kernels:
        yield kernels


def offered_for(kernels, weight):
    kernels.selection.kernel("products", "FP8", weight.outputs, 1, weight)
    return [path.kernel for path in kernels.operations(16)[0].paths]


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("check", checks.CHECKS)
def test_each_kernel_gives_the_references_results(check, capability):
    with kernels_on_a_cpu(capability) as kernels:
        kernels.prove()
        check(kernels)


@pytest.mark.parametrize("check", checks.HOPPER_CHECKS)
def test_fp8_is_within_the_stated_error(kernels, check):
    check(kernels)


def test_a_sparse_step_with_more_tokens_than_its_planner_holds_goes_to_triton(kernels, monkeypatch):
    monkeypatch.setattr(flash.sparse, "MAX_TILES", 1)
    planned = []

    class Overflow(type(kernel_checks.REFERENCE.attention(checks.ROWS))):
        def plan(self, table, causal):
            planned.append(len(table.lengths))
            super().plan(table, causal)

    monkeypatch.setattr(kernels, "plain_attention", Overflow)
    checks.sparse_attention(kernels)
    assert planned == [3, 5]


@pytest.mark.parametrize(
    "change", [{"latent": 192}, {"heads": 20}, {"heads": 0}, {"fp8": True}, {"window": 9}], ids=str
)
@pytest.mark.parametrize("shape", [checks.SHAPE, checks.ROWS], ids=["dense", "sparse"])
def test_other_shapes_of_paged_attention_go_to_triton(kernels, shape, change):
    kernels.selection.trusted = "flashinfer"
    assert isinstance(kernels.attention(dataclasses.replace(shape, **change)), TritonAttention)


def test_other_widths_of_prefill_go_to_torch(kernels):
    kernels.selection.trusted = "flashinfer"
    assert isinstance(kernels.prefill_attention(PrefillShape(9, 256, 64, 1.0)), PlainPrefill)


def test_fp8_whose_rows_do_not_share_their_scales_by_blocks_stays_with_triton(kernels):
    [matrix] = kernel_checks.fp8_rows(1, 384, 256)
    assert offered_for(kernels, kernels.pack([matrix[64:]], 1, 320, 256, FP8)) == ["triton in FP8"]
    assert offered_for(kernels, kernels.pack([matrix], 1, 384, 256, FP8)) == ["triton in FP8", checks.FP8]


@pytest.mark.parametrize("reason", [{"fp8_activations": False}, {"capability": 89}, {"dtype": torch.float16}], ids=str)
def test_its_fp8_is_not_offered_with_the_flag_off_on_another_gpu_or_in_float16(reason):
    with kernels_on_a_cpu(**reason) as kernels:
        assert checks.FP8 not in offered_for(kernels, kernel_checks.fp8_weights(kernels, 1, 256, 256)[0])


@pytest.mark.parametrize("activation", [SWIGLU, Activation(Gating.CLAMPED_INPUTS, 10.0, 10.0)], ids=str)
def test_its_experts_are_offered_only_for_the_activation_that_they_compute(kernels, activation):
    gate_up, down = (kernel_checks.fp8_weights(kernels, 2, outputs, 128)[0] for outputs in (256, 128))
    gate_up = dataclasses.replace(gate_up, halves=True, activation=activation)
    kernels.selection.kernel("experts", "FP8", activation, 1, 2, gate_up, down)
    assert (checks.FP8 in [path.kernel for path in kernels.operations(16)[0].paths]) == (activation == SWIGLU)


def test_deepgemm_is_told_where_nvcc_is_and_is_not_offered_without_one(kernels):
    assert os.environ["TRTLLM_DG_NVCC_COMPILER"] == "/toolkit/bin/nvcc"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(needs, "find_nvcc", lambda: None)
        without = flash.FlashInferKernels(kernels.device, kernels.dtype, kernels.chip)
    assert offered_for(without, kernel_checks.fp8_weights(without, 1, 256, 256)[0]) == ["triton in FP8"]
