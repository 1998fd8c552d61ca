import pytest
import torch

from latentserve.kernels.formats import FP8
from latentserve.kernels.quantized import Quantized, alternate, concatenate, dequantize
from latentserve.workers.check.random_weights import fp8_blocks


def matrix(seed):
    """A quantized one, and the values that it stands for."""
    torch.manual_seed(seed)
    stored, wide = fp8_blocks(torch.randn(130, 300) * torch.linspace(0.1, 9, 300))
    values, scales = stored["weight"], stored["weight_scale_inv"]
    return Quantized(FP8, values.view(torch.uint8), scales.repeat_interleave(128, 0)[:130]), wide.float()


@pytest.mark.parametrize(("start", "stop", "stays_quantized"), [(0, 128, True), (128, 300, True), (100, 270, False)])
def test_a_cut_keeps_its_values_and_is_widened_only_if_it_starts_inside_a_block(start, stop, stays_quantized):
    quantized, wide = matrix(0)
    cut = quantized[120:130].columns(range(start, stop))
    assert isinstance(cut, Quantized) == stays_quantized
    assert torch.equal(dequantize(cut), wide[120:130, start:stop])


def test_joined_rows_keep_their_own_scales():
    (first, first_wide), (second, second_wide) = matrix(0), matrix(1)
    assert torch.equal(concatenate(first, second).dequantize(), torch.cat([first_wide, second_wide]))
    assert torch.equal(alternate(first, second).dequantize()[1::2], second_wide)
