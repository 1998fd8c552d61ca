"""Streaming experts to the device and caching them there, with Triton's interpreter or `meta` as the device."""

import contextlib
import itertools
from collections import defaultdict
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
from device_watch import watched
from engines import call_from_thread, open_rank, scored
from shapes import loaded_decoder
from stand_in_graphs import stand_in_for_graphs
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.transfer import Fence, SideStream
from latentserve.workers.checkpoint.load import open_weights
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.executor import expert_placement
from latentserve.workers.executor.expert_placement import ExpertPlacement
from latentserve.workers.executor.memory import Spare
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.runner import Runner
from latentserve.workers.layers.cpu_experts import CpuExperts
from latentserve.workers.layers.offload import expert_cache, upload
from latentserve.workers.layers.offload.expert_cache import ExpertCache
from latentserve.workers.layers.offload.streaming import ExpertStream
from latentserve.workers.protocol.features import EXPERT_CACHE, EXPERT_STREAMING
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.updates import sleep

META = torch.device("meta")
SMALL = {"cpu_experts": "all", "cache_tokens": 64, "max_num_seqs": 2, "max_context": 64}
EXPERT_BYTES = 3 * 80 * 56 * 4  # Of the tiny V3, which has 8 experts in each of 2 layers.
STEP_BYTES = 1024 * 3 * (80 + 56) * 4  # The activations of the 3 experts that each token picks.
THREE_SLOTS = 7 * EXPERT_BYTES / 1e9
TOKENS = [9, 8, 7, 100, 3, 250, 11]


def layers_of(decoder):
    return [mlp.matrices for mlp in decoder.mlps_with_cpu_experts()]


def choice(rank, feature):
    [found] = [each for each in rank.facts.operations if each.operation == feature]
    return found.kernel, found.why


@contextlib.contextmanager
def picks_on_host():
    """The experts that each call of the C kernels had to run."""
    calls, moe = [], CpuKernels.moe

    def noting(kernels, x, experts, *rest):
        calls.append(experts[experts >= 0].tolist())
        return moe(kernels, x, experts, *rest)

    with mock.patch.object(CpuKernels, "moe", noting):
        yield calls


def run(runner, start, length):
    return runner.run(BatchMetadata.of([Span([0], start, length)]), torch.tensor(TOKENS[start : start + length]))[0]


@torch.inference_mode()
def expected_logits(folder):
    return tiny.oracle(folder)(torch.tensor([TOKENS])).logits[0]


def test_a_prompt_streams_in_groups_and_a_decode_stays_on_the_host(checkpoint):
    rank = open_rank(checkpoint("v3"), kernels="triton", enforce_eager=True, **SMALL)
    cpu, layers = rank.runner.decoder.cpu_experts, layers_of(rank.runner.decoder)
    cpu.stream = ExpertStream(rank.runner.kernels, upload.Uploader(cpu.kernels, cpu.device, layers), layers, 3)
    cpu.stream.threshold, rank.runner.decoder.keeps_every_state = 6, True
    with picks_on_host() as calls:
        prefill = run(rank.runner, 0, 6)
        assert calls == []
        found = torch.stack([prefill, run(rank.runner, 6, 1)])
    assert len(calls) == 2
    torch.testing.assert_close(found, expected_logits(checkpoint("v3"))[5:], atol=1e-3, rtol=0)


def test_one_graph_serves_whichever_experts_are_cached_and_never_streams(checkpoint, monkeypatch):
    options = {"expert_cache_gb": THREE_SLOTS, "max_num_batched_tokens": 8}
    runner = open_rank(checkpoint("v3"), kernels="triton", **SMALL | options).runner
    cpu, layers = runner.decoder.cpu_experts, layers_of(runner.decoder)
    cpu.stream = ExpertStream(runner.kernels, upload.Uploader(cpu.kernels, cpu.device, layers), layers, 8)
    stand_in_for_graphs(monkeypatch)
    monkeypatch.setattr(expert_cache, "PICKS_PER_SWAP", 1)
    runner.graphs.pool = "a pool"
    with torch.inference_mode():
        runner.graphs.replays[1] = runner.graphs._capture(1)
    monkeypatch.setattr(runner.graphs, "_forward", None)
    with picks_on_host() as calls:
        found = torch.stack([run(runner, position, 1).clone() for position in (0, 0, 1)])
    assert calls[0] and calls[1] and calls[2:4] == [[], []]  # The repeated token finds its experts on the device.
    torch.testing.assert_close(found, expected_logits(checkpoint("v3"))[[0, 0, 1]], atol=1e-3, rtol=0)


def test_the_cache_follows_the_traffic_and_does_not_churn_among_equals(checkpoint):
    rank = open_rank(checkpoint("v3"), kernels="reference", expert_cache_gb=THREE_SLOTS, **SMALL)
    cache, [layer, _] = rank.runner.decoder.cpu_experts.cache, layers_of(rank.runner.decoder)
    assert choice(rank, EXPERT_CACHE) == ("reference", "3 of each layer's 8 experts")
    rng = np.random.default_rng(0)

    def serve(shares):
        """Return the experts that the host no longer runs. -2 and 9 are other ranks'."""
        for _ in range(200):
            cache.begin_step()
            picks = rng.choice([*range(8), -2, 9], (64, 2), p=np.divide([*shares, 9, 9], sum(shares) + 18))
            cache.leave_to_host(torch.from_numpy(picks), layer)
        cache.leave_to_host(every := torch.arange(8)[None], layer)
        return set(range(8)) - set(every[0].tolist())

    assert serve([9, 1, 1, 9, 1, 9, 1, 1]) == {0, 3, 5}
    assert serve([1, 9, 1, 9, 1, 1, 1, 9]) == {1, 3, 7}
    assert serve([5] * 8) == {1, 3, 7}


def test_no_copy_outlives_new_weights_or_a_sleep(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(sleep, "is_on_device", lambda storage: storage.resizable())
    monkeypatch.setattr(expert_cache, "PICKS_PER_SWAP", 1)
    options = SMALL | {"kernels": "reference", "quantization": "int4", "enable_prefix_caching": False}
    copies = {"expert_streaming_threshold": 4, "expert_cache_gb": 1, "max_num_batched_tokens": 8}
    rank = open_rank(checkpoint("v3"), training_api=True, **options | copies)
    cpu, new = rank.runner.decoder.cpu_experts, tiny.write("v3", tmp_path)
    model = tiny.random_model("v3")
    for name, weight in model.named_parameters():
        weight.data *= -1 if name.endswith("experts.down_proj") else 1
    model.save_pretrained(new)
    expected = scored(open_rank(new, **options).engine, TOKENS)[1]

    def call(*arguments):
        call_from_thread(rank.engine, rank.trainer.call, *arguments)

    assert not np.allclose(scored(rank.engine, TOKENS)[1], expected, atol=1e-2)
    call("load", str(new))
    np.testing.assert_allclose(scored(rank.engine, TOKENS)[1], expected, atol=1e-3)
    for level in (1, 2):
        call("sleep", level)
        held = [*cpu.cache.tensors(), *(buffer.memory for buffer in cpu.stream.buffers)]
        assert not any(each.untyped_storage().nbytes() for each in held)
        call("wake")
        np.testing.assert_allclose(scored(rank.engine, TOKENS)[1], expected, atol=1e-3)


class Queues(TorchDispatchMode):
    """Works out, from the fences alone, which accesses are sure to have ended when each one begins."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.ended, self.current, self.accesses = defaultdict(set), "steps", []
        monkeypatch.setattr(Fence, "__init__", lambda fence, _: setattr(fence, "after", self.before(self.current)))
        monkeypatch.setattr(Fence, "wait", lambda fence: self.ended["host"].update(fence.after))
        monkeypatch.setattr(Fence, "hold_stream", lambda fence: self.ended[self.current].update(fence.after))
        monkeypatch.setattr(SideStream, "current", lambda stream: mock.patch.object(self, "current", stream))
        monkeypatch.setattr(CpuKernels, "copy_rows", lambda *given: self.note("stage", given[3], "host"))
        monkeypatch.setattr(TritonKernels, "plain_moe", self.moe)

    def before(self, queue):
        return self.ended[queue] | self.ended["host"]

    def note(self, kind, tensor, queue):
        self.accesses.append((kind, tensor.untyped_storage(), self.before(queue)))
        self.ended[queue].add(len(self.accesses) - 1)

    def moe(self, x, experts, weights, gate_up, down):
        self.note("compute", down.data, self.current)
        return x

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is torch.ops.aten._to_copy.default and options.get("device") == META:
            self.note("send", arguments[0], self.current)
        if operation is torch.ops.aten.copy_.default and arguments[1].is_meta and not arguments[0].is_meta:
            return arguments[0]  # There are no values to give.
        if operation is torch.ops.aten.copy_.default and self.current != "steps":
            self.note("fill", arguments[0], self.current)
        return operation(*arguments, **(options or {}))

    def numbers(self, kind):
        return [number for number, access in enumerate(self.accesses) if access[0] == kind]

    def races(self):
        pairs = itertools.combinations(enumerate(self.accesses), 2)
        shared = [(one, other) for one, other in pairs if one[1][1] is other[1][1] and one[1][0] != other[1][0]]
        assert len(shared) > 10
        return [(kind, later) for (number, (kind, *_)), (_, (later, _, ended)) in shared if number not in ended]


def on_meta(folder):
    cpu = CpuExperts(CpuKernels(torch.bfloat16, 1), META, range(1, 3))
    kernels = TritonKernels(META, torch.bfloat16)
    decoder = loaded_decoder(open_weights(folder, Options()), kernels, Collectives(), 64, cpu)
    layers = layers_of(decoder)
    return Runner(decoder, 1), cpu, (kernels, upload.Uploader(cpu.kernels, META, layers), layers)


@pytest.mark.parametrize("group", [8, 3])
def test_experts_are_copied_while_those_before_compute_and_nothing_races(checkpoint, monkeypatch, group):
    monkeypatch.setattr(upload, "PIECE_WEIGHTS", 4 * 80 * 56)
    queues = Queues(monkeypatch)
    runner, cpu, parts = on_meta(checkpoint("v3"))
    cpu.stream = ExpertStream(*parts, group)
    with queues, watched():  # The watch fails at any other wait, and at a copy that blocks.
        for _ in range(2):
            runner.run(BatchMetadata.of([Span([0], 0, 5)]), torch.zeros(5, dtype=torch.int64, device=META))
    assert queues.races() == []
    computes = queues.numbers("compute")
    assert len(computes) == 4 * -(-8 // group)
    for this, following in itertools.pairwise(computes[: len(computes) // 2]):
        assert not any(this in ended for _, _, ended in queues.accesses[this + 1 : following])


def test_cached_experts_are_launched_before_the_host_waits_and_a_swap_races_with_none(checkpoint, monkeypatch):
    monkeypatch.setattr(expert_cache, "PICKS_PER_SWAP", 1)
    queues = Queues(monkeypatch)
    runner, cpu, parts = on_meta(checkpoint("v3"))
    cpu.cache = ExpertCache(*parts, 3)
    for layer in cpu.cache.layers.values():
        layer.picks += 1
    monkeypatch.setattr(CpuKernels, "moe", lambda _, x, *rest: (queues.note("host", torch.empty(1), "host"), x)[1])
    with queues, watched():
        for _ in range(3):
            runner.run(BatchMetadata.of([Span([0], 0, 1)]), torch.zeros(1, dtype=torch.int64, device=META))
    assert queues.races() == [] and queues.numbers("fill")
    for number in queues.numbers("host"):
        assert number - 1 in set(queues.numbers("compute")) - queues.accesses[number][2]


def placed(checkpoint, monkeypatch, cpu_rate=1000, copy_seconds=0.5, spare=1 << 30, token_bytes=0, **options):
    """Start on a machine whose CPU runs `cpu_rate` tokens a second through a layer."""

    def spare_memory(decoder, drafter, share, options):
        return Spare(spare - token_bytes * options.step_tokens, token_bytes * options.step_tokens)

    monkeypatch.setattr(expert_placement, "spare_memory", spare_memory)
    monkeypatch.setattr(ExpertPlacement, "_cpu_seconds", lambda _, tokens: tokens / cpu_rate)
    monkeypatch.setattr(ExpertPlacement, "_stream_seconds", lambda _, tokens: copy_seconds)
    monkeypatch.setattr(Options, "_copies_experts", lambda _, setting: setting != 0)  # As on a GPU.
    return open_rank(checkpoint("v3"), kernels="reference", **SMALL | options)


@pytest.mark.parametrize(
    ("machine", "tokens", "said"),
    [
        ({}, 8192, "steps of 500 to 8192 tokens, 8 experts at a time"),
        ({"copy_seconds": 3}, 8192, "steps of 3000 to 8192"),
        ({"expert_streaming_threshold": 77}, 8192, "steps of 77 to 8192"),
        ({"token_bytes": 1 << 18}, 4096, "steps of 500 to 4096"),
        ({"spare": 34 * EXPERT_BYTES + STEP_BYTES}, 8192, "3 experts at a time"),  # Converting takes the room of 14.
        ({"spare": 0}, 1024, "no spare memory"),
        ({"copy_seconds": 9}, 1024, "would not pay"),
        ({"copy_seconds": 40, "cpu_rate": 10}, 128, "--step-timeout"),
        ({"max_num_batched_tokens": 256}, 256, "the limit of --max-num-batched-tokens"),
    ],
    ids=str,
)
def test_measured_rates_and_spare_memory_decide_what_streams(checkpoint, monkeypatch, machine, tokens, said):
    rank = placed(checkpoint, monkeypatch, **machine)
    kernel, why = choice(rank, EXPERT_STREAMING)
    assert said in why and (kernel == "off") == (rank.runner.decoder.cpu_experts.stream is None) == (tokens <= 1024)
    assert (rank.engine.scheduler.max_tokens, rank.engine.scheduler.max_mixed_prefill) == (tokens, 160)


def test_without_spare_memory_the_default_cache_gives_way_and_one_that_was_asked_for_is_refused(
    checkpoint, monkeypatch
):
    assert choice(placed(checkpoint, monkeypatch, spare=0), EXPERT_CACHE)[0] == "off"
    with pytest.raises(StartupError, match="lower --expert-cache-gb"):
        placed(checkpoint, monkeypatch, spare=0, expert_cache_gb=1)


@pytest.mark.parametrize(
    ("unpack", "said"),
    [
        (mock.Mock(side_effect=RuntimeError("not implemented for 'Byte'")), "failed (not implemented"),
        (mock.Mock(side_effect=torch.OutOfMemoryError), "no spare memory"),
        (lambda *parts, real=upload.unpack: real(*parts).flip(1), "was off by"),
    ],
)
def test_copies_that_fail_their_trial_leave_the_experts_to_the_cpu(checkpoint, monkeypatch, unpack, said):
    monkeypatch.setattr(upload, "unpack", unpack)
    rank = placed(checkpoint, monkeypatch)
    cpu = rank.runner.decoder.cpu_experts
    assert cpu.stream is cpu.cache is None and rank.engine.scheduler.max_tokens == 1024
    for kernel, why in (choice(rank, EXPERT_STREAMING), choice(rank, EXPERT_CACHE)):
        assert kernel == "off" and said in why


def test_both_give_way_to_determinism_by_name(checkpoint):
    copies = {"expert_streaming_threshold": 1, "expert_cache_gb": 1}
    rank = open_rank(checkpoint("v3"), kernels="triton", deterministic=True, enforce_eager=True, **SMALL | copies)
    cpu = rank.runner.decoder.cpu_experts
    assert cpu.stream is cpu.cache is None
    for kernel, why in (choice(rank, EXPERT_STREAMING), choice(rank, EXPERT_CACHE)):
        assert kernel == "off" and "--deterministic" in why
