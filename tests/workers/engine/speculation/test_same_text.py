"""Every drafter gives the tokens and log-probabilities of --speculate off."""

import dataclasses
import functools
import json
import random

import llguidance
import pytest
import torch
from engines import generate, open_rank, outputs_of, set_draft_lengths

from latentserve.workers.protocol.messages import Key, Sampling, Submit

SCHEMA = {"type": "object", "properties": {"the_first_name": {"enum": ["one", "two"]}, "a_count": {"type": "boolean"}}}
SCHEMA |= {"required": ["the_first_name", "a_count"], "additionalProperties": False}
LIKELY = tuple((token, 6.0) for token in (20, 21, 22))  # So that a reply repeats itself.
SAMPLINGS = {
    "greedy": {"temperature": 0},
    "sampled": {"temperature": 0.7, "top_p": 0.9},
    "biased": {"logit_bias": LIKELY},
    "penalties": {"temperature": 0.3, "frequency_penalty": 0.1, "repetition_penalty": 1.05, "logit_bias": LIKELY},
    "stops": {"stop_tokens": frozenset([22]), "min_tokens": 17, "logit_bias": LIKELY},
    "schema": {"grammar": llguidance.LLMatcher.grammar_from_json_schema(json.dumps(SCHEMA)), "stop_tokens": {1}},
}
LIMITS = {"cache_tokens": 1024, "max_num_seqs": 8}


def submits():
    rng = random.Random(0)
    for seed, (name, fields) in enumerate(SAMPLINGS.items()):
        yield Submit(Key(name, 0, 0), rng.choices(range(3, 300), k=21), Sampling(seed, 70, logprobs=3, **fields))


def summary(outputs):
    scores = [score for output in outputs for score in output.scores]
    values = [[score.logprob, *(value for _, value in score.likeliest)] for score in scores]
    return [token for output in outputs for token in output.tokens], outputs[-1].finish, torch.tensor(values)


@pytest.fixture(scope="module")
def plain(predicting):
    @functools.cache
    def summaries(model):
        return [summary(each) for each in outputs_of(open_rank(predicting(model), **LIMITS).engine, list(submits()))]

    return summaries


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize(("model", "drafter"), [("v3", "ngram"), ("v3", "mtp"), ("v3", "model"), ("glm5", "mtp")])
def test_a_drafter_changes_no_token_or_log_probability(predicting, draft_model, plain, model, drafter, overlap):
    speculate = str(draft_model) if drafter == "model" else drafter
    engine = set_draft_lengths(open_rank(predicting(model), speculate=speculate, **LIMITS).engine)
    engine.overlap = overlap
    found = dict(zip(SAMPLINGS, outputs_of(engine, list(submits())), strict=True))
    for outputs, (tokens, finish, scores) in zip(found.values(), plain(model), strict=True):
        assert summary(outputs)[:2] == (tokens, finish)
        torch.testing.assert_close(summary(outputs)[2], scores, atol=1e-4, rtol=0)
    drafts = {name: [output.drafts for output in outputs if output.drafts] for name, outputs in found.items()}
    accepted = {name: sum(each.accepted for each in own) for name, own in drafts.items()}
    drafted = {name: sum(each.drafted for each in own) for name, own in drafts.items()}
    for name in ["biased", "penalties", "schema"] if drafter == "ngram" else ["greedy", "sampled", "schema"]:
        assert 0 < accepted[name] < drafted[name], name
    load = engine.load()
    assert (load.drafted_tokens, load.accepted_tokens) == (sum(drafted.values()), sum(accepted.values()))
    assert engine.scheduler.pools[0].free == engine.scheduler.pools[0].count


def test_pages_that_held_rejected_drafts_are_reused_with_the_right_rows(predicting):
    plain = open_rank(predicting("v3"), **LIMITS).engine
    engine = set_draft_lengths(open_rank(predicting("v3"), speculate="mtp", **LIMITS).engine)
    first = list(submits())[1]
    [reply] = generate(engine, [first])
    again = [dataclasses.replace(first, prompt=first.prompt + reply)]
    [found], [expected] = outputs_of(engine, again), outputs_of(plain, again)
    assert found[0].opening.cached == 80 and summary(found)[0] == summary(expected)[0]
    torch.testing.assert_close(summary(found)[2], summary(expected)[2], atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{}, {"quantization": "int4"}], ids=["bf16", "int4"])
@pytest.mark.parametrize("model", ["v3", "qwen3"])
def test_on_a_cpu_a_lone_stream_has_the_very_same_logits_in_any_dtype(checkpoint, model, options):
    """So a pace that follows the clock does not make a seeded reply differ from run to run."""
    submit = Submit(Key("a", 0, 0), list(range(3, 170)), Sampling(1, 60, logprobs=3, logit_bias=LIKELY))
    found = []
    for speculate in ("off", "ngram"):
        engine = open_rank(checkpoint(model), dtype="bfloat16", speculate=speculate, **LIMITS | options).engine
        found.append(summary(outputs_of(set_draft_lengths(engine, [1, 4, 15]), [submit])[0]))
    assert engine.speculator.accepted > 0 and torch.equal(found[0][2], found[1][2])


def test_a_decode_and_its_drafts_are_one_sequence_of_a_recorded_step(checkpoint):
    rank = open_rank(checkpoint("v3"), speculate="ngram", **LIMITS)
    graphs, steps = rank.runner.graphs, []
    run = graphs.run
    graphs.run = lambda step, ids: steps.append((len(step.table.lengths), step.tokens)) or run(step, ids)
    generate(set_draft_lengths(rank.engine, [3]), [list(submits())[2]])
    assert set(steps) >= {(1, 1), (1, 4)} and {sequences for sequences, _ in steps} == {1}
