"""Prefix reuse on models with a fixed state, where other servers have corrupted replies. Unused memory holds NaN."""

import functools
import itertools
import random

import pytest
import tiny
import torch
from engines import flush, open_rank, outputs_of, set_draft_lengths
from groups import open_group
from safetensors.torch import load_file, save_file

from latentserve.workers.kv_cache.spec import Store
from latentserve.workers.protocol.messages import Key, Prefix, Refusal, Sampling, Scope, Submit
from latentserve.workers.protocol.startup import StartupError

MODELS = ["kimi-linear", "glm5-next", "v4"]  # The second also pools its indexer's keys, and the third its rows.
# Eight layers at ratio 128 share a buffer of pages, and the ninth begins another.
WIDE_POOLS = {"num_hidden_layers": 10, "compress_ratios": [128, 4, *[128] * 8], "mlp_layer_types": ["moe"] * 10}
WIDE_POOLS |= {"n_routed_experts": 3}
wide_pools = pytest.mark.parametrize("model", ["wide pools"])
LIMITS = {"cache_tokens": 1024, "max_num_seqs": 4, "max_num_batched_tokens": 90}
NUMBERS = itertools.count()


def text(seed, length):
    return random.Random(seed).choices(range(3, tiny.VOCABULARY), k=length)


def poison_free_memory(engine):
    """From now on, fill every page and state that holds nothing with NaN before each plan."""
    scheduler, plan = engine.scheduler, engine.scheduler.plan

    def poison():
        for store, [pool] in {Store.PAGES: scheduler.pools, Store.STATES: scheduler.state_pools}.items():
            for runner in engine.executor.runner.runners:
                for buffer in runner.stores[store].buffers.values():
                    buffer.rows[:, list(pool.empty)] = torch.nan

    def poison_and_plan():
        poison()
        return plan()

    poison()
    scheduler.plan = poison_and_plan


class Served:
    """An engine whose every reply is checked against one pass of transformers."""

    def __init__(self, engine, oracle):
        self.engine, self.oracle = engine, oracle
        self.replies = []

    def reused(self, *prompts, count=6, **sampling):
        """Run the prompts together, and return how many tokens each one reused."""
        sampling = Sampling(0, count, temperature=0, logprobs=tiny.VOCABULARY, **sampling)
        results = outputs_of(self.engine, [Submit(Key(str(next(NUMBERS)), 0, 0), each, sampling) for each in prompts])
        self.replies = [[token for output in outputs for token in output.tokens] for outputs in results]
        for prompt, reply, outputs in zip(prompts, self.replies, results, strict=True):
            found = [[value for _, value in sorted(score.likeliest)] for output in outputs for score in output.scores]
            expected = logprobs_of(self.oracle, prompt + reply)[-count:]
            torch.testing.assert_close(torch.tensor(found), expected, atol=1e-3, rtol=0)
        return [outputs[0].opening.cached for outputs in results]


@torch.inference_mode()
def logprobs_of(oracle, tokens):
    return oracle(torch.tensor([tokens[:-1]]), use_cache=False).logits[0].log_softmax(-1)


@pytest.fixture(scope="module")
def checkpoint(checkpoint, tmp_path_factory):
    wide = tiny.write("v4", tmp_path_factory.mktemp("wide"), **WIDE_POOLS)
    return lambda model: wide if model == "wide pools" else checkpoint(model)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    return functools.cache(lambda model: tiny.oracle(checkpoint(model)))


@pytest.fixture(params=MODELS)
def model(request):
    return request.param


@pytest.fixture
def serve(checkpoint, oracle, model, monkeypatch):
    def start(states=12, **options):
        monkeypatch.setattr("latentserve.workers.executor.memory.wanted_states", lambda _: states)
        engine = set_draft_lengths(open_rank(checkpoint(model), **LIMITS | options).engine, (5, 3, 5, 1))
        poison_free_memory(engine)
        return Served(engine, oracle(model))

    return start


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_prompts_a_b_a_miss_miss_hit(serve, kernels):
    served = serve(kernels=kernels)
    assert [served.reused(text(seed, 100)) for seed in "aba"] == [[0], [0], [80]]


def test_cold_prefills_of_one_prefix_at_once_compute_it_once(serve):
    assert serve().reused(*[text("shared", 97) + text(end, 5) for end in range(4)]) == [0, 80, 80, 80]


def test_states_and_pages_that_are_evicted_or_preempted_leave_nothing_to_the_next_sequence(serve):
    served = serve(states=4, cache_tokens=208)
    served.reused(*[text(seed % 3, 41 + seed) for seed in range(5)], count=40)
    assert served.engine.scheduler.preemptions and served.engine.scheduler.max_sequences == 3


def test_prompts_that_part_inside_a_pool_share_none_of_it(serve):
    """The first reply leaves a snapshot at 58, two tokens into a pool. The others part there, or just before."""
    served = serve()
    served.reused(prompt := text("shared", 53))
    history = prompt + served.replies[0]
    prompts = [[*history[:length], end, *text(end, 8)] for end, length in enumerate([58, 58, 57])]
    assert served.reused(*prompts) == [58, 58, 32]


@pytest.mark.parametrize("kernels", ["reference", "cpu"])
def test_chunks_and_rejected_drafts_cross_pools_and_a_hit_resumes_after_them(serve, kernels):
    served, prompt = serve(kernels=kernels, speculate="ngram", max_num_batched_tokens=7), text("a", 45)
    served.reused(prompt, count=30)
    [reply] = served.replies
    prediction = tuple(token + (place % 7 == 6) for place, token in enumerate(reply))
    for count in (30, 27):
        served.reused(prompt, count=count, prediction=prediction)
        assert served.reused([*prompt, *reply[:count], 5]) == [44 + count]
    assert served.engine.speculator.drafted - 5 > served.engine.speculator.accepted > 20


@pytest.mark.parametrize("speculate", ["off", "ngram"])
def test_the_second_turn_of_a_300_token_conversation_reuses_the_first(serve, speculate):
    """One client sends the reply back as it was, and the other drops its reasoning."""
    served = serve(speculate=speculate)
    served.reused(prompt := text("a", 280), count=20)
    [reply] = served.replies
    assert served.reused(prompt + reply + text("b", 9), prompt[:-2] + reply[12:] + text("b", 9)) == [299, 272]


def test_after_a_hit_the_mtp_layer_drafts_about_as_well_as_in_a_cold_run(predicting, tmp_path):
    """The hits are on a prompt's snapshot, on a reply's inside a page, and from the spill, which lacks that layer."""
    folder, prompt, accepted = predicting("glm5-next"), text("a", 70), []
    oracle = tiny.oracle(folder)

    def start():
        engine = open_rank(folder, speculate="mtp", spill_dir=str(tmp_path), **LIMITS).engine
        poison_free_memory(set_draft_lengths(engine, [2]))
        return Served(engine, oracle)

    def reused(served, prompt):
        [count] = served.reused(prompt, count=25)
        accepted.append(served.engine.speculator.accepted)
        served.engine.speculator.accepted = 0
        flush(served.engine)
        return count

    served = start()
    assert [reused(served, prompt), reused(served, prompt), reused(served, prompt + served.replies[0])] == [0, 48, 94]
    assert reused(start(), prompt) == 48
    assert min(accepted) > accepted[0] / 2 > 2


def test_a_restart_restores_every_buffer_into_poisoned_memory(serve, tmp_path):
    for reused in (0, 80):
        served = serve(spill_dir=str(tmp_path))
        assert served.reused(text("a", 100)) == [reused]
        flush(served.engine)


def test_a_snapshot_that_was_evicted_comes_back_from_the_spill(serve, tmp_path):
    served, counts = serve(states=2, spill_dir=str(tmp_path)), []
    for seed in "aba":
        counts += served.reused(text(seed, 60))
        flush(served.engine)
    assert counts == [0, 0, 48]


def test_a_snapshot_that_one_split_spilled_serves_any_other(checkpoint, oracle, model, tmp_path):
    splits = [{"tensor_parallel": 2}, {"pipeline_parallel": 2}, {"tensor_parallel": 2, "data_parallel_attention": True}]
    splits += [{"tensor_parallel": 2, "shard_cache": True}] * (model == "kimi-linear")
    for number, split in enumerate(splits):
        with open_group(checkpoint(model), 2, spill_dir=str(tmp_path), **LIMITS | split) as [leader, _]:
            served = Served(leader.engine, oracle(model))
            assert served.reused(text("a", 60 + 48 * number)) == [48 * number]
            flush(leader.engine)


@wide_pools
def test_prompts_that_part_inside_a_pool_of_128_share_none_of_it(serve):
    """A pool's row reaches the pages while the next pool fills, so the prompts part there too."""
    served, prompt = serve(max_num_batched_tokens=300), text("a", 200)
    served.reused(prompt)
    assert served.reused(prompt[:195] + text("b", 200), prompt[:195] + text("c", 70)) == [192, 192]
    assert served.reused(prompt[:130] + text("d", 135), prompt[:130] + text("e", 135)) == [0, 128]


@wide_pools
@pytest.mark.parametrize("edge", [pytest.param(128, marks=pytest.mark.slow), 256])
def test_rejected_drafts_cross_the_edge_of_a_pool_of_128_and_hits_resume_around_it(serve, edge):
    served, prompt = serve(speculate="ngram"), text("a", edge - 4)
    served.reused(prompt, count=24)
    [reply] = served.replies
    for count, wrong in (4, 1), (5, 3), (6, 4), (24, 18):
        prediction = tuple(token + (place == wrong) for place, token in enumerate(reply))
        served.reused(prompt, count=count, prediction=prediction)
        assert served.reused([*prompt, *reply[:count], 5]) == [len(prompt) + count - 1]
    assert served.engine.speculator.drafted > served.engine.speculator.accepted > 10


@wide_pools
def test_preempted_sequences_find_their_pools_of_128_again(serve):
    served = serve(states=4, cache_tokens=512)
    served.reused(text("a", 235), text("b", 230), count=40)
    assert served.engine.scheduler.preemptions


@pytest.mark.slow
@wide_pools
def test_spilled_pools_of_128_serve_any_split_with_the_same_stages(checkpoint, oracle, model, tmp_path):
    """Each stage has its own buffers, so other stages would find other layers' rows in a page."""
    stages, tensors = {"pipeline_parallel": 2}, {"tensor_parallel": 2}
    starts = [(stages, 220, 0), (stages, 270, 208), (tensors | {"data_parallel_attention": True}, 300, 0)]
    for split, length, reused in [*starts, (tensors, 390, 288)]:
        with open_group(checkpoint(model), 2, spill_dir=str(tmp_path), **LIMITS | split) as [leader, _]:
            assert Served(leader.engine, oracle(model)).reused(text("a", length)) == [reused]
            flush(leader.engine)


def test_pages_and_snapshots_together_stay_under_the_spills_cap(checkpoint, tmp_path):
    engine = open_rank(checkpoint("kimi-linear"), spill_dir=str(tmp_path), spill_gb=8e-4, **LIMITS).engine
    sizes = []
    for seed in range(16):
        outputs_of(engine, [Submit(Key(str(seed), 0, 0), text(seed, 250), Sampling(0, 1))])
        flush(engine)
        sizes.append(sum(path.stat().st_size for path in tmp_path.iterdir()))
    assert 6e5 < max(sizes) <= 8e5


def test_cache_edits_and_a_hybrid_draft_model_are_refused_by_name(checkpoint):
    rank = open_rank(checkpoint("kimi-linear"), **LIMITS)
    with pytest.raises(Refusal, match="cannot be read or edited"):
        rank.editor.retrieve(Prefix(Scope(), text("a", 40)), 0)
    with pytest.raises(StartupError, match="--speculate does not work with a draft model whose layers keep a state"):
        open_rank(checkpoint("v3"), speculate=str(checkpoint("kimi-linear")))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_4096_decodes_do_not_drift_from_one_pass(tmp_path, dtype):
    """These decays keep a token for about a thousand steps, and would be 1 if they were rounded to bf16."""
    folder = tiny.write("kimi-linear", tmp_path, max_position_embeddings=4200, first_k_dense_replace=4)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: each - 7 for name, each in tensors.items() if "dt_bias" in name}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    assert_no_drift(folder, dtype)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_4096_decodes_of_compressed_attention_do_not_drift_from_one_pass(tmp_path, dtype):
    """The indexer chooses every row, since among millions of scores a few tie."""
    layers = {"num_hidden_layers": 2, "compress_ratios": [128, 4], "mlp_layer_types": ["hash_moe"] * 2}
    indexer = {"index_topk": 1024, "index_n_heads": 1}
    assert_no_drift(tiny.write("v4", tmp_path, max_position_embeddings=4200, **layers, **indexer), dtype)


def assert_no_drift(folder, dtype):
    submit = Submit(Key("long", 0, 0), [0], Sampling(0, 4096, logprobs=0))
    [outputs] = outputs_of(open_rank(folder, dtype=dtype, max_num_seqs=1).engine, [submit])
    reply = [output.tokens[0] for output in outputs]
    expected = logprobs_of(tiny.oracle(folder), [0, *reply])[range(4096), reply]
    errors = (torch.tensor([output.scores[0].logprob for output in outputs]) - expected).abs()
    assert errors.max() < 1e-3 if dtype == "float32" else errors[-512:].mean() < 1.5 * errors[:512].mean()
