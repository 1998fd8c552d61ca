"""FlashInfer on a CPU. Its Python is the real one; only its compiled modules and its questions to the GPU are replaced.

Each module takes the arguments of its C++ binding, and reads them as that does: by address where it ignores strides.
"""

import contextlib
import functools
import itertools
import math
import os
import types
from unittest import mock

import torch
import torch.nn.functional as F

from latentserve.kernels.cuda import needs
from latentserve.kernels.cuda.chip import Chip

CAUSAL = 1
SWIGLU = "Swiglu"


class PagedLatentAttention:
    """csrc/batch_mla_sm90_plan.cu and batch_mla_sm90_run.cu. The plan holds no pages; the run reads them."""

    def plan_with_staged_workspace_bytes(self, floats, ints, pinned, queries, pages, lengths, heads, latent, causal):
        assert min(lengths) > 0
        work = torch.stack([queries[:-1], queries[1:], pages[:-1], lengths], dim=1).flatten()
        ints.view(torch.int32)[: 1 + len(work)] = F.pad(work, (1, 0), value=len(work))
        return [0] * 18, 4 + work.nbytes

    def run(self, floats, ints, plan, q, q_pe, ckv, kpe, indices, out, lse, mask, heads, page, scale, base_e, *rest):
        words = ints.view(torch.int32)
        for start, end, first_page, length in words[1 : 1 + words[0]].view(-1, 4).tolist():
            own = indices[first_page : first_page + math.ceil(length / page)]
            assert own.min() >= 0
            latent, rope = (part[own].flatten(0, 1)[:length].float() for part in (ckv, kpe))
            scores = q[start:end].float() @ latent.T + q_pe[start:end].float() @ rope.T
            scores = masked(scores * scale, mask)
            out[start:end] = scores.softmax(-1) @ latent
            lse[start:end] = scores.logsumexp(-1) / (1 if base_e else math.log(2))


class RaggedPrefill:
    """csrc/batch_prefill_sm90.cu, or batch_prefill.cu. Its log-sum-exp is in base 2."""

    paged_run = None

    def __init__(self, generation, q_type, kv_type, out_type, index_type, key_width, value_width, *options):
        assert index_type == torch.int32 and not any(options)
        self.scale_at = {"fa3": 5, "fa2": 9}[generation]
        self.widths = key_width, value_width

    def plan(self, floats, ints, pinned, queries, keys, lengths, rows, batch, heads, key_heads, *rest):
        return [heads, key_heads]

    def ragged_run(self, floats, ints, plan, q, k, v, queries, keys, out, lse, mask, layout, window, pdl, *rest):
        assert (layout, window, plan) == (0, -1, [q.shape[1], k.shape[1]])
        assert (k.shape[2], v.shape[2]) == self.widths and keys[-1] == len(k) == len(v)
        assert all(each.stride(2) == 1 and each.stride(0) % 8 == each.stride(1) % 8 == 0 for each in (q, k, v))
        for asked, held in zip(runs_of(queries), runs_of(keys), strict=True):
            scores = torch.einsum("qhw,khw->qhk", q[asked].float(), k[held].float())
            scores = masked(scores * rest[self.scale_at], mask)
            out[asked] = torch.einsum("qhk,khw->qhw", scores.softmax(-1), v[held].float())
            if lse is not None:
                lse[asked] = scores.logsumexp(-1) / math.log(2)


class Sampling:
    """csrc/renorm.cu."""

    def top_k_mask_logits(self, logits, out, counts, count, states):
        assert logits.is_contiguous() and counts.shape == (len(logits),) and counts.min() > 0
        for row, own in enumerate(dense(counts).tolist()):
            least = logits[row].topk(min(own, logits.shape[1])).values[-1]
            out[row] = logits[row].where(logits[row] >= least, -math.inf)

    def top_p_renorm_probs(self, chances, out, masses, mass, is_deterministic, workspace):
        assert chances.is_contiguous() and masses.shape == (len(chances),) and is_deterministic
        for row, own in enumerate(dense(masses).tolist()):
            ordered = chances[row].sort(descending=True).values
            sums = ordered.double().cumsum(0)
            least = ordered[torch.searchsorted(sums, own * sums[-1])]
            out[row] = F.normalize(chances[row].where(chances[row] >= least, 0), p=1, dim=0)


class DeepGemm:
    """What csrc/fp8_blockscale_gemm_sm90_binding.cu and the fused experts' binding share."""

    def set_deepgemm_jit_include_dirs(self, folders):
        assert os.path.isdir(folders[0])

    def product(self, x, weight, scales):
        """A scale for each 128 inputs of a token, and for each 128 by 128 weights."""
        assert (x.dtype, weight.dtype, scales.dtype) == (torch.bfloat16, torch.float8_e4m3fn, torch.float32)
        outputs, inputs = weight.shape
        blocks = x.float().unflatten(1, (-1, 128))
        own = blocks.abs().amax(2, keepdim=True).clamp(min=1e-10) / 448
        rounded = (blocks / own).to(torch.float8_e4m3fn).float() * own
        grid = scales.as_strided((math.ceil(outputs / 128), inputs // 128), (inputs // 128, 1))
        wide = weight.float() * grid.repeat_interleave(128, 0).repeat_interleave(128, 1)[:outputs]
        return (rounded.flatten(1) @ wide.T).bfloat16()


class Products(DeepGemm):
    def init(self):
        return self

    def get_workspace_size(self, tokens, outputs, inputs):
        return tokens * inputs

    def configure_workspace(self, workspace):
        pass

    def run_gemm(self, x, weight, out, x_scales, scales):
        out.copy_(self.product(dense(x), dense(weight), scales))


class Experts(DeepGemm):
    """csrc/fused_moe/cutlass_backend/. The first half of an expert's rows is up, and the second gate."""

    interleave_moe_weights_for_sm90_mixed_gemm = None

    def init(self, x_type, weight_type, out_type, has_block_scales, *options):
        assert has_block_scales and out_type == torch.bfloat16
        return self

    def run_moe(self, out, x, experts, shares, first, first_bias, second, second_bias, scales, *rest):
        ep_size, ep_rank, _, _, all_to_all, _, _, _, activation = rest[10:19]
        assert (experts.dtype, shares.dtype, activation.name) == (torch.int32, torch.float32, SWIGLU)
        experts = experts - ep_rank * len(first)
        is_own = (experts >= 0) & (experts < len(first))
        assert (ep_size > 1 and not all_to_all) or is_own.all()
        first_scales, second_scales = map(dense, scales)
        total = torch.zeros(out.shape)
        for expert in experts[is_own].unique().tolist():
            tokens, places = torch.where(experts == expert)
            up, gate = self.product(x[tokens], first[expert], first_scales[expert]).float().chunk(2, dim=1)
            result = self.product((F.silu(gate) * up).bfloat16(), second[expert], second_scales[expert])
            total.index_add_(0, tokens, result * shares[tokens, places, None])
        out.copy_(total)


def dense(tensor):
    """What a kernel that is given only the address would read."""
    return tensor.as_strided(tensor.shape, torch.empty(tensor.shape, device="meta").stride())


def masked(scores, mask):
    """scores: [queries, heads, keys]."""
    queries, _, keys = scores.shape
    unseen = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
    return scores.masked_fill(unseen[:, None], -math.inf) if mask == CAUSAL else scores


def runs_of(starts):
    return itertools.starmap(slice, itertools.pairwise(starts.tolist()))


@contextlib.contextmanager
def kernels_on_a_cpu(capability=90, asked=None, dtype=torch.bfloat16, **options):
    """`asked` gains, for each module that FlashInfer would have built, the call that describes its build."""
    from latentserve.kernels.cuda.flash.backend import FlashInferKernels

    with contextlib.ExitStack() as stack:
        replace_modules(stack, [] if asked is None else asked)
        replace_gpu(stack, capability)
        torch.manual_seed(0)
        yield FlashInferKernels(torch.device("cpu"), dtype, Chip(132, 227 << 10, capability), **options)


def replace_modules(stack, asked):
    from flashinfer import prefill, sampling
    from flashinfer.fused_moe import core as experts
    from flashinfer.gemm import gemm_base
    from flashinfer.mla._batch_mla._backends import _fa_common

    def replace(owner, generator, make):
        real = getattr(owner, generator)

        def describe(*arguments):
            asked.append(functools.partial(real, *arguments))
            return types.SimpleNamespace(build_and_load=lambda: make(*arguments))

        stack.enter_context(mock.patch.object(owner, generator, describe))

    replace(_fa_common, "gen_batch_mla_module", lambda *_: PagedLatentAttention())
    replace(prefill, "gen_batch_prefill_module", RaggedPrefill)
    replace(prefill, "_gen_batch_prefill_primary_module", RaggedPrefill)
    stack.enter_context(mock.patch.object(prefill, "_gen_batch_prefill_independent_paged_module"))  # Never built.
    replace(sampling, "gen_sampling_module", Sampling)
    replace(gemm_base, "gen_fp8_blockscale_gemm_sm90_module", Products)
    replace(experts, "gen_cutlass_fused_moe_sm90_module", lambda *_: Experts())
    for loader in [
        _fa_common.get_batch_mla_module,
        prefill.get_batch_prefill_module,
        sampling.get_sampling_module,
        gemm_base.get_fp8_blockscale_gemm_runner_sm90,
        experts.get_cutlass_fused_moe_module,
    ]:
        stack.callback(loader.cache_clear)


def replace_gpu(stack, capability):
    from flashinfer import sampling
    from flashinfer.fused_moe import core as experts
    from flashinfer.gemm import gemm_base
    from flashinfer.mla._batch_mla._backends import _fa_common

    def answer(owner, name, value):
        stack.enter_context(mock.patch.object(owner, name, lambda *arguments, **options: value))

    for owner in (_fa_common, gemm_base, experts):
        answer(owner, "get_compute_capability", divmod(capability, 10))
    memory = types.SimpleNamespace(shared_memory_per_multiprocessor=228 << 10, shared_memory_per_block_optin=227 << 10)
    answer(_fa_common, "get_device_properties", memory)
    answer(_fa_common, "get_device_sm_count", 132)
    answer(_fa_common, "is_sm90a_supported", capability == 90)
    answer(experts, "is_cuda_version_at_least", True)
    answer(sampling, "_get_row_states_buffer", torch.zeros(0, dtype=torch.uint8))
    answer(torch.cuda, "device", contextlib.nullcontext())
    answer(torch.cuda, "Event", types.SimpleNamespace(query=lambda: True, record=lambda stream: None))
    answer(torch.cuda, "current_stream", None)
    answer(needs, "find_nvcc", "/toolkit/bin/nvcc")
    stack.enter_context(mock.patch.dict(os.environ))
    empty = torch.empty
    stack.enter_context(mock.patch("torch.empty", lambda *shape, pin_memory=False, **rest: empty(*shape, **rest)))
