"""FlashInfer's router for a small batch of DeepSeek V3: its logits, and its choice of experts."""

import functools
from collections.abc import Iterator

import torch
from flashinfer.dsv3_ops import fused_topk_deepseek, mm_M1_16_K7168_N256
from torch import Tensor

from latentserve.kernels.cuda import experts as grouped
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.selection import Candidate, Kernel, Kind, Sample, Size
from latentserve.kernels.types import Routing, Scoring

ROUTER = "router"
MOST_TOKENS = 16
CAPABILITIES = (90, 100, 103)


def offer(kernels: TritonKernels) -> None:
    sizes = (Size(f", up to {MOST_TOKENS} tokens", MOST_TOKENS, 1),)
    plain = functools.partial(TritonKernels.route, kernels)
    kernels.selection.kinds[ROUTER] = Kind(ROUTER, "triton", plain, samples, sizes)
    if kernels.chip.capability in CAPABILITIES:
        kernels.selection.candidates[ROUTER].append(Candidate("flashinfer", route, takes))


def takes(gate: Tensor, bias: Tensor, routing: Routing) -> bool:
    return gate.shape == (256, 7168) and gate.dtype == torch.bfloat16


def route(x: Tensor, gate: Tensor, bias: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    logits = x.new_empty(len(x), len(gate), dtype=torch.float32)
    mm_M1_16_K7168_N256(x.contiguous(), gate.T, logits)
    if not can_pick(routing):
        return grouped.route(logits, bias, routing, None)
    weights = logits.new_empty(len(x), routing.chosen)
    experts = torch.empty_like(weights, dtype=torch.int32)
    fused_topk_deepseek(
        logits, bias, routing.groups, routing.groups_chosen, routing.chosen, routing.scale, weights, experts
    )
    return experts, weights


def can_pick(routing: Routing) -> bool:
    """FlashInfer knows only V3's rule, and leaves no place in its results for a shared expert."""
    return routing == Routing(8, 8, 4, 2, Scoring.SIGMOID, True, routing.scale)


def samples(tokens: int, gate: Tensor, bias: Tensor, routing: Routing) -> Iterator[Sample]:
    """Kernels may list a token's experts in any order, so the results are each expert's weight."""

    def weights_by_expert(x: Tensor, kernel: Kernel) -> Tensor:
        experts, weights = kernel(x, gate, bias, routing)
        return weights.new_zeros(len(x), len(gate) + 1).scatter_(1, experts.long(), weights)

    for count in (tokens, MOST_TOKENS):
        x = torch.randn(count, gate.shape[1], device=gate.device, dtype=gate.dtype)
        yield lambda kernel, x=x: functools.partial(weights_by_expert, x, kernel)  # type: ignore[misc]
