"""What trainers ask of the engine, against transformers."""

import dataclasses
import functools
import random
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from engines import open_rank, outputs_of, set_draft_lengths
from groups import open_group
from transformers import (
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from latentserve.workers import rank as ranks
from latentserve.workers.engine import routed_experts
from latentserve.workers.executor.startup import device_features
from latentserve.workers.protocol.features import OVERLAP
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError

ALLOWED = (5, 6, 7, 299)
LENGTH = 26
NAMED = (250, 3, 6)
PROCESSED = {"processed_logprobs": True, "logprobs": tiny.VOCABULARY}
# Each request's fields, and the processors of transformers that its logprobs follow.
REQUESTS = [
    ({"temperature": 0.7, "top_k": 30, "top_p": 0.9, "experts_from": 0, **PROCESSED},
     [TemperatureLogitsWarper(0.7), TopKLogitsWarper(30), TopPLogitsWarper(0.9)]),
    ({"temperature": 0, "top_k": 3, "experts_from": 37, **PROCESSED}, []),
    ({"temperature": 0.3, "min_p": 0.01, "repetition_penalty": 1.1, "allowed_tokens": ALLOWED, **PROCESSED},
     [RepetitionPenaltyLogitsProcessor(1.1), SuppressTokensLogitsProcessor(set(range(tiny.VOCABULARY)) - set(ALLOWED)),
      TemperatureLogitsWarper(0.3), MinPLogitsWarper(0.01)]),
    ({"temperature": 0.3, "allowed_tokens": ALLOWED, "logprobs": 1, "logprob_tokens": NAMED, "experts_from": 20}, []),
    ({"temperature": 2, "logprobs": 2, "logprob_tokens": NAMED, "processed_logprobs": True, "score_prompt": True},
     [TemperatureLogitsWarper(2.0)]),
    ({}, []),
]  # fmt: skip
CROWDED = {"kernels": "cpu", "cache_tokens": 144, "max_num_batched_tokens": 19}
CASES = {
    "drafts": ("v3", 1, {"kernels": "cpu", "speculate": "auto"}),
    "overlap": ("v3", 1, CROWDED | {"speculate": "ngram", "overlap": True}),
    "ranks": ("v3", 3, {"kernels": "reference", "tensor_parallel": 3, "max_num_batched_tokens": 64}),
    "hybrid": ("glm5-next", 1, CROWDED | {"speculate": "ngram"}),
}


def requests():
    """Two choices of each. The prompts share two pages."""
    rng = random.Random(0)
    shared = rng.choices(range(tiny.VOCABULARY), k=35)
    for number, (fields, _) in enumerate(REQUESTS):
        prompt = shared + rng.choices(ALLOWED, k=7 + number)
        for choice in range(2):
            yield Submit(Key(str(number), choice, 0), prompt, Sampling(number, LENGTH, **fields))


@pytest.fixture(scope="module", params=CASES)
def served(request, checkpoint, predicting):
    """The oracle, and each request with its outputs: once whole, and once cut short and resumed, as after a fault."""
    model, size, options = CASES[request.param]
    folder = predicting(model) if model == "v3" else checkpoint(model)
    as_on_a_gpu = {OVERLAP} if options.get("overlap") else set()
    options = {name: value for name, value in options.items() if name != "overlap"}
    submits = list(requests())
    with (
        mock.patch.object(ranks, "device_features", lambda decoder: device_features(decoder) | as_on_a_gpu),
        open_group(folder, size, enable_return_routed_experts=True, **options) as [leader, *_],
    ):
        engine = set_draft_lengths(leader.engine)
        whole = outputs_of(engine, submits)
        starts = [outputs[:2] for outputs in whole]
        again = [
            dataclasses.replace(each, generated=tokens_of(start)) for each, start in zip(submits, starts, strict=True)
        ]
        resumed = map(list.__add__, starts, outputs_of(engine, again))
        assert engine.load().accepted_tokens or not engine.speculator
        assert engine.load().preemptions or "cache_tokens" not in options
    return oracle_of(folder), [*zip(submits, whole, strict=True), *zip(submits, resumed, strict=True)]


def tokens_of(outputs):
    return [token for output in outputs for token in output.tokens]


def oracle_of(folder):
    """Returns a function from tokens to their logits, and each sparse layer's experts."""
    model, picks = tiny.oracle(folder), {}
    for name, module in model.named_modules():
        if name.endswith("mlp.experts"):
            layer = int(name.split(".")[-3])
            module.register_forward_pre_hook(lambda _, given, layer=layer: picks.update({layer: given[1]}))

    @functools.cache
    def run(*tokens):
        return model(torch.tensor([tokens])).logits[0], dict(picks)

    return run


def test_logprobs_follow_transformers_processors_only_if_that_is_asked_for(served):
    oracle, replies = served
    for submit, outputs in replies:
        sampling, reply = submit.sampling, tokens_of(outputs)
        tokens = submit.prompt + reply
        logits, _ = oracle(*tokens[:-1])
        scores = [score for output in outputs for score in output.scores or []]
        assert len(reply) == LENGTH and len(scores) == (0 if sampling.logprobs is None else LENGTH)
        assert not sampling.allowed_tokens or set(reply) <= set(ALLOWED)
        processors = LogitsProcessorList(REQUESTS[int(submit.key.request)][1])
        for at, score in enumerate(scores, len(submit.prompt)):
            expected = processors(torch.tensor([tokens[:at]]), logits[None, at - 1])[0].log_softmax(0).clamp(-9999)
            named, logprobs = zip(*score.likeliest, strict=True)
            assert named == sampling.logprob_tokens or len(set(named)) == tiny.VOCABULARY
            assert [score.logprob, *logprobs] == pytest.approx(expected[[tokens[at], *named]].tolist(), abs=1e-3)
            assert score.rank == 1 + (expected > expected[tokens[at]]).sum()


def test_a_prompts_logprobs_stay_raw_and_list_the_likeliest_tokens(served):
    oracle, replies = served
    submit, outputs = next(reply for reply in replies if reply[0].sampling.score_prompt)
    best = oracle(*submit.prompt[:-1])[0].log_softmax(1).topk(2)
    found = torch.tensor([score.likeliest for score in outputs[0].opening.scores])
    torch.testing.assert_close(found, torch.stack([best.indices, best.values], 2), atol=1e-3, rtol=0)


def test_each_position_from_the_start_on_reports_transformers_experts_once(served):
    oracle, replies = served
    for submit, outputs in replies:
        start, parts = submit.sampling.experts_from, [output.experts for output in outputs]
        if start is None:
            assert not any(parts)
            continue
        found = np.concatenate([np.frombuffer(part.data, part.dtype).reshape(part.shape) for part in parts])
        _, picks = oracle(*submit.prompt, *tokens_of(outputs)[:-1])
        expected = np.zeros((len(submit.prompt) + LENGTH - 1, *found.shape[1:]), np.uint8)
        for layer, experts in picks.items():
            expected[:, layer] = experts.sort().values
        assert picks and parts[0].start == start and np.array_equal(np.sort(found), expected[start:])


def test_the_tokens_before_the_start_may_come_from_the_cache_and_forced_ones_may_not(checkpoint, monkeypatch):
    engine = open_rank(checkpoint("v3"), enable_return_routed_experts=True).engine
    submit = Submit(Key("a", 0, 0), list(range(60)), Sampling(0, 9, experts_from=40))
    [first], [second] = outputs_of(engine, [submit]), outputs_of(engine, [submit])
    assert (first[0].opening.cached, second[0].opening.cached) == (0, 32)
    [[resumed, *_]] = outputs_of(engine, [dataclasses.replace(submit, generated=tokens_of(first)[:6], forced=3)])
    assert resumed.experts.start == 62
    assert resumed.experts.data == b"".join(output.experts.data for output in first[3:7])
    monkeypatch.setattr(routed_experts, "MAX_BYTES", 19 * engine.picks[0].nbytes)
    [[refused]] = outputs_of(engine, [submit])
    assert refused.finish == "invalid" and "up to 19 tokens" in refused.error


@pytest.mark.parametrize(
    ("model", "size", "options", "other"),
    [
        ("mistral", 1, {}, "a model without routed experts"),
        ("v3", 2, {"pipeline_parallel": 2}, "--pipeline-parallel"),
        ("v3", 2, {"tensor_parallel": 2, "data_parallel_attention": True}, "--data-parallel-attention"),
    ],
)
def test_a_group_that_cannot_report_experts_is_refused_by_name(checkpoint, model, size, options, other):
    with (
        pytest.raises(StartupError, match=f"--enable-return-routed-experts does not work with {other}"),
        open_group(checkpoint(model), size, enable_return_routed_experts=True, **options),
    ):
        pass
