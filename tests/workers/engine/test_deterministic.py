"""By default on a CPU, nothing that shares or cuts a request's steps changes a bit of its reply."""

import dataclasses
import functools
import os
import random
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import tiny
import tiny_adapters
import tiny_k3
import tiny_v41
import torch
import triton_interpreter
from engines import open_rank, outputs_of, set_draft_lengths
from groups import open_group

from latentserve.workers.checkpoint.adapter_files import AdapterFiles
from latentserve.workers.distributed.collectives import InRankOrder
from latentserve.workers.protocol.features import features_of, resolve
from latentserve.workers.protocol.messages import Key, Sampling, Scope, Submit
from latentserve.workers.protocol.startup import Options, StartupError

FLAGS = {"dtype": "bfloat16", "speculate": "ngram", "cache_tokens": 4096}


def request(name, length, seed, tokens):
    prompt = random.Random(seed).choices(range(3, 200), k=length)
    return Submit(Key(name, 0, 0), prompt, Sampling(seed, tokens, top_p=0.9, logprobs=5), scope=Scope(name))


def replies(engine, submits):
    """The first request's tokens and log-probabilities, and its outputs."""
    outputs = outputs_of(engine, submits)[0]
    return [pair for each in outputs for pair in zip(each.tokens, each.scores, strict=True)], outputs


def ways_that_differ(engine, length=250, tokens=10, others=(1, 7, 20, 76, 2, 3, 4), adapter=""):
    set_draft_lengths(engine, [0])
    first = dataclasses.replace(request("alone", length, 1, tokens), scope=Scope(adapter=adapter))
    alone, _ = replies(engine, [first])
    assert len(alone) == tokens

    def again(name, **changes):
        return dataclasses.replace(first, **{"key": Key(name, 0, 0), "scope": Scope(name, adapter=adapter)} | changes)

    found = {}
    beside = [request(f"other{size}", size, size, tokens) for size in others]
    found["batched"], _ = replies(engine, [again("batched"), *beside])
    found["reused"], outputs = replies(engine, [again("reused", scope=first.scope)])
    assert outputs[0].opening.cached
    written = [token for token, _ in alone]
    found["resumed"] = alone[:5] + replies(engine, [again("resumed", generated=written[:5])])[0]
    set_draft_lengths(engine, [3])
    predicting = dataclasses.replace(first.sampling, prediction=(*written[:6], 1, 2))
    found["drafted"], outputs = replies(engine, [again("drafted", sampling=predicting)])
    assert any(each.drafts and each.drafts.accepted for each in outputs)
    engine.scheduler.max_tokens = 37
    found["chunked"], _ = replies(engine, [again("chunked")])
    return [way for way, reply in found.items() if reply != alone]


@pytest.fixture
def folder(checkpoint, tmp_path):
    writers = {"v41": tiny_v41.write, "k3": functools.partial(tiny_k3.write, "k3")}
    return lambda name: writers[name](tmp_path) if name in writers else checkpoint(name)


QUICK = [("v3", None), ("v3", "int4"), ("mistral", "int4"), ("ling", None)]
SLOW = [("glm5-next", "int4"), *((name, None) for name in ("glm5", "v4", "v41", "k3", "mistral-large4", "v3-fp8"))]


@pytest.mark.parametrize(
    ("model", "quantization"), QUICK + [pytest.param(*each, marks=pytest.mark.slow) for each in SLOW]
)
def test_on_the_cpu_kernels(folder, model, quantization):
    assert not ways_that_differ(open_rank(folder(model), cores=2, quantization=quantization, **FLAGS).engine)


def test_where_a_decode_has_a_kernel_of_its_own(tmp_path):
    """That kernel takes heads whose width is a multiple of two vectors."""
    folder = tiny.write("llama", tmp_path, head_dim=32)
    assert not ways_that_differ(open_rank(folder, cores=2, **FLAGS).engine)
    assert ways_that_differ(open_rank(folder, cores=2, deterministic=False, **FLAGS).engine)


def test_without_the_promise_a_prefill_expands_its_keys(checkpoint):
    assert ways_that_differ(open_rank(checkpoint("v3"), cores=2, deterministic=False, **FLAGS).engine)


@pytest.mark.parametrize("deterministic", [None, True])
def test_a_sliding_window_frees_its_pages_and_keeps_the_bits(checkpoint, deterministic):
    flags = FLAGS | {"deterministic": deterministic, "max_context": 512}
    roomy = open_rank(checkpoint("mistral"), **flags).engine
    tight = open_rank(checkpoint("mistral"), **flags | {"cache_tokens": 128, "max_num_batched_tokens": 19}).engine
    assert replies(tight, [request("long", 300, 1, 40)])[0] == replies(roomy, [request("long", 300, 1, 40)])[0] != []


def test_with_an_adapter_beside_requests_that_have_none(checkpoint, tmp_path):
    tiny_adapters.write(checkpoint("v3"), tmp_path)
    rank = open_rank(checkpoint("v3"), cores=2, enable_lora=True, **FLAGS)
    assert rank.adapter_loader.add(1, AdapterFiles.read(tmp_path)) is None
    rank.adapter_loader.offer("tuned", 1)
    assert not ways_that_differ(rank.engine, adapter="tuned")


@pytest.mark.parametrize(
    "flags",
    [
        {"tensor_parallel": 3, "kv_cache_dtype": "fp8"},
        pytest.param({"tensor_parallel": 3, "data_parallel_attention": True}, marks=pytest.mark.slow),
        pytest.param({"pipeline_parallel": 3}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_on_three_ranks(checkpoint, flags):
    with open_group(checkpoint("v3"), 3, **FLAGS | flags) as group:
        assert not ways_that_differ(group[0].engine)


@pytest.mark.slow
def test_in_tritons_interpreter(tmp_path, monkeypatch):
    triton_interpreter.sum_dots_in_one_order(monkeypatch)
    monkeypatch.setattr("latentserve.kernels.cuda.attention.MIN_SHARE", 32)  # A split would show with fewer keys.
    flags = FLAGS | {"kernels": "triton", "dtype": "float32", "max_context": 160, "max_num_seqs": 3}
    folder = tiny.write("v3", tmp_path, num_hidden_layers=2, first_k_dense_replace=0)
    rank = open_rank(folder, deterministic=True, max_num_batched_tokens=160, **flags)
    assert not ways_that_differ(rank.engine, length=66, tokens=7, others=(1, 9))


@pytest.mark.parametrize("flags", [{"kernels": "reference"}, {"kernels": "flashinfer"}, {"shard_cache": True}], ids=str)
def test_what_would_break_the_promise_is_refused(flags):
    with pytest.raises(StartupError, match="--deterministic does not work with"):
        resolve(features_of(Options(deterministic=True, **flags)))


def test_an_all_reduce_adds_in_the_ranks_order():
    """In float32, (1 + 1e8) - 1e8 is 0, and 1 + (1e8 - 1e8) is 1."""
    terms = torch.tensor([[1.0, 1e8], [1e8, -1e8], [-1e8, 1.0]])
    with mock.patch("torch.distributed.init_process_group"):
        ranks = InRankOrder(None, 0, 3, "gloo", 1)
    ranks.all_gather = lambda own: terms
    assert ranks.all_reduce(terms[0].clone()).tolist() == [0, 1]


@pytest.mark.slow
def test_sums_over_gloo_have_that_order_at_any_size(tmp_path):
    command = [sys.executable, Path(tiny.__file__).with_name("ordered_sums.py"), tmp_path / "store"]
    ranks = [subprocess.Popen([*command, rank], env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"}) for rank in "012"]
    assert [rank.wait(120) for rank in ranks] == [0, 0, 0]
