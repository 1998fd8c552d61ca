"""The CPU's quantized matmuls. They round activations to 8 bits, so these checks give them some that lose nothing."""

import torch

from latentserve.kernels.formats import WeightFormat
from latentserve.kernels.quantized import Quantized
from latentserve.kernels.reference import Kernels
from latentserve.workers.check.random_weights import random_quantized


def already_rounded(*shape: int) -> torch.Tensor:
    """Activations that 8 bits hold exactly, with a scale for each 128. The first row overflows narrow sums."""
    whole = torch.randint(-127, 128, shape).float()
    whole[0] = 127
    whole[..., ::32] = 127
    scales = 2.0 ** torch.randint(-8, -5, (*shape[:-1], -(-shape[-1] // 128)))
    return whole * scales.repeat_interleave(128, -1)[..., : shape[-1]]


def with_extremes(format: WeightFormat, outputs: int, inputs: int) -> Quantized:
    matrix = random_quantized(format, outputs, inputs)
    matrix.codes[0] = 2**format.bits - 1
    matrix.codes[1] = 0
    return matrix


def assert_product(found: torch.Tensor, x: torch.Tensor, matrix: Quantized) -> None:
    expected = x.double() @ matrix.dequantize().double().T
    torch.testing.assert_close(found.double(), expected, atol=5e-5, rtol=1e-5)


def integer_products(kernels: Kernels, format: WeightFormat) -> None:
    for outputs, inputs in [(37, 51), (70, 1100)]:
        matrix = with_extremes(format, outputs, inputs)
        packed = kernels.pack([matrix], 1, outputs, inputs, matrix.format)
        for tokens in [*range(1, 15), 200]:
            x = already_rounded(tokens, inputs)
            assert_product(kernels.linear(x, packed), x, matrix)
