"""Logits against transformers', on real processes under plain torchrun."""

import functools
import shutil

import pytest
import score_on_ranks
import tiny
import torch
from engines import flush, open_rank, scored
from safetensors.torch import load_file, save_file
from score_on_ranks import CROWD, SEQUENCES, logits_of

from latentserve.kernels.quantized import dequantize
from latentserve.workers.checkpoint.load import open_weights
from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL
from latentserve.workers.protocol.messages import Scope
from latentserve.workers.protocol.startup import Options

MODELS = [*tiny.CONFIGS, "demo"]
SHARDED = ["v3", "v2-lite"]
KERNELS = ["reference", "cpu"]
ROUNDED = {"int4": "v3-fp8", "int8": "llama", "fp8": "qwen3-fp8"}  # For their widths; the plain twin is rounded.
TIERS = {"latent": ("v3", {}), "sharded": ("v3", {"shard_cache": True}), "grouped": ("llama", {})}
TIERS["sparse"] = ("glm5", {})
FP8_CACHES = {f"fp8-{name}": case for name, case in TIERS.items()}
DRAFTERS = {"ngram": ("ngram", {}), "mtp": ("mtp", {}), "model": (None, {})}
DRAFTERS |= {f"{name}-sharded": (DRAFTERS[name][0], {"shard_cache": True}) for name in ("mtp", "model")}


def splits(ranks):
    """test_splits.py has every family, in threads."""
    return {
        "stages": {"pipeline_parallel": ranks},
        "data": {"data_parallel_attention": True, "cache_tokens": 256 * ranks},
    }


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


@pytest.fixture(scope="module", params=[1, 2, 3], ids="{}-ranks".format)
def results(request, checkpoint, predicting, draft_model, spill, tmp_path_factory):
    models = [model for model in MODELS if model not in tiny.UNWRITABLE]
    cases = {f"{m}-{k}": {"model": str(checkpoint(m)), "kernels": k} for m in models for k in KERNELS}
    if request.param > 1:
        cases |= {f"{m}-{k}-sharded": cases[f"{m}-{k}"] | {"shard_cache": True} for m in SHARDED for k in KERNELS}
    for flag, model in ROUNDED.items():
        cases[flag] = {"model": str(tiny.plain(checkpoint(model))), "quantization": flag}
    cases |= {f"{m}-host": cases[f"{m}-reference"] | {"cpu_experts": "all"} for m in ("v3", "v3-plain")}
    for name, (model, options) in TIERS.items():
        cases[name] = {"model": str(checkpoint(model)), "spill_dir": spill, "script": "tiers", **options}
    for name, (model, options) in FP8_CACHES.items():
        cases[name] = {"model": str(checkpoint(model)), "kv_cache_dtype": "fp8", "script": "tiers", **options}
        cases[name]["spill_dir"] = spill
    for name, (speculate, options) in ({"off": ("off", {})} | DRAFTERS).items():
        options = options | {"speculate": speculate or str(draft_model), "script": "drafts"}
        cases[f"drafts-{name}"] = {"model": str(predicting("v3")), **options}
    if request.param > 1:
        for name, split in splits(request.param).items():
            cases |= {f"{name}-{k}": cases[f"v3-{k}"] | split for k in KERNELS}
    cases["overlap"] = {"model": str(checkpoint("v3")), "max_num_batched_tokens": 48, "script": "overlap"}
    return score_on_ranks.run(cases, request.param, tmp_path_factory.mktemp("parity"))


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("model", MODELS)
def test_logits_match_transformers_in_prefill_chunks_and_decode(results, expected, model, kernels):
    if model in tiny.UNWRITABLE:
        pytest.skip("compressed-tensors is not installed.")
    plain = results[f"{model}-{kernels}"]
    for found in (plain, results.get(f"{model}-{kernels}-sharded", plain)):
        errors = {schedule: float((logits - expected(model)).abs().max()) for schedule, logits in found.items()}
        assert len(errors) == 3 and all(error < 1e-3 for error in errors.values()), errors


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("split", splits(1))
def test_logits_match_transformers_in_stages_and_on_data_parallel_ranks(results, expected, split, kernels):
    found = results.get(f"{split}-{kernels}", results[f"v3-{kernels}"])  # One rank has nothing to split.
    errors = [float((logits - expected("v3")).abs().max()) for logits in found.values()]
    assert len(errors) == 3 and max(errors) < 1e-3, errors


@pytest.mark.parametrize("flag", ROUNDED)
def test_a_model_rounded_as_it_loads_is_the_same_on_any_number_of_ranks(results, checkpoint, expected, flag, tmp_path):
    folder = tiny.plain(checkpoint(ROUNDED[flag]))
    source = open_weights(folder, Options(quantization=flag))
    weights = {name: dequantize(source.read(name)).contiguous() for name in load_file(folder / "model.safetensors")}
    save_file(weights, tmp_path / "model.safetensors")
    shutil.copy(folder / "config.json", tmp_path)
    rounded = logits_of(tiny.oracle(tmp_path))
    assert all((logits - rounded).abs().max() < 1e-3 for logits in results[flag].values())
    assert (rounded - expected(ROUNDED[flag])).abs().max() > 1e-2


@pytest.mark.parametrize("model", ["v3", "v3-plain"])
def test_logits_match_transformers_with_experts_on_the_host(results, expected, model):
    errors = [float((logits - expected(model)).abs().max()) for logits in results[f"{model}-host"].values()]
    assert len(errors) == 3 and max(errors) < 1e-3, errors


@pytest.mark.parametrize("case", TIERS)
def test_cold_cached_spilled_and_identity_edited_runs_give_the_same_logits(results, expected, case):
    cached = {tier: count for tier, (count, _) in results[case].items()}
    assert cached == {"earlier": 144, "cold": 0, "cached": 144, "spilled": 144, "edited": 139}
    cold = torch.tensor(results[case]["cold"][1])
    assert (cold[0] - expected(TIERS[case][0])[149].log_softmax(-1)).abs().max() < 1e-3
    assert all((torch.tensor(found) - cold).abs().max() < 1e-4 for _, found in results[case].values())


@pytest.mark.parametrize("case", FP8_CACHES)
def test_an_fp8_cache_comes_back_unchanged_from_the_spill_and_an_edit(results, case):
    cached = {tier: count for tier, (count, _) in results[case].items()}
    del cached["earlier"]  # Another number of ranks may have left it.
    assert cached == {"cold": 0, "cached": 144, "spilled": 144, "edited": 139}
    if "sharded" not in case:  # There, pages come back to other ranks, which changes the order of a sum.
        assert results[case]["spilled"][1] == results[case]["cached"][1]
    cold = torch.tensor(results[case]["cold"][1])
    rounding = (cold[0] - torch.tensor(results[case.removeprefix("fp8-")]["cold"][1][0])).abs().mean()
    for tier in ("spilled", "edited"):
        assert (torch.tensor(results[case][tier][1][0]) - cold[0]).abs().mean() < rounding / 3


def test_planning_a_step_ahead_changes_no_reply_on_any_number_of_ranks(results, checkpoint):
    plain, _ = results["overlap"][False]
    overlapped, preemptions = results["overlap"][True]
    assert overlapped == plain and preemptions > 0
    oracle = tiny.oracle(checkpoint("v3"))
    for prompt, reply in zip(CROWD[:-1], overlapped, strict=False):
        logits = oracle(torch.tensor([prompt + reply[:-1]])).logits[0, len(prompt) - 1 :]
        assert len(reply) == 40 and reply == logits.argmax(-1).tolist()


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_drafts_change_no_reply_on_any_number_of_ranks_or_through_a_preemption(results, drafter):
    replies, preemptions, drafted, accepted = results[f"drafts-{drafter}"]
    assert replies == results["drafts-off"][0] and preemptions > 0
    assert 0 < accepted < drafted and ("ngram" in drafter or accepted > 50)


def test_the_demo_checkpoint_computes_what_the_original_does(expected):
    assert (logits_of(tiny.oracle(DEMO_ORIGINAL)) - expected("demo")).abs().max() < 1e-3
