"""FP8 weights times inputs that are rounded to FP8, in Triton's interpreter."""

import pytest
import torch

from latentserve.kernels.cuda import fp8
from latentserve.kernels.cuda.backend import FP8_EXPERTS_ERROR, FP8_MATMUL_ERROR, TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.fast_paths import relative_error
from latentserve.workers.check import kernel_checks


def open_kernels(capability=90, dtype=torch.float16, **options):
    torch.manual_seed(0)
    kernels = TritonKernels(torch.device("cpu"), dtype, Chip(2, 227 << 10, capability), **options)
    kernels.selection.trusted = "triton in FP8"
    return kernels


def test_each_block_of_128_inputs_is_rounded_as_torch_rounds_it():
    torch.manual_seed(0)
    x = (torch.randn(3, 300) * torch.tensor([1e-3, 1, 300])[:, None]).half()
    x[1, 128:256] = 0
    rows = fp8.rounded(x)
    scales = rows.scales.repeat_interleave(128, 1)[:, :300]
    assert rows.data.float().abs().amax(1).tolist() == [448] * 3
    torch.testing.assert_close(rows.data.float(), (x / scales).to(torch.float8_e4m3fn).float(), atol=2**-9, rtol=0)


@pytest.mark.parametrize(("tokens", "outputs", "inputs"), [(1, 200, 1100), (70, 300, 384), (130, 140, 200)])
def test_a_product_is_within_the_stated_error_of_the_widened_one_and_exact_for_its_rounded_inputs(
    tokens, outputs, inputs
):
    kernels = open_kernels()
    (x, same), (own, plain) = (
        kernel_checks.values(kernels, tokens, inputs),
        kernel_checks.fp8_weights(kernels, 1, outputs, inputs),
    )
    found = kernels.linear(x, own)
    assert 0.01 < relative_error(found, kernel_checks.REFERENCE.linear(same, plain)) < FP8_MATMUL_ERROR
    rows = fp8.rounded(x)
    meant = rows.data.float() * rows.scales.repeat_interleave(128, 1)[:, :inputs]
    kernel_checks.close(kernels, found, kernel_checks.REFERENCE.linear(meant, plain))


def test_experts_are_within_the_stated_error_of_the_widened_ones():
    kernels = open_kernels()
    gate_up, down = kernel_checks.fp8_weights(kernels, 4, 2 * 160, 256), kernel_checks.fp8_weights(kernels, 4, 256, 160)
    (x, same), shares = kernel_checks.values(kernels, 9, 256), torch.rand(9, 3) + 0.5
    picks = torch.rand(9, 6).topk(3).indices.int() - 1
    found = kernels.moe(x, picks, shares, kernels.arrange_gated(gate_up[0]), down[0])
    expected = kernel_checks.REFERENCE.moe(same, picks, shares, gate_up[1], down[1])
    assert 0.01 < relative_error(found, expected) < FP8_EXPERTS_ERROR


@pytest.mark.parametrize("reason", [{"fp8_activations": False}, {"capability": 80}, {"dtype": torch.float32}], ids=str)
def test_they_are_not_rounded_with_the_flag_off_on_an_older_gpu_or_in_float32(reason):
    kernels = open_kernels(**reason)
    (x, same), (own, plain) = kernel_checks.values(kernels, 2, 256), kernel_checks.fp8_weights(kernels, 1, 192, 256)
    assert relative_error(kernels.linear(x, own), kernel_checks.REFERENCE.linear(same, plain)) < 0.001
    assert [operation.paths for operation in kernels.operations(8192)] == [[]]
