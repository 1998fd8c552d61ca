"""Our calls through FlashInfer's real dispatcher for Blackwell, with a stand-in for the module that needs CuTe DSL."""

import math
import sys
import types
from unittest import mock

import pytest
import torch
from flashinfer_stand_ins import CAUSAL, kernels_on_a_cpu, masked, runs_of

from latentserve.kernels.cuda.samples import WITH_DRAFTS, Samples, page_table
from latentserve.kernels.fast_paths import ROUNDING, relative_error
from latentserve.kernels.types import Capacity
from latentserve.workers.check import flashinfer_checks as checks
from latentserve.workers.check import kernel_checks
from latentserve.workers.executor.graphs import padded

core = pytest.importorskip("flashinfer.mla._core", reason="`make test` installs FlashInfer.")


def can_implement(page_size, num_heads, kv_lora_rank, qk_rope_head_dim, **_):
    """cute_dsl/attention/monolithic/mla_decode_fp16.py."""
    assert (kv_lora_rank, qk_rope_head_dim) == (512, 64) and page_size > 1 and 128 % page_size == 0 < num_heads <= 128


def decode(query, kv_cache, block_tables, seq_lens, max_seq_len, cum_seq_lens_q, max_q_len, out, lse, **named):
    """cute_dsl/attention/monolithic/mla_decode.py. It reads whole tiles of 128 keys."""
    assert named["is_var_seq"] and named["return_lse"] and seq_lens.max() <= max_seq_len
    for asked, pages, length in zip(runs_of(cum_seq_lens_q), block_tables, seq_lens.tolist(), strict=True):
        assert asked.stop - asked.start <= max_q_len
        rows = kv_cache[pages[: math.ceil(length / 128) * 128 // kv_cache.shape[-2]]].flatten(0, -2)[:length].float()
        scores = masked(query[asked].float() @ rows.T * named["softmax_scale"], CAUSAL)
        out[asked] = scores.softmax(-1) @ rows[:, :512] * named["output_scale"]
        lse[asked] = scores.logsumexp(-1) / math.log(2) * named["lse_scale"]
    return out, lse


@pytest.fixture
def module():
    return types.SimpleNamespace(
        cute_dsl_mla_decode=mock.Mock(wraps=decode),
        _check_can_implement=can_implement,
        _get_split_kv_and_workspace_size=None,
    )


@pytest.fixture
def kernels(module, monkeypatch):
    package = types.ModuleType("flashinfer.cute_dsl.attention")  # Its own `__init__` imports CuTe DSL.
    package.__path__ = [core.__file__.replace("mla/_core.py", "cute_dsl/attention")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    monkeypatch.setitem(sys.modules, f"{package.__name__}.monolithic", types.SimpleNamespace(mla_decode=module))
    monkeypatch.setitem(sys.modules, f"{package.__name__}.monolithic.mla_decode", module)
    monkeypatch.setattr("flashinfer.cute_dsl.availability.is_cute_dsl_arch_supported", lambda *_: True)
    for name, answer in {
        "get_compute_capability": (10, 0),
        "device_support_pdl": True,
        "get_device_sm_count": 148,
    }.items():
        monkeypatch.setattr(core, name, lambda *_, answer=answer: answer)
    with kernels_on_a_cpu(100) as kernels:
        kernels.selection.trusted = "flashinfer in CuTe DSL"
        yield kernels


@pytest.mark.parametrize("queries", [1, 3])
def test_it_gives_the_references_results_whatever_count_of_drafts_it_was_opened_for(kernels, module, queries):
    steps = [[(1, 300), (1, 17), (1, 1), (1, 16)], [(1, 5), (1, 64)], [(4, 290)], [(2, 17), (1, 40)]]
    plans = [(padded(kernel_checks.page_table(counts), 4), None) for counts in steps]
    checks.one_plan_after_another(
        kernels, kernels.attention(checks.SHAPE, Capacity(4, 80, queries)), checks.SHAPE, plans
    )
    assert [call.kwargs["max_q_len"] for call in module.cute_dsl_mla_decode.call_args_list] == [queries] * 4


@pytest.mark.parametrize(
    "counts, causal, fixed", [(WITH_DRAFTS, True, True), ([(1, 0), (1, 90)], False, True), ([(9, 30)], True, False)]
)
def test_it_takes_each_kind_of_step_that_autotuning_tries(kernels, module, counts, causal, fixed):
    samples, table = Samples(kernels.device, kernels.dtype), page_table(counts)
    cache = torch.zeros(8192, 16, 576, dtype=kernels.dtype)
    cache[table.pages] = torch.randn(len(table.pages), 16, 576).bfloat16()
    found, expected = (
        samples._attend(checks.SHAPE, cache, table, causal, fixed, each.attention)()
        for each in (kernels, kernel_checks.REFERENCE)
    )
    assert relative_error(found, expected) < ROUNDING
    assert module.cute_dsl_mla_decode.called == (causal and fixed)
