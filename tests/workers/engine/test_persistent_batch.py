"""What the engine keeps from step to step is never stale, and is dropped once the engine is idle."""

import random
import weakref

import pytest
import torch
from engines import generate, open_rank

from latentserve.workers.engine.step import spans_of
from latentserve.workers.executor.metadata import BatchMetadata
from latentserve.workers.protocol.messages import Abort, Key, Sampling, Submit


@pytest.mark.parametrize("model", ["v3", "mistral"])
def test_advanced_metadata_is_right_as_sequences_cross_pages_end_and_are_preempted(checkpoint, model, monkeypatch):
    rng = random.Random(0)
    engine = open_rank(checkpoint(model), cache_tokens=1024, max_num_seqs=24).engine
    engine.overlap = True
    advanced, advance, submit = [], BatchMetadata.advanced, engine.executor.submit
    monkeypatch.setattr(BatchMetadata, "advanced", lambda *given: advanced.append(1) or advance(*given))

    def checking(metadata, ids):
        step, _ = engine.submitted[-1]
        assert torch.equal(metadata.words, BatchMetadata.of(spans_of(step.chunks), metadata.operations).words)
        submit(metadata, ids)

    engine.executor.submit = checking
    prompts = [rng.choices(range(3, 300), k=rng.randint(1, 16)) for _ in range(30)]
    generate(engine, [Submit(Key(str(n), 0, 0), prompts[n], Sampling(n, rng.randint(30, 70))) for n in range(30)])
    assert len(advanced) > 10 and engine.scheduler.preemptions


@pytest.mark.parametrize("overlap", [False, True])
def test_an_idle_engine_keeps_nothing_of_an_aborted_request(checkpoint, overlap):
    engine = open_rank(checkpoint("v3")).engine
    engine.overlap, key = overlap, Key("a", 0, 0)
    engine.handle([Submit(key, [5, 6, 7], Sampling(0, 30))])
    for _ in range(3):
        engine.step()
    sequence = weakref.ref(engine.scheduler.sequences[key])
    engine.inbox.put([Abort(key)])
    engine.turn()
    assert not engine.busy and sequence() is None
