"""DeepSeek V4's MTP layer and DSpark, against DeepSeek's code."""

import dataclasses
import functools
import json

import pytest
import tiny_drafters
import torch
from engines import flush, generate, open_rank, outputs_of, set_draft_lengths
from groups import open_group
from safetensors.torch import load_file
from stand_in_graphs import stand_in_for_graphs
from tiny_drafters import PROMPT, REPLY_TOKENS

from latentserve.workers.checkpoint.manifest import planned_model
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.sampling.placeholders import fill_in

GREEDY = Submit(Key("a", 0, 0), PROMPT, Sampling(0, REPLY_TOKENS, temperature=0))
LIMITS = {"speculate": "auto", "cache_tokens": 256, "max_num_seqs": 4, "max_num_batched_tokens": 32}
SLOW = pytest.mark.slow
BOTH = pytest.mark.parametrize("name", ["v4-mtp", "v4-dspark"])
SPLITS = {
    "3 ranks": (3, {}),
    "2 stages": (2, {"pipeline_parallel": 2}),
    "2 data-parallel": (2, {"data_parallel_attention": True}),
}


@pytest.fixture(scope="module")
def drafting(tmp_path_factory):
    return functools.cache(lambda name: tiny_drafters.write(name, tmp_path_factory.mktemp(name)))


def poison(runner):
    for buffer in runner.drafter.stores[Store.STATES].buffers.values():
        buffer.rows.fill_(torch.nan)


def watch_drafts(engine, lengths=(0, 0, 1, 3, 5, 5)):
    """Return a list that will get every draft of the greedy request, verified or not, and its place in the oracle's."""
    speculator, seen = set_draft_lengths(engine, lengths).speculator, []
    add = functools.partial(type(speculator)._add_drafted, speculator)

    def noting(guess, sequence, drafted):
        if sequence.key == GREEDY.key:
            first = len(guess.tokens)
            read = drafted._replace(tokens=fill_in(drafted.tokens, speculator.drafter.on_device.tolist()))
            seen.append((len(sequence.tokens) - len(PROMPT) - 1, slice(first, first + len(drafted.tokens)), read))
        add(guess, sequence, drafted)

    speculator._add_drafted = noting
    return seen


def check_drafts(engine, name, submits=(GREEDY,)):
    """Return each request's outputs."""
    reply, *_ = tiny_drafters.expected(name)
    speculator, seen = engine.speculator, watch_drafts(engine)
    outputs = outputs_of(engine, list(submits))
    assert [token for output in outputs[submits.index(GREEDY)] for token in output.tokens] == reply
    assert len(seen) > 5 and 0 < speculator.accepted < speculator.drafted
    compare_drafts(name, seen)
    return outputs


def compare_drafts(name, seen):
    _, drafts, confidences = tiny_drafters.expected(name)
    for row, places, drafted in seen:
        assert drafted.tokens == drafts[row, places].tolist()
        if drafted.confidences:  # With overlap, the host gets none.
            torch.testing.assert_close(torch.tensor(drafted.confidences), confidences[row, places], rtol=1e-4, atol=0)


@pytest.mark.parametrize("name", tiny_drafters.CONFIGS)
@pytest.mark.parametrize(
    ("kernels", "overlap"), [pytest.param("reference", False, marks=SLOW), ("cpu", False), ("cpu", True)]
)
def test_drafts_are_deepseeks_in_a_cold_run_and_after_a_hit(drafting, name, kernels, overlap, caplog):
    rank = open_rank(drafting(name), kernels=kernels, **LIMITS)
    assert rank.facts.speculate == "mtp" and not caplog.text
    rank.engine.overlap = overlap
    poison(rank.runner)
    cached = [check_drafts(rank.engine, name)[0][0].opening.cached for _ in range(2)]
    assert cached == [0, 48]


@pytest.mark.parametrize("name", ["v4-dspark", *(pytest.param(each, marks=SLOW) for each in ("v4-mtp", "v41-dspark"))])
@pytest.mark.parametrize("split", SPLITS)
def test_drafts_are_deepseeks_on_several_ranks(drafting, name, split):
    size, options = SPLITS[split]
    other = Submit(Key("b", 0, 0), PROMPT[50:], Sampling(1, 20))
    with open_group(drafting(name), size, kernels="reference", **LIMITS | options) as [leader, *_]:
        check_drafts(leader.engine, name, [other, GREEDY])


@BOTH
def test_preemption_changes_no_draft_and_drafts_change_no_seeded_reply(drafting, name):
    sampled = [Submit(Key(str(n), 0, 0), PROMPT[n:], Sampling(n, 60, temperature=0.3)) for n in (40, 41)]
    engine = open_rank(drafting(name), **LIMITS | {"cache_tokens": 192}).engine
    *found, _ = check_drafts(engine, name, [*sampled, GREEDY])
    assert engine.scheduler.preemptions > 0
    plain = open_rank(drafting(name), **LIMITS | {"speculate": "off"}).engine
    assert [[token for output in each for token in output.tokens] for each in found] == generate(plain, sampled)


@BOTH
def test_after_a_hit_on_the_disk_the_drafter_reads_nothing_stale(drafting, name, tmp_path):
    plain = open_rank(drafting(name), spill_dir=str(tmp_path), **LIMITS | {"speculate": "off"}).engine
    generate(plain, [GREEDY])
    flush(plain)
    rank = open_rank(drafting(name), spill_dir=str(tmp_path), **LIMITS)
    poison(rank.runner)
    # The rest of the prompt is longer than the window, so the drafts are exact again.
    assert check_drafts(rank.engine, name)[0][0].opening.cached == 48
    short = dataclasses.replace(GREEDY, prompt=PROMPT[:50])
    rank = open_rank(drafting(name), spill_dir=str(tmp_path), **LIMITS)
    poison(rank.runner)
    seen = watch_drafts(rank.engine)
    assert outputs_of(rank.engine, [short])[0][0].opening.cached == 48
    assert seen and all(0 < confidence <= 1 for *_, drafted in seen for confidence in drafted.confidences)


@BOTH
@pytest.mark.parametrize("nvfp4_layers", [(), pytest.param((0, 1, 2, 3), marks=SLOW)], ids=["mxfp4", "nvfp4"])
def test_a_drafter_in_fp8_and_mxfp4_drafts_as_its_dequantized_weights_do(name, nvfp4_layers, tmp_path):
    found = []
    for folder in tiny_drafters.write_quantized(name, tmp_path, nvfp4_layers):
        rank = open_rank(folder, kernels="reference", **LIMITS | {"speculate": "mtp"})
        seen = watch_drafts(rank.engine, [2])
        generate(rank.engine, [Submit(GREEDY.key, PROMPT[:20], Sampling(0, 4, temperature=0))])
        found.append([(drafted.tokens, drafted.confidences) for *_, drafted in seen])
    assert found[0]
    torch.testing.assert_close(*found, rtol=1e-3, atol=0)


def test_a_drafter_is_planned_in_the_formats_that_the_index_shows(tmp_path):
    folder, _ = tiny_drafters.write_quantized("v4-dspark", tmp_path, ())
    shard = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    index = {"weight_map": dict.fromkeys(load_file(shard), shard.name)}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    model = planned_model(folder / "config.json")
    assert {model.format_of(weight).bits for weight in model.mtp_weights() if weight.stack} == {4}


@SLOW
@BOTH
@torch.inference_mode()
def test_the_first_drafts_are_deepseeks_from_triton_kernels_in_graphs(drafting, name, monkeypatch, tmp_path):
    """The interpreter is slow, so the prompt's first pages come from a spill. The rest is longer than the window."""
    options = LIMITS | {"max_context": 80, "max_num_batched_tokens": 24, "spill_dir": str(tmp_path)}
    generate(quick := open_rank(drafting(name), **options).engine, [GREEDY])
    flush(quick)
    rank = open_rank(drafting(name), kernels="triton", **options)
    runner = rank.runner
    stand_in_for_graphs(monkeypatch)
    runner.kernels.graph_pool, runner.kernels.graph_sizes, runner.kernels.prefill_graph_sizes = "a pool", (8,), (24,)
    runner.drafter.capture(8)
    runner.prefill_graphs = PrefillGraphs(runner.decoder, runner.cache, 24)
    runner.prefill_graphs.pool = "a pool"
    runner.prefill_graphs.capture()
    seen = watch_drafts(rank.engine, [2])
    [outputs] = outputs_of(rank.engine, [dataclasses.replace(GREEDY, sampling=Sampling(0, 5, temperature=0))])
    assert seen and outputs[0].opening.cached == 48
    compare_drafts(name, seen)


def test_dspark_drafts_up_to_the_end_of_the_context(drafting):
    engine = open_rank(drafting("v4-dspark"), max_context=len(PROMPT) + REPLY_TOKENS, **LIMITS).engine
    check_drafts(engine, "v4-dspark")


@BOTH
def test_a_drafter_that_is_quantized_as_it_loads_still_drafts_well(drafting, name):
    engine = open_rank(drafting(name), dtype="bfloat16", quantization="int4", kv_cache_dtype="fp8", **LIMITS).engine
    set_draft_lengths(engine, [1])
    for cut in range(4):  # In four bits, a last bit's rounding can send one reply another way.
        generate(engine, [Submit(Key(str(cut), 0, 0), PROMPT[cut:], GREEDY.sampling)])
    assert engine.speculator.accepted > engine.speculator.drafted / 3


def test_dspark_gives_way_if_the_last_stage_cannot_have_its_layers(drafting, caplog):
    options = LIMITS | {"kernels": "reference", "pipeline_parallel": 4}
    with open_group(drafting("v4-dspark"), 4, **options) as [leader, *_]:
        assert leader.facts.speculate == "ngram"
    assert "DSpark drafter cannot be used" in caplog.text and "--pipeline-parallel" in caplog.text
