import dataclasses
import gc
import random
from unittest import mock

import pytest
import tiny
import torch
from engines import generate, open_rank, outputs_of

from latentserve.workers.protocol.messages import Abort, Clear, Key, Sampling, Scope, Submit

WORDS = {"grammar": "start: /([a-f]{3} ){30}/", "stop_tokens": frozenset([1])}
KINDS = [{}, {"top_p": 0.7}, {"frequency_penalty": 1.0, "repetition_penalty": 1.2}, WORDS]


def requests(count):
    rng = random.Random(1)
    return [
        Submit(
            Key(str(number), 0, 0),
            rng.choices(range(tiny.VOCABULARY), k=rng.randint(1, 40)),
            Sampling(number, rng.randint(1, 110), temperature=rng.choice([0, 0.8, 1]), **KINDS[number % len(KINDS)]),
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


@pytest.mark.parametrize("kind", KINDS)
def test_submitting_again_with_the_tokens_so_far_continues_the_same_draws(checkpoint, kind):
    engine, first = open_rank(checkpoint("v2")).engine, Submit(Key("a", 0, 0), [5, 6, 7], Sampling(3, 30, **kind))
    [whole] = generate(engine, [first])
    assert generate(engine, [dataclasses.replace(first, generated=whole[:11])]) == [whole[11:]]


def test_a_serving_ranks_collections_pass_over_what_it_loaded(checkpoint):
    rank = open_rank(checkpoint("v3"))
    rank.engine.inbox.put([])
    try:
        with pytest.raises(ZeroDivisionError):
            rank.serve(lambda report: 1 / 0)
        assert not any(each is rank.runner.decoder for each in gc.get_objects())
    finally:
        gc.unfreeze()
    assert any(each is rank.runner.decoder for each in gc.get_objects())


def test_bfloat16_stays_close_to_float32(checkpoint):
    prompt = [504, 3575, 282, 4649, 314]  # "The capital of France is"
    submit = Submit(Key("a", 0, 0), prompt, Sampling(0, 2, temperature=0))
    expected = tiny.greedy(tiny.oracle(checkpoint("demo")), prompt, 2)
    for kernels in ("cpu", "reference"):
        engine = open_rank(checkpoint("demo"), dtype="bfloat16", kernels=kernels, cache_tokens=64).engine
        assert generate(engine, [submit]) == [expected]


def test_clear_frees_every_page(checkpoint):
    engine = open_rank(checkpoint("v3"), cache_tokens=256).engine
    engine.handle(requests(20))
    engine.step()
    assert engine.scheduler.load().cache_tokens_in_use > 0
    engine.handle([Clear()])
    assert (engine.busy, engine.scheduler.load().cache_tokens_in_use) == (False, 0)


def test_choices_share_their_prompts_pages_and_draw_apart(checkpoint):
    engine = open_rank(checkpoint("v3"), cache_tokens=512).engine
    choices = [Submit(Key("a", choice, 0), list(range(170)), Sampling(1, 5)) for choice in range(6)]
    engine.handle(choices)
    engine.step()
    assert engine.scheduler.load().cache_tokens_in_use == 160 + 6 * 16
    engine.handle([Abort(choice.key) for choice in choices])
    alone = [generate(engine, [dataclasses.replace(choice, scope=Scope(str(choice.key)))])[0] for choice in choices]
    assert generate(engine, choices) == alone and len(set(map(tuple, alone))) == 6


@pytest.mark.parametrize("overlap", [False, True])
def test_scores_of_a_chunked_prompt_and_its_reply_are_transformers_before_any_steering(checkpoint, overlap):
    engine, prompt = open_rank(checkpoint("v3"), max_num_batched_tokens=400).engine, list(range(300)) * 2
    engine.overlap, wanted = overlap, Sampling(0, 4, temperature=2, logit_bias=((5, 3),), logprobs=3, score_prompt=True)
    generate(engine, [Submit(Key("cached", 0, 0), prompt, Sampling(0, 1))])
    *_, outputs = outputs_of(engine, [*requests(3), Submit(Key("a", 0, 0), prompt, wanted)])
    tokens = torch.tensor(prompt + [output.tokens[0] for output in outputs])
    expected = tiny.oracle(checkpoint("v3"))(tokens[None, :-1]).logits[0].log_softmax(-1).detach()
    scores = outputs[0].opening.scores + [output.scores[0] for output in outputs]
    assert [score.logprob for score in scores] == pytest.approx(expected[range(603), tokens[1:]].tolist(), abs=1e-3)
    assert [token for token, _ in scores[-1].likeliest] == expected[-1].topk(3).indices.tolist()
    ranks = expected.argsort(descending=True).argsort()[range(20), tokens[1:21]] + 1
    assert [score.rank for score in scores[:20]] == ranks.tolist()


def test_a_grammar_that_does_not_compile_fails_its_own_request_alone(checkpoint):
    bad = Submit(Key("bad", 0, 0), [1], Sampling(0, 5, grammar="start: nothing"))
    [[refused], served] = outputs_of(open_rank(checkpoint("v3")).engine, [bad, *requests(1)])
    assert (refused.finish, served[-1].finish) == ("invalid", "length")


def test_a_lack_of_memory_while_a_request_is_prepared_is_not_its_fault(checkpoint):
    engine = open_rank(checkpoint("v3")).engine
    with mock.patch.object(engine.intake.grammars, "matcher", side_effect=MemoryError):
        [[failed]] = outputs_of(engine, [Submit(Key("a", 0, 0), [1], Sampling(0, 5, grammar='start: "a"'))])
    assert failed.finish == "failed"


def test_a_reply_does_not_resume_on_other_weights(checkpoint):
    first, second = (open_rank(checkpoint(name)).engine for name in ("v3", "v2"))
    [[output, *_]] = outputs_of(first, [submit := Submit(Key("a", 0, 0), [5], Sampling(0, 3))])
    again = dataclasses.replace(submit, generated=output.tokens, weights=output.opening.weights)
    assert [outputs_of(engine, [again])[0][-1].finish for engine in (first, second)] == ["length", "error"]
