"""What the n-gram and the draft model guess, and which draft models are refused."""

import random

import pytest
import tiny
import torch
from engines import generate, open_rank, outputs_of, set_draft_lengths
from speculating import drafts_of

from latentserve.workers.engine.speculation.lookup import Lookup
from latentserve.workers.engine.speculation.odds import Odds
from latentserve.workers.engine.speculation.speculator import SEARCHED
from latentserve.workers.protocol.messages import Key, Sampling, Submit
from latentserve.workers.protocol.startup import StartupError

PROMPT = random.Random(0).choices(range(3, 300), k=50)
LIMITS = {"cache_tokens": 512, "max_num_seqs": 2, "max_num_batched_tokens": 32}


def own_guess(tokens, room=4):
    return Lookup(tokens, tokens, Odds()).guess(room, may_search=True).tokens


def test_the_longest_match_wins_and_of_equals_the_latest():
    assert own_guess([1, 2, 3, 10, 11, 12, 13, 9, 3, 20, 1, 2, 3]) == [10, 11, 12, 13]
    assert own_guess([2, 3, 10, 2, 3, 20, 21, 22, 2, 3]) == [20, 21, 22, 2]
    assert own_guess([1, 2, 3]) == []


def test_a_repetition_goes_on_past_the_end_and_any_token_id_can_be_found():
    assert own_guess([0, 55296, 200000, 0, 55296], 5) == [200000, 0, 55296, 200000, 0]


def test_a_prediction_is_found_again_after_a_change_an_insertion_and_a_deletion():
    prediction, tokens = list(range(100, 140)), []
    lookup = Lookup(prediction, tokens, Odds(), place=0)
    edits = [([], 100), ([100, 101, 7], 103), ([103, 8, 8, 8, 104], 105), ([105, 130], 131), ([138], 139)]
    for written, following in edits:
        tokens += written
        assert lookup.guess(5, may_search=True).tokens[0] == following
    tokens += [139, 5]
    assert lookup.guess(5, may_search=True).tokens == []


@pytest.mark.parametrize("speculate", ["ngram", "mtp"])
def test_a_right_prediction_is_accepted_and_a_wrong_one_rejected(predicting, speculate):
    engine = set_draft_lengths(open_rank(predicting("v3"), speculate=speculate, **LIMITS).engine, [7])
    [reply] = generate(engine, [Submit(Key("a", 0, 0), PROMPT, Sampling(0, 41))])
    counts = []
    for prediction in (reply, [token % 299 + 1 for token in reply]):
        submit = Submit(Key("a", 0, 0), PROMPT, Sampling(0, 41, prediction=tuple(prediction)))
        [outputs] = outputs_of(engine, [submit])
        assert [token for output in outputs for token in output.tokens] == reply
        predicted = [output.drafts for output in outputs if output.drafts and output.drafts.predicted]
        counts.append((sum(each.drafted for each in predicted), sum(each.accepted for each in predicted)))
    assert counts[0] == (35, 35)  # Five steps of seven drafts and one draw, after the first token.
    assert counts[1][0] > 10 * counts[1][1]


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"temperature": 1.2, "top_k": 30}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("overlap", [False, True])
def test_a_model_that_drafts_for_itself_is_always_right(checkpoint, fields, overlap):
    """So it draws with the same noise, and its cache is whole: after a late start, and on a prefix that it has seen."""
    folder = checkpoint("qwen3")
    engine = set_draft_lengths(open_rank(folder, speculate=str(folder), **LIMITS).engine, [0, 0, 1, 4])
    engine.overlap = overlap
    for request in "ab":
        generate(engine, [Submit(Key(request, choice, 0), PROMPT, Sampling(5, 50, **fields)) for choice in (0, 1)])
    assert engine.speculator.accepted == engine.speculator.drafted > 50


@pytest.mark.parametrize("overlap", [False, True])
def test_a_draft_models_guesses_are_its_greedy_tokens_in_transformers(predicting, draft_model, overlap):
    engine = set_draft_lengths(open_rank(predicting("v3"), speculate=str(draft_model), **LIMITS).engine, [0, 3, 3])
    engine.overlap = overlap
    reply, guesses = drafts_of(engine, Submit(Key("a", 0, 0), PROMPT, Sampling(0, 40, temperature=0)))
    oracle = tiny.oracle(draft_model)
    assert len(guesses) > 4
    assert all(drafts == tiny.greedy(oracle, (PROMPT + reply)[:known], len(drafts)) for known, drafts in guesses)


def test_another_vocabulary_is_refused(checkpoint, tmp_path):
    with pytest.raises(StartupError, match="another vocabulary: 49,152 tokens, where the served model has 300"):
        open_rank(checkpoint("v3"), speculate=str(checkpoint("demo")))
    text = (tiny.write("llama", tmp_path) / "tokenizer.json").read_text()
    swapped = text.replace('"a":', '"swap":').replace('"b":', '"a":').replace('"swap":', '"b":')
    (tmp_path / "tokenizer.json").write_text(swapped)
    with pytest.raises(StartupError, match=r"another vocabulary: its token \d+ is 'b', and the served model's is 'a'"):
        open_rank(checkpoint("v3"), speculate=str(tmp_path))


def test_a_mistyped_keyword_is_told_the_keywords(checkpoint):
    with pytest.raises(StartupError, match="--speculate is not off, auto, ngram or mtp, so it names a model"):
        open_rank(checkpoint("v3"), speculate="eagle")


def test_a_draft_model_with_more_padding_drafts_only_the_served_models_tokens(checkpoint, tmp_path):
    model = tiny.random_model("llama", vocab_size=400)
    with torch.no_grad():
        model.lm_head.weight[300:] *= 10
    model.save_pretrained(tmp_path)
    tiny.byte_tokenizer().save_pretrained(tmp_path)
    engine = set_draft_lengths(open_rank(checkpoint("v3"), speculate=str(tmp_path), **LIMITS).engine, [2])
    generate(engine, [Submit(Key("a", 0, 0), PROMPT, Sampling(0, 30, temperature=1000.0))])
    assert engine.speculator.accepted > 10  # At this temperature, the noise decides.


def test_long_predictions_take_turns_to_be_searched(checkpoint, monkeypatch):
    """Or one request's choices would stall every stream, at each step."""
    engine = set_draft_lengths(
        open_rank(checkpoint("v3"), speculate="ngram", cache_tokens=512, max_num_seqs=8).engine, [0]
    )
    sampling = Sampling(0, 9, prediction=(7,) * SEARCHED)
    searched = []
    monkeypatch.setattr(Lookup, "_search", lambda lookup: searched.append(len(lookup.source)))
    generate(engine, [Submit(Key("a", choice, 0), PROMPT[:4], sampling) for choice in range(8)])
    assert 0 < sum(searched) <= 8 * SEARCHED  # Eight steps of decodes.


def test_no_pass_asks_for_more_logits_than_the_warm_up_left_memory_for(predicting, draft_model):
    rank = open_rank(predicting("v3"), speculate=str(draft_model), cache_tokens=4096, max_num_seqs=100)
    rows = []
    run = rank.runner.drafter.run
    rank.runner.drafter.run = lambda layout, ids: rows.append(len(layout.logit_rows)) or run(layout, ids)
    submits = [Submit(Key("a", choice, 0), PROMPT[:2], Sampling(0, 4)) for choice in range(100)]
    generate(set_draft_lengths(rank.engine, [1]), submits)
    assert 0 < max(rows) <= 256
