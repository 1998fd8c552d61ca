"""Stand-ins for FlashInfer's compiled FP4 modules. They undo the weights' layouts with FlashInfer's own helpers."""

import contextlib
import functools
import types
from unittest import mock

import torch
import torch.nn.functional as F
from flashinfer import utils
from flashinfer.fused_moe import core
from flashinfer.gemm import gemm_base
from flashinfer.gemm.gemm_bf16_fp4 import _unswizzle_sf_128x4
from flashinfer.quantization import fp4_quantization
from flashinfer_stand_ins import kernels_on_a_cpu

E4M3 = torch.float8_e4m3fn
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def quantize(x, global_scale):
    """Return the codes, two to a byte, and the block scales. Both saturate."""
    blocks = (x.float() * global_scale).unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2, keepdim=True) / 6).clamp(max=448).to(E4M3)
    levels = (blocks / scales.float()).nan_to_num(0, 0, 0).flatten(1)
    codes = (torch.bucketize(levels.abs(), (E2M1[:7] + E2M1[1:8]) / 2) + 8 * (levels < 0)).to(torch.uint8)
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales[..., 0]


def widen(codes, scales, swizzled=False):
    """Return the values but for the global scale. A scale for each 32 is an exponent."""
    assert codes.is_contiguous() and scales.is_contiguous()
    codes, scales = codes.view(torch.uint8), scales.view(torch.uint8)
    levels = E2M1[torch.stack([codes & 15, codes >> 4], dim=2).flatten(1).int()]
    scales = _unswizzle_sf_128x4(scales, len(codes), scales.shape[1]) if swizzled else scales
    block = levels.shape[1] // scales.shape[1]
    return levels * scales.view({16: E4M3, 32: torch.float8_e8m0fnu}[block]).float().repeat_interleave(block, 1)


def gated(up, gate, limits, expert):
    return (up, gate) if limits is None else (up.clamp(-limits[expert], limits[expert]), gate.clamp(max=limits[expert]))


def add_experts(out, picks, shares, count, compute):
    assert (picks.dtype, shares.dtype, out.dtype) == (torch.int32, torch.float32, torch.bfloat16)
    total = torch.zeros(out.shape)
    for expert in range(count):
        tokens, places = torch.where(picks == expert)
        assert len(tokens.unique()) == len(tokens), "The real kernels would drop one of the picks."
        total.index_add_(0, tokens, compute(expert, tokens) * shares[tokens, places, None])
    out.copy_(total)


class Quantization:
    """csrc/nv_internal/tensorrt_llm/thop/fp4Quantize.cpp."""

    def fp4_quantize(self, x, global_scale, codes, scales, block, exponents, swizzled, by_8, inverted, pdl, recipe):
        assert x.is_contiguous() and global_scale.shape == (1,) and block == 16 and not (exponents or by_8 or inverted)
        codes[:], own = quantize(x, global_scale)
        places = torch.arange(len(scales), dtype=torch.int32)
        if swizzled:  # The helper moves bytes, so it is asked for each byte of a place in turn.
            digits = (_unswizzle_sf_128x4(each, *own.shape) for each in places.view(torch.uint8).view(-1, 4).T)
            places = torch.stack(list(digits), dim=2).view(torch.int32)
        scales[places.flatten()] = own.view(torch.uint8).flatten()


class Matmuls:
    """csrc/fp4_gemm_cutlass.cu."""

    def fp4_gemm_tactic_num(self):
        return 1

    def fp4_gemm(self, x, weight, x_scales, scales, alpha, out, workspace, tactic):
        assert x.dtype == weight.dtype == x_scales.dtype == scales.dtype == torch.uint8 and len(weight) % 32 == 0
        out.copy_(alpha * widen(x, x_scales, True) @ widen(weight, scales, True).T)


class TrtllmExperts:
    """csrc/trtllm_fused_moe_kernel_launcher.cu. The rows are as `prepare_trtllm_fp4_weights` leaves them."""

    def __getattr__(self, name):
        return None

    def trtllm_fp4_block_scale_moe(
        self, mode, logits, picks, shares, bias, x, x_scales, first, first_scales, first_bias, lora, alpha, beta,
        limits, second, second_scales, second_bias, up_scales, gate_scales, down_scales, token_scales, experts, chosen,
        shared, groups, groups_chosen, width, offset, count, scaling, method, finalize, pdl, activation, out, *rest,
    ):  # fmt: skip
        assert mode == core.RoutingInputMode.UnpackedPrecomputed and activation == core.ActivationType.Swiglu
        assert max(chosen, count) <= experts and (chosen, count) == (picks.shape[1], len(first)) and finalize
        assert first.dtype == second.dtype == torch.uint8 and first_scales.dtype == second_scales.dtype == E4M3
        assert first.shape[1] == 2 * width and width % 128 == 0 and out.shape[1] % 512 == 0
        assert x.dtype == torch.bfloat16 if x_scales is None else x_scales.dtype == E4M3
        first_rows = core._maybe_get_cached_w3_w1_permute_indices({}, first[0], 128).argsort()
        second_rows = core.get_w2_permute_indices_with_cache({}, second[0], 128).argsort()
        inputs = x.float() if x_scales is None else widen(x, x_scales)

        def compute(expert, tokens):
            sums = inputs[tokens] @ widen(first[expert], first_scales[expert], True)[first_rows].T
            up, gate = gated(*sums.chunk(2, dim=1), limits, expert)
            down = widen(second[expert], second_scales[expert], True)[second_rows].T
            if x_scales is None:
                return (F.silu(gate) * up).bfloat16().float() @ down
            hidden = F.silu(gate * gate_scales[expert]) * up * up_scales[expert]
            return widen(*quantize(hidden, 1.0)) @ down * down_scales[expert]

        add_experts(out, picks - offset, shares, count, compute)
        return [out]


class CutlassExperts:
    """csrc/fused_moe/cutlass_backend/. The first half of an expert's rows is up, and the second gate."""

    interleave_moe_weights_for_sm90_mixed_gemm = None

    def set_deepgemm_jit_include_dirs(self, folders):
        pass

    def init(self, x_type, weight_type, out_type, *options):
        assert (x_type, weight_type) == (torch.bfloat16, torch.int64)
        return self

    def run_moe(self, out, x, picks, shares, first, first_bias, second, second_bias, scales, *rest):
        x_scale, first_scales, first_alphas, hidden_scales, second_scales, second_alphas = scales
        limits, (ep_size, ep_rank) = rest[3], rest[10:12]
        assert x_scale.ndim == 0 and first_scales.dtype == second_scales.dtype == torch.int32 and ep_size > 1
        assert first_alphas.shape == hidden_scales.shape == second_alphas.shape == (len(first),)
        assert all(each.is_contiguous() for each in scales)
        inputs = widen(*quantize(x, x_scale))

        def compute(expert, tokens):
            sums = inputs[tokens] @ widen(first[expert], first_scales[expert], True).T * first_alphas[expert]
            up, gate = gated(*sums.bfloat16().float().chunk(2, dim=1), limits, expert)
            hidden = widen(*quantize(F.silu(gate) * up, hidden_scales[expert]))
            return hidden @ widen(second[expert], second_scales[expert], True).T * second_alphas[expert]

        add_experts(out, picks - ep_rank * len(first), shares, len(first), compute)


MODULES = [
    (fp4_quantization, "gen_fp4_quantization_module", Quantization),
    (gemm_base, "gen_gemm_sm100_module_cutlass_fp4", Matmuls),
    (gemm_base, "gen_gemm_sm120_module_cutlass_fp4", Matmuls),
    (core, "gen_trtllm_gen_fused_moe_sm100_module", TrtllmExperts),
    (core, "gen_cutlass_fused_moe_sm120_module", CutlassExperts),
]
LOADERS = [
    fp4_quantization.get_fp4_quantization_module,
    gemm_base.get_gemm_sm100_module_cutlass_fp4,
    gemm_base.get_gemm_sm120_module_cutlass_fp4,
    core._get_trtllm_moe_sm100_module_impl,
]


@contextlib.contextmanager
def blackwell_on_a_cpu(capability=100, asked=None, **options):
    """As `kernels_on_a_cpu`, with the FP4 modules too."""

    def describe(real, module, *arguments, **settings):
        if asked is not None:
            asked.append(functools.partial(real, *arguments, **settings))
        return types.SimpleNamespace(build_and_load=module, get_library_paths=list)

    with kernels_on_a_cpu(capability, asked, **options) as kernels, contextlib.ExitStack() as stack:

        def answer(owner, name, value):
            stack.enter_context(mock.patch.object(owner, name, lambda *arguments, **options: value))

        for owner, name, module in MODULES:
            stack.enter_context(
                mock.patch.object(owner, name, functools.partial(describe, getattr(owner, name), module))
            )
        for loader in LOADERS:
            stack.callback(loader.cache_clear)
        for owner in (fp4_quantization, utils):
            answer(owner, "get_compute_capability", divmod(capability, 10))
        answer(gemm_base, "_get_stream_cache_buf", torch.zeros(0, dtype=torch.uint8))
        answer(torch.cuda, "current_device", 0)
        stack.enter_context(mock.patch("torch.version.cuda", "13.0"))
        yield kernels
