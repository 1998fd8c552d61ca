"""With overlap, drafts stay on the device: in graphs, beside prefill, and with no wait for a drafter's pass."""

import itertools
import random

import pytest
import shapes
import torch
import torch.distributed as dist
from device_watch import watched
from engines import generate, open_rank, set_draft_lengths
from speculating import drafts_of
from stand_in_graphs import stand_in_for_graphs

from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.transfer import Fence
from latentserve.workers.distributed.broadcast import StepBroadcast
from latentserve.workers.engine.engine import Engine
from latentserve.workers.engine.scheduler import Scheduler
from latentserve.workers.engine.speculation.loading import DraftModel, load_drafter, open_speculator
from latentserve.workers.executor.drafting import open_runner
from latentserve.workers.executor.executor import LocalExecutor
from latentserve.workers.kv_cache.pages import PagePool
from latentserve.workers.protocol.messages import Abort, Key, Sampling, Submit
from latentserve.workers.protocol.startup import Options

META = torch.device("meta")
SMALL = {"num_hidden_layers": 1, "vocab_size": 512}
LATENT = shapes.V3 | SMALL | {"first_k_dense_replace": 0, "n_routed_experts": 16, "num_nextn_predict_layers": 1}
DSPARK = shapes.V4 | {"vocab_size": 512, "n_routed_experts": 8, "compress_ratios": [0, 4, 128, 0]}
DSPARK |= {"num_nextn_predict_layers": 1, "dspark_block_size": 5, "dspark_noise_token_id": 2}
DSPARK |= {"dspark_target_layer_ids": [1, 2], "dspark_markov_rank": 256}
# A config, --speculate, and whether the device still has work whenever the host waits for a step's tokens.
CASES = {
    "mtp": (LATENT, "mtp", True),
    "a draft model for a hybrid": (shapes.KIMI_LINEAR | SMALL | {"num_hidden_layers": 2}, "model", True),
    "dspark": (DSPARK, "mtp", False),
    "ngram": (LATENT, "ngram", False),
}


def meta_engine(config, speculate):
    options = Options(speculate=speculate, max_num_seqs=4, max_num_batched_tokens=64)
    source, small = (shapes.RandomWeights(each, META) for each in (config, shapes.QWEN3 | SMALL))
    decoder = shapes.loaded_decoder(source, TritonKernels(META, torch.bfloat16), shapes.OneOfMany(0, 1), 512)
    draft = DraftModel(small.model, lambda: small) if speculate == "model" else None
    runner = open_runner(decoder, load_drafter(decoder, source, draft, options), 64, options, states=16)
    runner.kernels.graph_sizes = (options.decode_rows,)
    with watched():
        for each in runner.runners:
            each.capture(options.decode_rows)
    state_pools = [PagePool(16)] if source.model.has_fixed_state else None
    scheduler = Scheduler([PagePool(runner.cache.pages)], 512, 4, 64, state_pools=state_pools)
    stage = LocalExecutor(runner, StepBroadcast(dist.HashStore(), 0, 1, "127.0.0.1", 1))
    engine = Engine(scheduler, stage, None, None, "", True, open_speculator(scheduler, stage, options))
    return set_draft_lengths(engine, [3])


@pytest.mark.parametrize("case", CASES)
def test_a_step_with_drafts_replays_a_graph_and_waits_only_for_the_step_before(case, monkeypatch):
    """Every token that comes from `meta` is 0, so every draft is accepted."""
    config, speculate, stays_busy = CASES[case]
    engine = meta_engine(config, speculate)
    engine.handle([Submit(Key(str(n), 0, 0), [0] * 9, Sampling(n, 60, top_p=0.9, logprobs=n or None)) for n in (0, 1)])
    graphs, replayed, waits = engine.executor.runner.graphs, [], []
    run = graphs.run
    graphs.run = lambda metadata, ids: replayed.append(metadata.tokens) or run(metadata, ids)
    with watched() as ran:
        monkeypatch.setattr(Fence, "__init__", lambda fence, device: setattr(fence, "launches", ran.launches))
        monkeypatch.setattr(Fence, "wait", lambda fence: waits.append((fence.launches, ran.launches)))
        for _ in range(3):
            engine.step()
        waits.clear()
        before = ran.launches
        outputs = engine.step()
    assert [len(output.tokens) for output in outputs] == [4, 4] and replayed[-1] == 8
    assert {launched for _, launched in waits} == {before}  # Nothing that this step launched was waited for.
    assert all(fenced < before for fenced, _ in waits) == stays_busy


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("speculate", ["mtp", "ngram"])
def test_a_step_with_prefill_carries_drafts_within_its_budget(predicting, speculate, overlap):
    limits = {"cache_tokens": 2048, "max_num_batched_tokens": 32}
    plain = open_rank(predicting("v3"), **limits).engine
    [reply] = generate(plain, [Submit(Key("stream", 0, 0), [5, 6, 7], Sampling(1, 60))])
    prediction = tuple(reply) if speculate == "ngram" else ()
    stream = Submit(Key("stream", 0, 0), [5, 6, 7], Sampling(1, 60, prediction=prediction))
    submits = [stream, Submit(Key("long", 0, 0), [3 + n % 250 for n in range(400)], Sampling(2, 5))]
    engine = set_draft_lengths(open_rank(predicting("v3"), speculate=speculate, **limits).engine, [7])
    engine.overlap, engine.scheduler.max_mixed_prefill = overlap, 28
    steps, submit = [], engine.executor.submit
    engine.executor.submit = lambda step, ids: steps.append(step.table.query_starts.tolist()) or submit(step, ids)
    assert generate(engine, submits) == generate(plain, submits)
    lengths = [[end - start for start, end in itertools.pairwise(starts)] for starts in steps]
    assert [4, 28] in lengths and max(map(sum, lengths)) == 32


@pytest.mark.slow
@torch.inference_mode()
def test_drafts_in_the_triton_kernels_graphs_change_no_token(predicting, monkeypatch):
    rank = open_rank(predicting("v3"), kernels="triton", speculate="mtp", max_context=32, max_num_seqs=1)
    stand_in_for_graphs(monkeypatch)
    rank.runner.kernels.graph_pool, rank.runner.kernels.graph_sizes = "a pool", (4,)
    for runner in rank.runner.runners:
        runner.capture(4)
    submit = Submit(Key("a", 0, 0), [9, 8, 7], Sampling(0, 8, temperature=3.0))
    eager = open_rank(predicting("v3"), kernels="reference", speculate="mtp").engine
    rank.engine.overlap = eager.overlap = True
    reply, drafts = drafts_of(set_draft_lengths(rank.engine, [2]), submit)
    assert (reply, drafts) == drafts_of(set_draft_lengths(eager, [2]), submit) and eager.speculator.accepted > 0
    assert [reply] == generate(open_rank(predicting("v3")).engine, [submit])


@pytest.mark.parametrize("speculate", ["mtp", "itself"])
def test_aborts_and_preemptions_among_drafts_in_flight_change_no_other_reply_and_leak_no_page(predicting, speculate):
    rng, folder = random.Random(1), predicting("v3")
    kinds = [{"temperature": 0}, {"top_p": 0.8}, {"frequency_penalty": 0.5}, {"stop_tokens": frozenset(range(20))}]
    submits = [
        Submit(Key(str(n), 0, 0), rng.choices(range(3, 250), k=rng.randint(1, 20)), Sampling(n, 60, **kinds[n % 4]))
        for n in range(16)
    ]
    expected = dict(zip((each.key for each in submits), generate(open_rank(folder).engine, submits), strict=True))
    engine = open_rank(folder, speculate=str(folder) if speculate == "itself" else speculate, cache_tokens=256).engine
    set_draft_lengths(engine).overlap = True
    replies, aborted = {key: [] for key in expected}, set()
    engine.handle(submits)
    while engine.busy or engine.intake.pending:
        if engine.in_flight and engine.in_flight.step.has_drafts and rng.random() < 0.1:
            aborted.add(key := rng.choice(engine.in_flight.step.sequences).key)
            engine.inbox.put([Abort(key)])
        for output in engine.turn():
            replies[output.key] += output.tokens
    for key, reply in replies.items():
        assert reply == (expected[key][: len(reply)] if key in aborted else expected[key])
    assert aborted and engine.scheduler.preemptions and engine.speculator.accepted
    assert engine.load().cache_tokens_in_use == 0
