"""FlashInfer's FP8 matmuls and experts on Hopper. Both quantize their inputs to FP8, and multiply with DeepGEMM."""

import dataclasses
import os

import torch
from flashinfer.fused_moe import cutlass_fused_moe
from flashinfer.gemm import fp8_blockscale_gemm_sm90
from torch import Tensor

from latentserve.kernels.cuda import needs
from latentserve.kernels.cuda.backend import (
    EXPERTS,
    FP8_EXPERTS_ERROR,
    FP8_MATMUL_ERROR,
    MATMULS,
    TritonKernels,
    repays_rounding,
)
from latentserve.kernels.cuda.selection import Candidate
from latentserve.kernels.formats import FP8
from latentserve.kernels.types import SWIGLU, Matrices

NAME = "flashinfer in FP8"
BLOCK = FP8.block


def offer(kernels: TritonKernels) -> None:
    """DeepGEMM calls nvcc even from FlashInfer's prebuilt modules, and looks for it in fewer places."""
    nvcc = needs.find_nvcc()
    if kernels.fp8_activations and kernels.chip.capability == 90 and kernels.dtype == torch.bfloat16 and nvcc:
        os.environ.setdefault("TRTLLM_DG_NVCC_COMPILER", nvcc)
        candidates = kernels.selection.candidates
        candidates[MATMULS].append(Candidate(NAME, linear, takes_matmul, FP8_MATMUL_ERROR, changes_tiles))
        candidates[EXPERTS].append(Candidate(NAME, moe, takes_experts, FP8_EXPERTS_ERROR, changes_tiles))


def with_block_scales(weights: Matrices) -> Matrices:
    """FlashInfer accepts a scale for each row too, but its kernels read any scales as those of square blocks."""
    blocks = None
    if weights.format == FP8:
        by_row = weights.parts["scales"].mT
        firsts = by_row[:, ::BLOCK]
        if torch.equal(firsts.repeat_interleave(BLOCK, 1)[:, : weights.outputs], by_row):
            blocks = firsts.contiguous()
    return dataclasses.replace(weights, block_scales=blocks)


def is_in_blocks(weights: Matrices) -> bool:
    return weights.block_scales is not None and weights.inputs % BLOCK == 0 and weights.outputs % 64 == 0


def takes_matmul(weight: Matrices) -> bool:
    return is_in_blocks(weight) and repays_rounding(weight)


def takes_experts(chosen: int, gate_up: Matrices, down: Matrices) -> bool:
    return is_in_blocks(gate_up) and is_in_blocks(down) and gate_up.halves and gate_up.activation == SWIGLU


def changes_tiles(tokens: int) -> bool:
    """Whether DeepGEMM may tile this many tokens differently from one fewer. It compiles each tiling on first use."""
    return tokens % (8 if tokens <= 65 else 128) == 1 or tokens in (32, 64, 1024)


def linear(x: Tensor, weight: Matrices) -> Tensor:
    assert weight.block_scales is not None
    # FlashInfer ignores the strides of `x`.
    return fp8_blockscale_gemm_sm90(x.contiguous(), floats_of(weight)[0], weight_scale=weight.block_scales[0])


def moe(x: Tensor, experts: Tensor, weights: Tensor, gate_up: Matrices, down: Matrices) -> Tensor:
    """Pose as expert-parallel rank 0 of 2, so that FlashInfer skips other ranks' experts, even all of a step's."""
    out = x.new_empty(x.shape)
    cutlass_fused_moe(
        x.contiguous(), experts.contiguous(), weights.contiguous(), floats_of(gate_up), floats_of(down), x.dtype,
        quant_scales=[gate_up.block_scales, down.block_scales], use_deepseek_fp8_block_scale=True,
        ep_size=2, ep_rank=0, output=out,
        profile_ids=[-1, -1],  # Block scales have one tactic, so there is nothing for its tuner to look up.
    )  # fmt: skip
    return out


def floats_of(weights: Matrices) -> Tensor:
    return weights.data.view(torch.float8_e4m3fn)
