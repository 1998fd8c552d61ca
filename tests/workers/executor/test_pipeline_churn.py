"""Requests come, go and come again while several steps are in flight, and each gets the plain path's reply."""

import dataclasses
import functools
import random

import pytest
import tiny
import torch
from engines import call_from_thread, generate, open_rank, outputs_of, set_draft_lengths
from groups import open_group
from safetensors.torch import load, save

from latentserve.workers.protocol.messages import BACKGROUND, Abort, Clear, Key, Prefix, Sampling, Scope, Submit

SHARED = random.Random(0).choices(range(tiny.VOCABULARY), k=70)
EDITED = Scope("edited", 27)  # It ends inside a page.
SAMPLINGS = [
    {"temperature": 0},
    {"frequency_penalty": 1.0},
    {"grammar": "start: /(fixed [a-f]{3} ){30}/"},
    {"logprobs": 1, "score_prompt": True},
]
STAGES = {"pipeline_parallel": 3, "cache_tokens": 160}
DATA = {"data_parallel_attention": True, "cache_tokens": 3 * 128}


def store_edit(rank):
    """The first tokens' rows, negated."""
    tokens = SHARED[: EDITED.edited]
    generate(rank.engine, [Submit(Key("source", 0, 0), SHARED, Sampling(0, 1))])
    kv = load(call_from_thread(rank.engine, rank.editor.retrieve, Prefix(Scope(), SHARED), 0))["kv"]
    body = save({"kv": -kv[:, :, : len(tokens)], "tokens": torch.tensor(tokens)})
    call_from_thread(rank.engine, rank.editor.store, Prefix(EDITED, []), body, 0)


def requests():
    rng = random.Random(0)
    for number in range(12):
        prompt = SHARED[: rng.choice([1, 33, 70])] + rng.choices(range(tiny.VOCABULARY), k=rng.choice([0, 20]))
        sampling = Sampling(number, rng.choice([1, 8, 30]), **SAMPLINGS[number % len(SAMPLINGS)])
        priority = {"priority": BACKGROUND} if number % 3 == 0 else {}
        for choice in range(rng.choice([1, 2])):
            yield Submit(Key(str(number), choice, 0), prompt, sampling, **priority)


def summary(outputs):
    return [token for output in outputs for token in output.tokens], sum(len(output.scores or ()) for output in outputs)


def churn(engine, submits, rng):
    """Each one's outputs, from the attempt that was left to finish."""
    unsent = list(submits)
    live = {}
    outputs = {}
    while unsent or live:
        commands = []
        if live and rng.random() < 0.08:
            everything = rng.random() < 0.1
            keys = list(live) if everything else [rng.choice(list(live))]
            commands = [Clear()] if everything else [Abort(*keys)]
            unsent += [live.pop(key) for key in keys]
        while unsent and (not live or rng.random() < 0.4):
            submit = unsent.pop(0)
            commands.append(live.setdefault(submit.key, submit))
            outputs[submit.key] = []
        engine.inbox.put(commands)
        for output in engine.turn():
            outputs[output.key].append(output)
            if output.finish:
                del live[output.key]
    return [outputs[submit.key] for submit in submits]


@pytest.fixture(scope="module")
def folder(checkpoint, predicting):
    return lambda model: checkpoint(model) if model == "mistral" else predicting(model)


@pytest.fixture(scope="module")
def plain(folder):
    @functools.cache
    def replies(model):
        return list(map(summary, outputs_of(open_rank(folder(model)).engine, list(requests()))))

    return replies


@pytest.mark.parametrize("split", [STAGES, DATA], ids=["stages", "data-parallel"])
@pytest.mark.parametrize(
    ("model", "drafter", "spills"), [("v3", "mtp", True), ("mistral", "model", False), ("mistral", "ngram", True)]
)
def test_aborts_and_new_attempts_change_no_reply_and_lose_no_page(
    folder, draft_model, plain, tmp_path, split, model, drafter, spills
):
    options = {"max_num_seqs": 5, "max_num_batched_tokens": 24, "spill_dir": str(tmp_path) if spills else None}
    options["speculate"] = str(draft_model) if drafter == "model" else drafter
    with open_group(folder(model), 3, **split | options) as [leader, *_]:
        engine = set_draft_lengths(leader.engine)
        found = churn(engine, list(requests()), random.Random(drafter))
        while engine.busy:
            engine.step()
    assert list(map(summary, found)) == plain(model)
    assert all(pool.free == pool.count for pool in engine.scheduler.pools)


@pytest.mark.parametrize("split", [STAGES, DATA], ids=["stages", "data-parallel"])
def test_a_reply_that_resumes_just_after_an_edit_reads_the_edits_last_page(checkpoint, split):
    """It starts with a decode, and with a copy of that page."""
    submit = Submit(Key("", 0, 0), SHARED[: EDITED.edited], Sampling(0, 12, temperature=0), scope=EDITED)
    lone = open_rank(checkpoint("v3"))
    store_edit(lone)
    [reply] = generate(lone.engine, [submit])
    with open_group(checkpoint("v3"), 3, **split) as [leader, *_]:
        store_edit(leader)
        assert generate(leader.engine, [dataclasses.replace(submit, generated=reply[:1])]) == [reply[1:]]
