"""Stand-ins for FlashInfer's compiled router and fused all-reduce, like those in flashinfer_stand_ins.py."""

import contextlib
import importlib.util
import math
import sys
import types
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

PEER = 0.5  # What the other ranks add to every value.
RESIDUAL_AND_NORM = 1


class AllReduce:
    """csrc/trtllm_allreduce_fusion.cu, which reads every tensor by its address, in the dtype of the first."""

    def __init__(self):
        self.served = []

    def trtllm_allreduce_fusion(
        self, term, size, rank, tokens, hidden, workspace, pdl, one_shot, trigger_at_end, in_float32, pattern,
        sums, residual_in, residual_out, norm_out, quantized, scales, weight, epsilon, *rest,
    ):  # fmt: skip
        assert pattern == RESIDUAL_AND_NORM and weight.shape == (hidden,) and not any(rest)
        assert all(each.dtype == term.dtype for each in (residual_in, residual_out, norm_out, weight))
        residual_out.copy_(term + PEER + residual_in)
        norm_out.copy_(
            F.rms_norm(residual_out.view(tokens, hidden).float(), [hidden], weight.float(), epsilon).view(-1)
        )
        self.served.append(tokens)


class Router:
    """csrc/dsv3_router_gemm.cu, and csrc/fused_moe/noAuxTcKernels.cu."""

    def __init__(self):
        self.served = []

    def dsv3_router_gemm_op(self, x, gate, out, pdl):
        out.copy_(x.float() @ gate.float())
        self.served.append("logits")

    def NoAuxTc(self, logits, bias, groups, groups_chosen, chosen, scale, weights, experts, pdl, replay):
        assert weights.shape == experts.shape == (len(logits), chosen) and groups <= 8 and groups_chosen <= 4
        assert (weights.dtype, experts.dtype) == (logits.dtype, torch.int32)
        for token, scores in enumerate(logits.sigmoid()):
            merit = (scores + bias).view(groups, -1)
            merit[merit.topk(2).values.sum(1).argsort()[: groups - groups_chosen]] = -math.inf
            experts[token] = best = merit.flatten().topk(chosen).indices
            weights[token] = scores[best] * scale / scores[best].sum()
        self.served.append("picks")


@contextlib.contextmanager
def standing_in(module, owner, generator, loader):
    with mock.patch.object(owner, generator, lambda **_: types.SimpleNamespace(build_and_load=lambda: module)):
        yield
    loader.cache_clear()


@contextlib.contextmanager
def fused_all_reduces():
    """Yields the token count of each call. The mapping of the peers' memory is replaced too."""
    import flashinfer  # noqa: F401

    with pytest.MonkeyPatch.context() as patch:
        if not importlib.util.find_spec("cuda"):  # The tests install FlashInfer without NVIDIA's bindings.
            for name in ("cuda", "cuda.bindings"):
                patch.setitem(sys.modules, name, mock.MagicMock())
            patch.setattr("flashinfer.utils.has_cuda_cudart", lambda: False)
        from flashinfer.comm import allreduce, trtllm_ar

    def map_memory(tp_size, max_token_num, hidden_dim, use_fp32_lamport, **options):
        sizes = {"tp_size": tp_size, "max_token_num": max_token_num, "hidden_dim": hidden_dim}
        return [], torch.zeros(1, dtype=torch.int64), [], sizes | {"use_fp32_lamport": use_fp32_lamport}

    with (
        standing_in(module := AllReduce(), trtllm_ar, "gen_trtllm_comm_module", trtllm_ar.get_trtllm_comm_module),
        mock.patch.object(allreduce, "trtllm_create_ipc_workspace_for_all_reduce_fusion", map_memory),
        mock.patch.object(allreduce, "is_confidential_compute", lambda: False),
    ):
        yield module.served


@contextlib.contextmanager
def routers():
    """Yields the name of each part that FlashInfer computed, on an H100."""
    from flashinfer import utils
    from flashinfer.fused_moe import fused_routing_dsv3 as picks
    from flashinfer.gemm import routergemm as logits

    with (
        standing_in(module := Router(), logits, "gen_dsv3_router_gemm_module", logits.get_dsv3_router_gemm_module),
        standing_in(module, picks, "gen_dsv3_fused_routing_module", picks.get_dsv3_fused_routing_module),
        mock.patch.object(logits, "get_router_gemm_module", lambda *_, **__: logits.get_dsv3_router_gemm_module()),
        mock.patch.object(utils, "get_compute_capability", lambda device: (9, 0)),
    ):
        yield module.served
