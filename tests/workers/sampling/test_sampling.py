"""Filters and penalties against transformers' own processors, and draws against their distribution."""

import math
import random
from collections import Counter

import pytest
import torch
import transformers as hf

from latentserve.kernels.choose import choose
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.sampling.processors import LogitProcessor, process_logits
from latentserve.workers.sampling.sampler import Draw, Sampler, sample

# In the order in which `generate` applies them.
PROCESSORS = {
    "temperature": (hf.TemperatureLogitsWarper, [0.3, 1.7]),
    "top_k": (hf.TopKLogitsWarper, [1, 7, 5000]),
    "top_p": (hf.TopPLogitsWarper, [0.0, 0.3, 0.95]),
    "min_p": (hf.MinPLogitsWarper, [0.01, 0.4, 1.0]),
    "typical_p": (hf.TypicalLogitsWarper, [0.05, 0.6]),
    "epsilon_cutoff": (hf.EpsilonLogitsWarper, [0.002, 0.9]),
    "eta_cutoff": (hf.EtaLogitsWarper, [0.002, 0.5]),
}


@pytest.fixture(scope="module", params=["reference", "cpu"])
def kernels(request):
    return choose(request.param, torch.device("cpu"), torch.float32, 2)


def processed(row, values):
    for name in filter(values.__contains__, PROCESSORS):
        row = PROCESSORS[name][0](values[name])(None, row[None])[0]
    return row


def test_each_row_of_a_batch_gets_what_transformers_gives_for_its_own_values(kernels):
    rng = random.Random(0)
    cases = [{name: value} for name, (_, values) in PROCESSORS.items() for value in values]
    cases += [{name: rng.choice(PROCESSORS[name][1]) for name in rng.sample(list(PROCESSORS), 3)} for _ in range(80)]
    logits = torch.randn(len(cases), 500, generator=torch.Generator().manual_seed(0)) * 2
    found = Sampler(kernels, [Sampling(0, 1, **values) for values in cases], [0] * len(cases)).apply_filters(logits)
    torch.testing.assert_close(found, torch.stack(list(map(processed, logits, cases))))


@pytest.mark.parametrize("vary", ["seed", "choice", "position"])
def test_draws_follow_their_distribution(kernels, vary):
    logits, values, count = torch.linspace(-3, 1, 12), {"temperature": 1.4, "top_k": 10}, 20000
    numbers = [{"seed": 0, "choice": 0, "position": 0} | {vary: number} for number in range(count)]
    draws = [Draw(Sampling(each["seed"], 1, **values), each["choice"], each["position"]) for each in numbers]
    seen = Counter(sample(kernels, logits.repeat(count, 1), draws).tolist())
    expected = (processed(logits, values).softmax(-1) * count).tolist()
    assert set(seen) == set(range(2, 12))
    assert sum((seen[token] - expected[token]) ** 2 / expected[token] for token in seen) < 27.9  # Chi squared, 0.1%.


def steered(logits, prompt, generated, **values):
    """The same, whether the tokens came with the request or one at a time."""
    submit = Submit(Key("a", 0, 0), prompt, Sampling(0, 99, **values))
    rebuilt, live = LogitProcessor(Submit(submit.key, prompt, submit.sampling, generated)), LogitProcessor(submit)
    for token in generated:
        live.advance([token])
    process_logits(rows := logits.repeat(3, 1), {0: rebuilt, 2: live})
    assert rows[0].equal(rows[2]) and rows[1].equal(logits)
    return rows[0]


def test_the_repetition_penalty_is_transformers():
    logits = torch.linspace(-2, 2, 11)
    expected = hf.RepetitionPenaltyLogitsProcessor(1.3)(torch.tensor([[1, 9, 9, 2, 8, 8]]), logits[None])[0]
    torch.testing.assert_close(steered(logits, [1, 9, 9], [2, 8, 8], repetition_penalty=1.3), expected)


def test_presence_and_frequency_count_generated_tokens_alone_and_a_bias_adds():
    values = {"presence_penalty": 0.5, "frequency_penalty": 0.25, "logit_bias": ((3, 7.0), (2, 1.0))}
    assert steered(torch.zeros(5), [0, 1], [1, 2, 2], **values).tolist() == [0, -0.75, 0, 7, 0]


def test_stop_tokens_are_shut_until_min_tokens():
    values = {"min_tokens": 2, "stop_tokens": frozenset([1, 9])}
    assert steered(torch.zeros(10), [0], [4], **values).tolist() == [0, -math.inf, *[0] * 7, -math.inf]
    assert steered(torch.zeros(10), [0], [4, 4], **values).tolist() == [0] * 10
