import dataclasses
import random

import pytest
import tiny
from engines import generate, open_rank

from latentserve.workers.messages import Clear, Key, Sampling, Submit


def requests(count):
    rng = random.Random(1)
    return [
        Submit(
            Key(str(number), 0, 0),
            rng.choices(range(tiny.VOCABULARY), k=rng.randint(1, 40)),
            Sampling(number, rng.randint(1, 110), temperature=rng.choice([0, 0.8, 1]), top_p=rng.choice([1, 0.7])),
        )
        for number in range(count)
    ]


@pytest.mark.parametrize("overlap", [False, True])
def test_a_crowded_engine_gives_each_request_what_it_gets_alone(checkpoint, overlap):
    engine = open_rank(checkpoint("v3"), cache_tokens=256, max_num_batched_tokens=24).engine
    alone = [generate(engine, [submit])[0] for submit in requests(12)]
    engine.overlap = overlap
    assert generate(engine, requests(12)) == alone
    assert engine.scheduler.preemptions > 0


def test_submitting_again_with_the_tokens_so_far_continues_the_same_draws(checkpoint):
    engine, first = open_rank(checkpoint("v2")).engine, Submit(Key("a", 0, 0), [5, 6, 7], Sampling(3, 30))
    [whole] = generate(engine, [first])
    assert generate(engine, [dataclasses.replace(first, generated=whole[:11])]) == [whole[11:]]


def test_bfloat16_stays_close_to_float32(checkpoint):
    prompt = [504, 3575, 282, 4649, 314]  # "The capital of France is"
    submit = Submit(Key("a", 0, 0), prompt, Sampling(0, 2, temperature=0))
    expected = tiny.greedy(tiny.oracle(checkpoint("demo")), prompt, 2)
    for kernels in ("cpu", "reference"):
        engine = open_rank(checkpoint("demo"), dtype="bfloat16", kernels=kernels, cache_tokens=64).engine
        assert generate(engine, [submit]) == [expected]


def test_clear_frees_every_page(checkpoint):
    engine = open_rank(checkpoint("v3"), cache_tokens=256).engine
    engine.obey(requests(20))
    engine.step()
    assert engine.scheduler.load().cache_tokens_in_use > 0
    engine.obey([Clear()])
    assert (engine.busy, engine.scheduler.load().cache_tokens_in_use) == (False, 0)
