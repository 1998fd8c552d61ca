"""FlashInfer's FP4 matmuls and experts on Blackwell.

With NVFP4 weights they quantize the activations to NVFP4 too, by the checkpoint's input scales. A value then stands for
code * block scale * global scale, and the kernels leave it to us to multiply the two global scales of each matmul.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from flashinfer import SfLayout, fp4_quantize, mm_fp4
from flashinfer.fused_moe import RoutingMethodType, cutlass_fused_moe, trtllm_fp4_block_scale_routed_moe
from flashinfer.utils import get_shuffle_matrix_a_row_indices
from torch import Tensor

from latentserve.kernels import stacks
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.cuda.flash.fp4_weights import convert, global_scales, is_calibrated_nvfp4, is_mxfp4
from latentserve.kernels.cuda.flash.layouts import Layout, Layouts, Operands
from latentserve.kernels.cuda.selection import Kernel
from latentserve.kernels.fast_paths import ROUNDING
from latentserve.kernels.types import SWIGLU, Activation, Gating, Matrices

NAME = "flashinfer in FP4"
DATA_CENTER = (100, 103)
WORKSTATION = (120, 121)
# NVFP4 changes an input by 9.5% on average. An expert quantizes twice, and SwiGLU multiplies two results.
MATMUL_ERROR = 0.15
EXPERTS_ERROR = 0.3
LARGEST = 6 * 448  # The largest code times the largest block scale.
EPILOGUE_TILE = 128  # TensorRT-LLM's kernels want their rows shuffled for it.
E4M3 = torch.float8_e4m3fn


def offer(kernels: TritonKernels, matmuls: Layouts, experts: Layouts) -> None:
    capability = kernels.chip.capability
    if kernels.dtype != torch.bfloat16 or capability not in DATA_CENTER + WORKSTATION:
        return
    if capability in DATA_CENTER:
        experts.offered.append(Layout(NAME, mxfp4_variant, trtllm_experts, experts_for_trial, ROUNDING))
    if kernels.fp8_activations:
        matmuls.offered.append(Layout(NAME, matmul_variant, matmul, matmul_for_trial, MATMUL_ERROR))
        nvfp4_experts = trtllm_experts if capability in DATA_CENTER else cutlass_experts
        experts.offered.append(Layout(NAME, nvfp4_variant, nvfp4_experts, experts_for_trial, EXPERTS_ERROR))


# Matmuls.


def matmul_variant(weight: Matrices) -> str | None:
    is_aligned = weight.outputs % 32 == 0 and weight.inputs % 64 == 0
    if is_calibrated_nvfp4(weight) and is_aligned and global_scales(weight).any():
        return f"NVFP4, {weight.outputs}x{weight.inputs}"
    return None


def matmul_for_trial(weight: Matrices) -> Operands:
    return (calibrated_for(weight, 8.0),)


def matmul(weight: Matrices) -> Kernel:
    [by_row] = global_scales(weight)
    [input_scale] = by_row.new_tensor(weight.input_scales)[:, None]
    alpha = by_row.max() * input_scale
    # The kernel takes one global scale, and fused matrices may have had one each.
    corrections = None if by_row.min() == by_row.max() else by_row / by_row.max()
    [codes], [block_scales] = convert(weight, torch.arange(weight.outputs))
    inverse_input_scale = 1 / input_scale

    def linear(x: Tensor, _: Matrices) -> Tensor:
        x_codes, x_scales = fp4_quantize(x.contiguous(), inverse_input_scale, nvfp4_4over6=None)
        out = mm_fp4(x_codes, codes.T, x_scales, block_scales.T, alpha, x.dtype, backend="cutlass")
        return out if corrections is None else out.mul_(corrections)

    return linear


# Experts.


class ExpertScales(NamedTuple):
    """All but the first have a value for each expert."""

    inverse_input: Tensor  # [1]; it quantizes the tokens.
    gate: Tensor  # Turns the first matmul's sums into the gate's values.
    up: Tensor  # Turns them into the up projection's, in units of the second matmul's input scale.
    down: Tensor  # Turns the second matmul's sums into values.


def expert_scales(gate_up: Matrices, down: Matrices) -> ExpertScales:
    """Calibration sees little of a rare expert, so each gets the largest input scale of any routed expert.

    The last may be the shared expert, whose much larger inputs would flush the others' to zero.
    """
    gate, up = global_scales(gate_up)[:, :2].T
    input_scale = max(gate_up.input_scales)
    hidden_scales = gate.new_tensor(down.input_scales).clamp(min=max(down.input_scales[:-1], default=0.0))
    return ExpertScales(
        gate.new_tensor([1 / input_scale]), gate * input_scale, up * input_scale / hidden_scales,
        global_scales(down)[:, 0] * hidden_scales,
    )  # fmt: skip


def nvfp4_variant(chosen: int, gate_up: Matrices, down: Matrices) -> str | None:
    if not is_calibrated_nvfp4(gate_up) or not is_calibrated_nvfp4(down):
        return None
    gate, up = global_scales(gate_up)[:, :2].T
    # The kernels clamp both sums in the gate's units.
    clamps_alike = gate_up.activation == SWIGLU or torch.equal(gate, up)
    is_finite = gate.all() and expert_scales(gate_up, down).up.isfinite().all()
    return experts_variant("NVFP4", chosen, gate_up) if clamps_alike and is_finite else None


def mxfp4_variant(chosen: int, gate_up: Matrices, down: Matrices) -> str | None:
    return experts_variant("MXFP4", chosen, gate_up) if is_mxfp4(gate_up) and is_mxfp4(down) else None


def experts_variant(format: str, chosen: int, gate_up: Matrices) -> str | None:
    """The kernels would need padding for other widths, which an uneven tensor-parallel share may have."""
    limit = gate_up.activation.gate_limit
    is_clamped = gate_up.activation == Activation(Gating.CLAMPED_INPUTS, limit, limit)
    if gate_up.inputs % 512 or gate_up.outputs % 256 or not (is_clamped or gate_up.activation == SWIGLU):
        return None
    shape = f"{chosen}x{gate_up.count}x{gate_up.inputs}x{gate_up.outputs // 2}"
    return f"{format}, {shape}, clamped" if is_clamped else f"{format}, {shape}"


def experts_for_trial(chosen: int, gate_up: Matrices, down: Matrices) -> Operands:
    """Lower any clamp until the samples reach it, so that the trial sees whether the kernel applies it."""
    deviations = stacks.dequantize(gate_up, 0).norm(dim=1)  # Each output's, for inputs whose deviation is 1.
    if gate_up.activation != SWIGLU:
        limit = float(deviations.mean())
        gate_up = replace(gate_up, activation=Activation(Gating.CLAMPED_INPUTS, limit, limit))
    return chosen, calibrated_for(gate_up, 8.0), calibrated_for(down, (8 * float(deviations.max())) ** 2)


def calibrated_for(weights: Matrices, largest_input: float) -> Matrices:
    """The checkpoint's input scales suit real activations, and not a trial's."""
    if not is_calibrated_nvfp4(weights):
        return weights
    return replace(weights, input_scales=(largest_input / LARGEST,) * weights.count)


def clamp_limits(gate_up: Matrices, units: Tensor | float = 1.0) -> Tensor | None:
    if gate_up.activation == SWIGLU:
        return None
    return torch.full((gate_up.count,), gate_up.activation.gate_limit, device=gate_up.data.device) / units


def trtllm_experts(chosen: int, gate_up: Matrices, down: Matrices) -> Kernel:
    """TensorRT-LLM's kernels for data-center chips. With MXFP4 weights, the activations stay in bf16."""
    scales = expert_scales(gate_up, down) if is_calibrated_nvfp4(gate_up) else None
    first = convert(gate_up, shuffled_rows(gate_up) ^ 1)  # Each up row must precede its gate row.
    second = convert(down, shuffled_rows(down))
    fixed: dict[str, Any] = {
        "gemm1_weights": first.codes,
        "gemm1_weights_scale": first.block_scales.view(E4M3),  # It wants this dtype even for exponents.
        "gemm1_clamp_limit": clamp_limits(gate_up, scales.gate if scales else 1.0),
        "gemm2_weights": second.codes,
        "gemm2_weights_scale": second.block_scales.view(E4M3),
        "output1_scale_gate_scalar": scales and scales.gate,
        "output1_scale_scalar": scales and scales.up,
        "output2_scale_scalar": scales and scales.down,
        "intermediate_size": down.inputs,
        "top_k": chosen,
        "num_experts": max(down.count, chosen),
        "local_expert_offset": 0,  # It skips the picks that are out of range, which are other ranks' experts.
        "local_num_experts": down.count,
        "routing_method_type": RoutingMethodType.Renormalize,  # Given picks, this method only sorts them by expert.
        "hidden_states_scale_layout": scales and SfLayout.layout_linear,
        "nvfp4_4over6": None,
        **dict.fromkeys(["routing_bias", "n_group", "topk_group", "routed_scaling_factor"]),
        **dict.fromkeys(["gemm1_bias", "gemm1_alpha", "gemm1_beta", "gemm2_bias"]),
    }

    def moe(x: Tensor, experts: Tensor, weights: Tensor, *_: Matrices) -> Tensor:
        out = x.new_empty(x.shape)
        x, x_scales = x.contiguous(), None
        if scales:
            x, as_bytes = fp4_quantize(x, scales.inverse_input, is_sf_swizzled_layout=False, nvfp4_4over6=None)
            x_scales = as_bytes.view(E4M3)
        picks = experts.contiguous(), weights.contiguous()
        trtllm_fp4_block_scale_routed_moe(picks, hidden_states=x, hidden_states_scale=x_scales, output=out, **fixed)
        return out

    return moe


def shuffled_rows(weights: Matrices) -> Tensor:
    return get_shuffle_matrix_a_row_indices(weights.data[0], EPILOGUE_TILE)


def cutlass_experts(chosen: int, gate_up: Matrices, down: Matrices) -> Kernel:
    """CUTLASS's kernels, for workstation chips. They give up rows the gate's scale, which the next scale undoes."""
    scales = expert_scales(gate_up, down)
    rows = torch.arange(gate_up.outputs)
    first = convert(gate_up, torch.cat([rows[1::2], rows[0::2]]))
    second = convert(down, torch.arange(down.outputs))
    codes = first.codes.view(torch.int64), second.codes.view(torch.int64)
    quant_scales = [
        scales.inverse_input[0], first.block_scales.view(torch.int32), scales.gate,
        scales.up / scales.gate, second.block_scales.view(torch.int32), scales.down,
    ]  # fmt: skip
    limits = clamp_limits(gate_up)

    def moe(x: Tensor, experts: Tensor, weights: Tensor, *_: Matrices) -> Tensor:
        out = x.new_empty(x.shape)
        cutlass_fused_moe(
            x.contiguous(), experts.contiguous(), weights.contiguous(), *codes, x.dtype, quant_scales,
            swiglu_limit=limits, output=out, nvfp4_4over6=None,
            ep_size=2, ep_rank=0,  # As in `fp8.moe`.
            use_fused_finalize=False,  # Its atomic additions would make results differ from run to run.
        )  # fmt: skip
        return out

    return moe
