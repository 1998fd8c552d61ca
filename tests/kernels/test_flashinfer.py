"""The real FlashInfer wrapper on a CPU. Only its compiled module and its questions to the GPU are replaced."""

import math
import types

import kernel_checks
import pytest
import torch

from latentserve.kernels.cuda.attention import TritonAttention
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.types import AttentionShape, Capacity
from latentserve.workers.execution.graphs import padded

flash = pytest.importorskip("latentserve.kernels.cuda.flash", reason="`make test` installs FlashInfer.")
SHAPE = AttentionShape(16, 512, 64, 16, 0.05)


class Module:
    """Computes what the arguments say, as FlashInfer's documentation defines them."""

    def plan_with_staged_workspace_bytes(self, floats, ints, pinned, queries, pages, lengths, heads, latent, causal):
        assert min(lengths) > 0
        self.batch = list(zip(queries.tolist(), queries[1:].tolist(), pages.tolist(), lengths.tolist(), strict=False))
        return [0] * 18, 64

    def run(self, floats, ints, plan, q, q_pe, ckv, kpe, indices, out, lse, mask, heads, page, scale, base_e, *rest):
        for start, end, first_page, length in self.batch:
            own = indices[first_page : first_page + math.ceil(length / page)]
            latent, rope = (part[own].flatten(0, 1)[:length].float() for part in (ckv, kpe))
            for token in range(start, end):
                seen = length - (end - 1 - token) if mask == 1 else length
                scores = (q[token].float() @ latent[:seen].T + q_pe[token].float() @ rope[:seen].T) * scale
                out[token] = scores.softmax(-1) @ latent[:seen]
                lse[token] = scores.logsumexp(-1) / (1 if base_e else math.log(2))


@pytest.fixture(params=[80, 90])
def kernels(request, monkeypatch):
    from flashinfer.mla._batch_mla._backends import _fa_common, fa2_backend, fa3_backend

    memory = {"shared_memory_per_multiprocessor": 228 << 10, "shared_memory_per_block_optin": 227 << 10}
    answers = {"get_compute_capability": (request.param // 10, 0), "get_device_sm_count": 132}
    answers |= {"is_sm90a_supported": request.param == 90, "get_device_properties": types.SimpleNamespace(**memory)}
    for name, answer in answers.items():
        monkeypatch.setattr(_fa_common, name, lambda device, answer=answer: answer)
    for backend in (fa2_backend, fa3_backend):
        monkeypatch.setattr(backend, "get_batch_mla_module", lambda *arguments: Module())
    empty = torch.empty
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory=False, **options: empty(*shape, **options))
    torch.manual_seed(0)
    kernels = flash.FlashInferKernels(torch.device("cpu"), torch.bfloat16, Chip(132, 227 << 10, request.param))
    kernels.selection.trusted = "flashinfer"
    return kernels


def test_the_page_tables_describe_the_references_attention(kernels):
    kernels.prove()
    assert isinstance(kernels.attention(SHAPE), flash.attention.FlashInferAttention)
    kernel_checks.paged_attention(kernels, SHAPE)


def test_a_graphs_fixed_buffers_take_one_plan_after_another(kernels):
    fixed, reference = kernels.attention(SHAPE, Capacity(4, 4 * 20)), kernel_checks.REFERENCE.attention(SHAPE)
    cache, (query, same) = torch.randn(50, 16, 576).bfloat16(), kernel_checks.values(kernels, 4, 16, 576)
    for lengths in ([300, 17, 1, 16], [5, 64]):
        for attention in (fixed, reference):
            attention.plan(padded(kernel_checks.page_table([(1, length) for length in lengths]), 4), causal=True)
        found, expected = fixed.run(*query.split(512, 2), cache), reference.run(*same.split(512, 2), cache)
        kernel_checks.close(kernels, found[0], expected[0])


@pytest.mark.parametrize("shape", [AttentionShape(16, 192, 192, 16, 1.0), AttentionShape(20, 512, 64, 16, 1.0)])
def test_other_shapes_go_to_triton(kernels, shape):
    assert isinstance(kernels.attention(shape), TritonAttention)
