"""Logits against transformers': of one rank in this process, and of several on real processes under plain torchrun."""

import functools
import itertools
import shutil
from typing import NamedTuple

import pytest
import score_on_ranks
import tiny
import torch
import torch.distributed as dist
from engines import flush, open_rank, scored
from safetensors.torch import load_file, save_file
from score_on_ranks import CROWD, SEQUENCES, logits_of

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.load import open_weights
from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL
from latentserve.workers.protocol.messages import Scope
from latentserve.workers.protocol.startup import Options
from latentserve.workers.rank import RankContext


class Case(NamedTuple):
    model: str
    ranks: int
    options: dict

    def __str__(self):
        return "-".join([self.model, f"{self.ranks} ranks", *(f"{key}={value}" for key, value in self.options.items())])


def on_each_backend(models, **options):
    """Each model runs on two ranks with one backend and on three with the other. The backends take turns."""
    orders = itertools.cycle([("reference", "cpu"), ("cpu", "reference")])
    return [
        Case(model, ranks, {"kernels": kernels, **options})
        for model, order in zip(models, orders, strict=False)
        for ranks, kernels in zip((2, 3), order, strict=True)
    ]


def on_ranks(counts, model, **options):
    return [Case(model, ranks, options) for ranks in counts]


LOGITS = [
    *(Case(model, 1, {"kernels": kernels}) for model in tiny.CONFIGS for kernels in ("reference", "cpu")),
    *on_each_backend(tiny.CONFIGS),
    *on_each_backend(["v3", "v2-lite"], shard_cache=True),
    *on_ranks([1], "demo", kernels="cpu"),  # tests/end_to_end serves it on two ranks.
    *on_ranks([3], "demo", kernels="reference"),
    *on_ranks([1, 2], "v3", kernels="reference", cpu_experts="all"),
    *on_ranks([1, 3], "v3-plain", kernels="reference", cpu_experts="all"),
    # test_splits.py has every family in these splits, in threads.
    *on_ranks([2], "v3", kernels="cpu", pipeline_parallel=2),
    *on_ranks([3], "v3", kernels="reference", pipeline_parallel=3),
    *on_ranks([2], "v3", kernels="reference", data_parallel_attention=True, cache_tokens=512),
    *on_ranks([3], "v3", kernels="cpu", data_parallel_attention=True, cache_tokens=768),
]
ROUNDED = [  # These models are chosen for their widths. Their plain twins are rounded.
    *on_ranks([1, 2, 3], "v3-fp8", quantization="int4"),
    *on_ranks([1, 2], "llama", quantization="int8"),
    *on_ranks([1, 3], "qwen3-fp8", quantization="fp8"),
]
TIERS = [
    *on_ranks([1, 2], "v3", script="tiers"),
    *on_ranks([1, 2, 3], "v3", script="tiers", shard_cache=True),
    *on_ranks([1, 2, 3], "llama", script="tiers"),
    *on_ranks([1, 3], "glm5", script="tiers"),
]
FP8_TIERS = [
    *on_ranks([1, 3], "v3", script="tiers", kv_cache_dtype="fp8"),
    *on_ranks([2], "v3", script="tiers", kv_cache_dtype="fp8", shard_cache=True),
    *on_ranks([1, 3], "llama", script="tiers", kv_cache_dtype="fp8"),
    *on_ranks([1, 2], "glm5", script="tiers", kv_cache_dtype="fp8"),
]
OVERLAP = on_ranks([1, 2, 3], "v3", script="overlap", max_num_batched_tokens=48)
DRAFTS = [
    *on_ranks([1, 3], "v3", script="drafts", speculate="ngram"),
    *on_ranks([1, 2], "v3", script="drafts", speculate="mtp"),
    *on_ranks([1, 3], "v3", script="drafts", speculate="model"),
    *on_ranks([3], "v3", script="drafts", speculate="mtp", shard_cache=True),
    *on_ranks([2], "v3", script="drafts", speculate="model", shard_cache=True),
]


def cases(own):
    return pytest.mark.parametrize("case", own, ids=str)


@pytest.fixture(scope="module")
def spill(checkpoint, tmp_path_factory):
    """One folder, in which a lone rank of each model has left the first sequence."""
    folder = str(tmp_path_factory.mktemp("spill"))
    for model in ("v3", "llama", "glm5"):
        scored(engine := open_rank(checkpoint(model), spill_dir=folder).engine, SEQUENCES[0], scope=Scope("earlier"))
        flush(engine)
    return folder


@pytest.fixture(scope="module")
def expected(checkpoint):
    return functools.cache(lambda name: logits_of(tiny.oracle(checkpoint(name))))


@pytest.fixture(scope="module")
def result_of(checkpoint, predicting, draft_model, spill, tmp_path_factory):
    def options_of(case):
        options, folder = dict(case.options), checkpoint(case.model)
        if "quantization" in options:
            folder = tiny.plain(folder)
        if "speculate" in options:
            folder = predicting(case.model)
        if options.get("speculate") == "model":
            options["speculate"] = str(draft_model)
        if options.get("script") == "tiers":
            options["spill_dir"] = spill
        return options | {"model": str(folder)}

    @functools.cache
    def of_groups():
        """One launch runs them all, since its imports cost more than any case."""
        groups = {
            str(case): options_of(case) | {"ranks": case.ranks}
            for case in LOGITS + ROUNDED + TIERS + FP8_TIERS + OVERLAP + DRAFTS
            if case.ranks > 1 and case.model not in tiny.UNWRITABLE
        }
        return score_on_ranks.run(groups, 3, tmp_path_factory.mktemp("parity"))

    def result(case):
        if case.model in tiny.UNWRITABLE:
            pytest.skip(f"{case.model} needs compressed-tensors, which is not installed.")
        if case.ranks > 1:
            return of_groups()[str(case)]
        cores = 2 if case.options.get("kernels") == "cpu" else 1  # Each model meets the C kernels' threads too.
        return score_on_ranks.run_case(RankContext(dist.HashStore(), cores=cores), **options_of(case))

    return result


@cases(LOGITS)
def test_logits_match_transformers_in_prefill_chunks_and_decode(result_of, expected, case):
    errors = {name: float((logits - expected(case.model)).abs().max()) for name, logits in result_of(case).items()}
    assert len(errors) == 3 and all(error < 1e-3 for error in errors.values()), errors


@cases(ROUNDED)
def test_a_model_rounded_as_it_loads_is_the_same_on_any_number_of_ranks(
    result_of, checkpoint, expected, case, tmp_path
):
    folder = tiny.plain(checkpoint(case.model))
    source = open_weights(folder, Options(**case.options))
    weights = {name: dequantize(source.read(name)).contiguous() for name in load_file(folder / "model.safetensors")}
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    rounded = logits_of(tiny.oracle(tmp_path))
    assert all((logits - rounded).abs().max() < 1e-3 for logits in result_of(case).values())
    assert (rounded - expected(case.model)).abs().max() > 1e-2


@cases(TIERS)
def test_cold_cached_spilled_and_identity_edited_runs_give_the_same_logits(result_of, expected, case):
    tiers = result_of(case)
    cached = {tier: count for tier, (count, _) in tiers.items()}
    assert cached == {"earlier": 144, "cold": 0, "cached": 144, "spilled": 144, "edited": 139}
    cold = torch.tensor(tiers["cold"][1])
    assert (cold[0] - expected(case.model)[149].log_softmax(-1)).abs().max() < 1e-3
    assert all((torch.tensor(found) - cold).abs().max() < 1e-4 for _, found in tiers.values())


@cases(FP8_TIERS)
def test_an_fp8_cache_comes_back_unchanged_from_the_spill_and_an_edit(result_of, expected, case):
    tiers = result_of(case)
    cached = {tier: count for tier, (count, _) in tiers.items()}
    del cached["earlier"]  # Another number of ranks may have left it.
    assert cached == {"cold": 0, "cached": 144, "spilled": 144, "edited": 139}
    if "shard_cache" not in case.options:  # There, pages come back to other ranks, which changes the order of a sum.
        assert tiers["spilled"][1] == tiers["cached"][1]
    cold = torch.tensor(tiers["cold"][1][0])
    rounding = (cold - expected(case.model)[149].log_softmax(-1)).abs().mean()
    for tier in ("spilled", "edited"):
        assert (torch.tensor(tiers[tier][1][0]) - cold).abs().mean() < rounding / 3


@cases(OVERLAP)
def test_planning_a_step_ahead_changes_no_reply_on_any_number_of_ranks(result_of, checkpoint, case):
    found = result_of(case)
    plain, _ = found[False]
    overlapped, preemptions = found[True]
    assert overlapped == plain and preemptions > 0
    oracle = tiny.oracle(checkpoint("v3"))
    for prompt, reply in zip(CROWD[:-1], overlapped, strict=False):
        logits = oracle(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        assert len(reply) == 40 and reply == logits.argmax(-1).tolist()


@pytest.fixture(scope="module")
def without_drafts(result_of):
    return result_of(Case("v3", 1, {"script": "drafts", "speculate": "off"}))[0]


@cases(DRAFTS)
def test_drafts_change_no_reply_on_any_number_of_ranks_or_through_a_preemption(result_of, without_drafts, case):
    replies, preemptions, drafted, accepted = result_of(case)
    assert replies == without_drafts and preemptions > 0
    assert 0 < accepted < drafted and (case.options["speculate"] == "ngram" or accepted > 50)


def test_the_demo_checkpoint_computes_what_the_original_does(expected):
    assert (logits_of(tiny.oracle(DEMO_ORIGINAL)) - expected("demo")).abs().max() < 1e-3
