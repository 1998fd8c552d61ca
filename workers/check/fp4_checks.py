"""FlashInfer's FP4 kernels for Blackwell against the float32 reference, before and after the weights are converted."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from latentserve.kernels.fast_paths import relative_error
from latentserve.kernels.quantized import Quantized, Weight, alternate, concatenate, dequantize
from latentserve.kernels.reference import Kernels
from latentserve.kernels.types import SWIGLU, Activation, Gating, Matrices
from latentserve.workers.check.kernel_checks import REFERENCE, on, values
from latentserve.workers.check.random_weights import FORMATS

NAME = "flashinfer in FP4"
HIDDEN = 512
WIDTH = 128
EXPERTS = 3
CLAMPED = Activation(Gating.CLAMPED_INPUTS, 1.0, 1.0)
MOST_BIAS = 0.05  # Quantized activations add noise. A wrong scale would show as bias, even where the noise hides it.


def nvfp4(outputs: int, inputs: int, gain: float = 1.0, largest_input: float = 8.0) -> Quantized:
    """Return a matrix whose outputs are about `gain` times as large as its inputs."""
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    steps = torch.randint(0x30, 0x40, (outputs, inputs // 16), dtype=torch.uint8)  # From 0.5 to 2.
    scales = torch.full((outputs, FORMATS["NVFP4"].blocks(inputs)), gain / 6.5 / inputs**0.5)
    return Quantized(FORMATS["NVFP4"], codes, scales, steps=steps, input_scale=largest_input / (6 * 448))


def mxfp4(outputs: int, inputs: int) -> Quantized:
    codes = torch.randint(16, (outputs, inputs), dtype=torch.uint8)
    return Quantized(FORMATS["MXFP4"], codes, (2.0 ** torch.randint(-9, -5, (outputs, inputs // 32))).bfloat16())


def packed(kernels: Kernels, stack: list[Weight]) -> Matrices:
    """The reference gets dequantized weights."""
    first = stack[0]
    assert isinstance(first, Quantized)
    outputs, inputs = first.shape
    if kernels is REFERENCE:
        return kernels.pack(map(dequantize, stack), len(stack), outputs, inputs)
    return kernels.pack(stack, len(stack), outputs, inputs, first.format)


def adopt_layouts(kernels: Kernels) -> float:
    """Adopt the one layout that is on offer, with no trial, and return its tolerance."""
    [path] = (path for operation in kernels.operations(16) for path in operation.paths if path.kernel == NAME)
    path.adopt()
    return path.tolerance


def compare(kernels: Kernels, run: Callable[[], Tensor], expected: Tensor) -> None:
    run()
    tolerance = adopt_layouts(kernels)
    found = run().float().cpu()
    assert relative_error(found, expected) < tolerance
    assert abs((found * expected).sum() / expected.square().sum() - 1) < MOST_BIAS


def nvfp4_matmuls(kernels: Kernels) -> None:
    """The matrix is two with different global scales, and its last tile of scales is not full."""
    stack = [concatenate(nvfp4(96, 320), nvfp4(64, 320, gain=1.7))]
    weight = packed(kernels, stack)
    x, same = values(kernels, 70, 384)
    expected = REFERENCE.linear(same[:, 64:], packed(REFERENCE, stack))
    compare(kernels, lambda: kernels.linear(x[:, 64:], weight), expected)


def nvfp4_experts(kernels: Kernels) -> None:
    """Every matrix has its own global scale. The last expert's hidden values are far larger, as a shared one's are."""
    gains = [(0.7, 1.3, 1.0), (1.5, 0.5, 1.2), (1.0, 1e5, 1e-5)]
    gate_ups = [alternate(nvfp4(WIDTH, HIDDEN, gate), nvfp4(WIDTH, HIDDEN, up)) for gate, up, _ in gains]
    experts(kernels, gate_ups, [nvfp4(HIDDEN, WIDTH, down, 50 * up) for _, up, down in gains], SWIGLU)


def clamped_nvfp4_experts(kernels: Kernels) -> None:
    gate_ups: list[Weight] = [nvfp4(2 * WIDTH, HIDDEN, 1 + number / 4) for number in range(EXPERTS)]
    experts(kernels, gate_ups, [nvfp4(HIDDEN, WIDTH) for _ in range(EXPERTS)], CLAMPED)


def mxfp4_experts(kernels: Kernels) -> None:
    gate_ups: list[Weight] = [mxfp4(2 * WIDTH, HIDDEN) for _ in range(EXPERTS)]
    experts(kernels, gate_ups, [mxfp4(HIDDEN, WIDTH) for _ in range(EXPERTS)], CLAMPED)


def experts(kernels: Kernels, gate_ups: list[Weight], downs: list[Weight], activation: Activation) -> None:
    """Some picks are other ranks' experts, and all of the first token's are."""

    def stacks(backend: Kernels) -> tuple[Matrices, Matrices]:
        return backend.arrange_gated(replace(packed(backend, gate_ups), activation=activation)), packed(backend, downs)

    picks = torch.rand(40, EXPERTS + 2).topk(4).indices.int() - 1
    picks[0] = torch.tensor([-2, -1, EXPERTS, 99])
    shares = torch.rand(picks.shape) + 0.5
    x, same = values(kernels, len(picks), HIDDEN)
    own = stacks(kernels)
    own_picks, own_shares = on(kernels, picks, shares)
    expected = REFERENCE.moe(same, picks, shares, *stacks(REFERENCE))
    compare(kernels, lambda: kernels.moe(x, own_picks, own_shares, *own), expected)


NVFP4_CHECKS = [nvfp4_matmuls, nvfp4_experts, clamped_nvfp4_experts]
# By compute capability.
CHECKS = dict.fromkeys((100, 103), (*NVFP4_CHECKS, mxfp4_experts)) | dict.fromkeys((120, 121), tuple(NVFP4_CHECKS))
