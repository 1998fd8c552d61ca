"""The Triton kernels for 4-bit weights in bfloat16, in an interpreter that has been taught that dtype."""

from dataclasses import replace

import bfloat16_interpreter
import pytest
import torch

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.matmul import head_linear
from latentserve.workers.check.kernel_checks import quantized_experts, quantized_heads
from latentserve.workers.check.random_weights import FORMATS, random_quantized
from latentserve.workers.checkpoint.quantization import INT4
from latentserve.workers.checkpoint.quantizer import quantize_rows

FOUR_BITS = {name: format for name, format in FORMATS.items() if format.bits == 4}
FOUR_BITS |= {f"{name} in blocks of 96": replace(FORMATS[name], block=96) for name in ("AWQ", "NVFP4")}
FOUR_BITS["bfloat16 scales"] = replace(FORMATS["Q4_0"], scale_dtype="bfloat16")
INPUTS = 162


@pytest.fixture
def kernels(monkeypatch):
    torch.manual_seed(0)
    bfloat16_interpreter.teach(monkeypatch)
    return TritonKernels(torch.device("cpu"), torch.bfloat16)


def weights_used(kernels, matrix, tokens):
    """Multiply by the identity, these many rows at a time, into float32."""
    packed = kernels.pack([matrix], 1, *matrix.shape, matrix.format)
    identity = torch.eye(matrix.shape[1], dtype=torch.bfloat16)[:, None]
    return torch.cat([head_linear(x, packed, kernels.chip, torch.float32) for x in identity.split(tokens)])[:, 0].T


def error_over_rounding(found, exact):
    return (found - exact).norm() / (exact.bfloat16().float() - exact).norm()


@pytest.mark.parametrize("tokens", [16, INPUTS], ids=["decode", "prefill"])
@pytest.mark.parametrize("name", [name for name, format in FOUR_BITS.items() if not format.has_offsets])
def test_no_weight_is_further_off_than_rounding_it_to_bfloat16_takes_it(kernels, name, tokens):
    matrix = random_quantized(FOUR_BITS[name], 19, INPUTS)
    found, exact = weights_used(kernels, matrix, tokens), matrix.dequantize()
    # A split scale has 16 bits, so a weight that close to a tie may round the other way.
    assert ((found - exact).abs() <= (exact.bfloat16().float() - exact).abs() + exact.abs() * 2**-14).all()


@pytest.mark.parametrize("name", ["AWQ", "NVFP4", "MXFP4"])
def test_decode_rounds_no_weight_in(kernels, name):
    matrix = random_quantized(FOUR_BITS[name], 19, 130)
    if name == "MXFP4":  # Its scales are powers of two.
        matrix = replace(matrix, scales=(2.0 ** torch.randint(-100, 100, matrix.scales.shape)).bfloat16())
    torch.testing.assert_close(weights_used(kernels, matrix, 16), matrix.dequantize(), rtol=2**-22, atol=0)


@pytest.mark.parametrize("tokens", [16, 256], ids=["decode", "prefill"])
def test_offsets_add_little_to_the_error_of_rounding_at_any_magnitude(kernels, tokens):
    sizes = 2.0 ** torch.arange(-30, 31)[:, None]
    matrix = quantize_rows(torch.randn(len(sizes), 256) * sizes, INT4)
    assert error_over_rounding(weights_used(kernels, matrix, tokens) / sizes, matrix.dequantize() / sizes) < 1.05


@pytest.mark.parametrize("check", [quantized_heads, quantized_experts])
@pytest.mark.parametrize("name", ["Q4_K", "NVFP4"])
def test_a_stack_matches_the_reference_in(kernels, name, check):
    check(kernels, FOUR_BITS[name])
