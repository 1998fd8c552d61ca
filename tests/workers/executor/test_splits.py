"""Pipeline stages and data-parallel attention, against transformers and the plain path."""

import functools
import itertools
import secrets

import pytest
import tiny
import torch
from engines import flush, generate, open_rank, scored
from groups import open_group
from score_on_ranks import SEQUENCES, logits_of, score_all, through_every_tier, with_drafts

from latentserve.workers.protocol.messages import Key, Sampling, Scope, Submit
from latentserve.workers.protocol.startup import StartupError

LIMITS = {"max_num_seqs": 4, "max_num_batched_tokens": 256}
DATA = {"data_parallel_attention": True}
# The ranks, and how they are used.
SPLITS = {
    "2 stages": (2, {"pipeline_parallel": 2, "cache_tokens": 256}),
    "3 stages": (3, {"pipeline_parallel": 3, "cache_tokens": 256}),
    "2 data-parallel": (2, DATA | {"cache_tokens": 512}),
    "3 data-parallel": (3, DATA | {"cache_tokens": 768}),
}
MIXED = {
    "2 stages of 2": (4, {"pipeline_parallel": 2, "cache_tokens": 256}),
    "2 sharded stages": (4, {"pipeline_parallel": 2, "shard_cache": True, "cache_tokens": 256}),
    "2 data-parallel stages": (4, DATA | {"pipeline_parallel": 2, "cache_tokens": 512}),
}
FAMILIES = ["v2", "v2-lite", "v3", "v3-plain", "kimi", "glm", "v32", "glm5", "minicpm3", "youtu", "mistral4"]
OTHERS = ["glm5-next", "llama", "mistral", "v3-fp8", "v3-awq", "v4"]
# Deep enough for three stages.
DEEPER = {"glm5": {"num_hidden_layers": 5, "indexer_types": ["full", "shared", "full", "full", "shared"]}}
DEEPER |= {name: {"num_hidden_layers": 3} for name in ("mistral4", "v3-awq")}


@pytest.fixture(scope="module")
def deep(checkpoint, tmp_path_factory):
    write = functools.cache(lambda name: tiny.write(name, tmp_path_factory.mktemp(name), **DEEPER[name]))
    return lambda name: write(name) if name in DEEPER else checkpoint(name)


@pytest.fixture(scope="module")
def expected(deep):
    return functools.cache(lambda name: logits_of(tiny.oracle(deep(name))))


def group_of(folder, split, **options):
    size, own = (SPLITS | MIXED)[split]
    return open_group(folder, size, **LIMITS | own | options)


def covering():
    """Each model runs in stages and on data-parallel ranks, with two ranks in one split and three in the other."""
    turns = itertools.cycle([("2 stages", "3 data-parallel"), ("3 stages", "2 data-parallel")])
    for model, splits in zip(FAMILIES + OTHERS, turns, strict=False):
        yield from ((model, split) for split in splits)
    yield from (("v3-plain", split) for split in ["3 data-parallel", *MIXED])  # It has fewer heads than ranks.
    yield from (("v4", split) for split in ["2 stages of 2", "2 data-parallel stages"])  # It routes by token ID.


@pytest.mark.parametrize(("model", "split"), list(covering()))
def test_logits_match_transformers_with_uneven_and_idle_ranks(deep, expected, model, split):
    with group_of(deep(model), split, max_num_seqs=2) as [leader, *_]:
        errors = [float((logits - expected(model)).abs().max()) for logits in score_all(leader).values()]
    assert len(errors) == 3 and max(errors) < 1e-3, errors


def test_a_stage_reads_and_caches_only_its_own_layers(checkpoint, monkeypatch):
    from latentserve.workers.checkpoint.reader import Checkpoint

    read, names = Checkpoint.read, {}

    def noting(source, name, *cuts):
        names.setdefault(source, set()).add(".".join(name.split(".")[:3]))
        return read(source, name, *cuts)

    monkeypatch.setattr(Checkpoint, "read", noting)
    with group_of(checkpoint("v3"), "3 stages") as group:
        assert [len(rank.runner.cache.buffers["kv"].rows) for rank in group] == [1, 1, 1]
        assert group[0].facts.stages == ((0, 0), (1, 1), (2, 2))
    assert sorted(map(sorted, names.values())) == [
        ["lm_head.weight", "model.layers.2", "model.norm.weight"],
        ["model.embed_tokens.weight", "model.layers.0"],
        ["model.layers.1"],
    ]


@pytest.mark.parametrize(
    ("model", "split"),
    [("glm5", "3 stages"), ("llama", "2 stages of 2"), ("glm5", "2 data-parallel"), ("v3", "2 data-parallel stages")],
)
def test_pages_come_back_from_any_splits_spill_and_from_an_edit(deep, expected, tmp_path, model, split):
    lone = open_rank(deep(model), spill_dir=str(tmp_path)).engine
    scored(lone, SEQUENCES[0], scope=Scope("earlier"))
    flush(lone)
    with group_of(deep(model), split, spill_dir=str(tmp_path)) as [leader, *_]:
        found = through_every_tier(leader)
        scored(leader.engine, SEQUENCES[0], scope=Scope(salt := secrets.token_hex()))
        flush(leader.engine)
    found["written"] = scored(open_rank(deep(model), spill_dir=str(tmp_path)).engine, SEQUENCES[0], scope=Scope(salt))
    cached = {tier: count for tier, (count, _) in found.items()}
    assert cached == {"earlier": 144, "cold": 0, "cached": 144, "spilled": 144, "edited": 139, "written": 144}
    for _, logprobs in found.values():
        assert (torch.tensor(logprobs[0]) - expected(model)[149].log_softmax(-1)).abs().max() < 1e-3


@pytest.fixture(scope="module")
def plain_replies(predicting):
    return with_drafts(open_rank(predicting("v3"), **LIMITS))[0]


@pytest.mark.parametrize("drafter", ["ngram", "mtp", "model"])
@pytest.mark.parametrize("split", ["3 stages", "2 data-parallel"])
def test_drafts_are_accepted_and_change_no_reply(predicting, draft_model, plain_replies, split, drafter):
    speculate = str(draft_model) if drafter == "model" else drafter
    with group_of(predicting("v3"), split, speculate=speculate, cache_tokens=288) as [leader, *_]:
        replies, preemptions, drafted, accepted = with_drafts(leader)
    assert replies == plain_replies and preemptions > 0
    assert 0 < accepted < drafted and (drafter == "ngram" or accepted > 50)


def test_n_data_parallel_ranks_hold_n_times_the_tokens(checkpoint):
    submits = [Submit(Key(str(n), 0, 0), [n] * 200, Sampling(n, 8)) for n in range(3)]
    with group_of(checkpoint("v3"), "3 data-parallel") as group:
        engine = group[0].engine
        assert {rank.runner.cache.buffers["kv"].rows.shape[1] for rank in group} == {16}
        assert (group[0].facts.cache_tokens, group[0].facts.longest) == (768, 256)
        engine.handle(submits)
        while not all(sequence.generated for sequence in engine.scheduler.sequences.values()):
            engine.step()
        assert sorted(sequence.rank for sequence in engine.scheduler.running.values()) == [0, 1, 2]


def test_a_stage_that_fails_stops_every_other_with_its_reason(checkpoint, monkeypatch):
    def fail(*_):
        raise MemoryError("It has run out")

    with pytest.raises(MemoryError), group_of(checkpoint("v3"), "3 stages") as group:
        monkeypatch.setattr(group[2].runner, "run", fail)
        with pytest.raises(RuntimeError, match="Rank 1 stopped: Rank 2 stopped: It has run out"):
            generate(group[0].engine, [Submit(Key("", 0, 0), [1, 2], Sampling(0, 2))])


@pytest.mark.parametrize(
    ("model", "size", "options", "message"),
    [
        ("v3", 4, {"pipeline_parallel": 4}, "--pipeline-parallel is 4, but the model has 3 layers"),
        ("glm5", 3, {"pipeline_parallel": 3}, "has 2 layers that a stage can begin with"),
        ("v3", 2, DATA | {"shard_cache": True}, "--shard-cache does not work with --data-parallel-attention"),
    ],
)
def test_what_cannot_be_combined_is_refused_by_name(checkpoint, model, size, options, message):
    with pytest.raises(StartupError, match=message), open_group(checkpoint(model), size, **options):
        pass
