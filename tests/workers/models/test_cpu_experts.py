"""--cpu-experts, with Triton's interpreter or `meta` as the device."""

import contextlib
import itertools
from unittest import mock

import pytest
import tiny
import torch
from device_watch import watched
from engines import open_rank
from shapes import loaded_decoder
from stand_in_graphs import stand_in_for_graphs
from torch.utils._python_dispatch import TorchDispatchMode

from latentserve.kernels.cpu import codecs
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.cuda.backend import TritonKernels
from latentserve.kernels.transfer import Fence
from latentserve.workers.checkpoint.load import open_weights
from latentserve.workers.distributed.collectives import Collectives
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.pieces import record_in_pieces
from latentserve.workers.executor.runner import Runner
from latentserve.workers.executor.warmup import warm_up
from latentserve.workers.layers.cpu_experts import CpuExperts
from latentserve.workers.protocol.startup import Options, StartupError

aten = torch.ops.aten
META = torch.device("meta")
SMALL = {"cache_tokens": 64, "max_num_seqs": 4, "max_context": 64}
SEQUENCES = [[9, 8, 7, 100, 3], [5, 250, 11], [20, 21, 22]]


@contextlib.contextmanager
def host_calls():
    """The tokens and the weights of each call of the C kernels' `moe`."""
    calls, moe = [], CpuKernels.moe

    def noting(kernels, x, experts, weights, gate_up, down):
        calls.append((len(x), down))
        return moe(kernels, x, experts, weights, gate_up, down)

    with mock.patch.object(CpuKernels, "moe", noting):
        yield calls


def logits_from_end(runner, back):
    """After each sequence's token that is `back` from its end. The first call prefills, and the last decodes."""
    starts = [0 if back == 1 else len(tokens) - 1 for tokens in SEQUENCES]
    chunks = [tokens[start : len(tokens) - back] for start, tokens in zip(starts, SEQUENCES, strict=True)]
    layout = BatchMetadata.of([Span([page], starts[page], len(chunk)) for page, chunk in enumerate(chunks)])
    return runner.run(layout, torch.tensor(list(itertools.chain(*chunks)))).clone()


def assert_like_transformers(runner, folder):
    """A prefill, and then three decodes in the buffers of four."""
    oracle = tiny.oracle(folder)
    with torch.inference_mode():
        expected = torch.stack([oracle(torch.tensor([tokens])).logits[0, -2:] for tokens in SEQUENCES])
    found = torch.stack([logits_from_end(runner, 1), logits_from_end(runner, 0)], dim=1)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_first_sparse_layer_runs_on_the_c_kernels_beside_triton_and_padding_does_not(checkpoint):
    rank = open_rank(checkpoint("v3"), kernels="triton", cpu_experts=1, **SMALL)
    with host_calls() as calls:
        assert_like_transformers(rank.runner, checkpoint("v3"))
    _, first, second = (layer.mlp for layer in rank.runner.decoder.layers.values())
    assert [tokens for tokens, _ in calls] == [8, 3]
    assert all(down is first.matrices[1] for _, down in calls)
    assert second.matrices[1].data.shape == (8, 80, 56)  # As the device's kernels hold it.
    assert rank.facts.kernels == "triton"


def test_graphs_cut_at_the_hosts_work_give_transformers_logits(checkpoint, monkeypatch):
    runner = open_rank(checkpoint("v2-lite"), kernels="triton", cpu_experts="all", **SMALL).runner
    stand_in_for_graphs(monkeypatch)
    runner.graphs.pool = "a pool"
    with torch.inference_mode(), mock.patch.object(runner.graphs, "_forward", wraps=runner.graphs._forward) as forward:
        runner.graphs.replays[4] = runner.graphs._capture(4)
        forward.side_effect = AssertionError("A replay runs none of the model's Python.")
        assert_like_transformers(runner, checkpoint("v2-lite"))  # Its prefill outgrows the recorded buffers.


def test_a_failed_capture_leaves_the_host_computing(monkeypatch):
    stand_in_for_graphs(monkeypatch)
    host, done = CpuExperts(None, META, range(1)), []
    with pytest.raises(torch.OutOfMemoryError):
        record_in_pieces(mock.Mock(side_effect=[None, torch.OutOfMemoryError]), host, None)
    host.call(lambda: done.append(True))
    assert done


class Copies(TorchDispatchMode):
    """Notes each copy between the host and `meta`, which has no values to give."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if operation is aten.copy_.default and arguments[1].is_meta and not arguments[0].is_meta:
            self.events.append("to host")
            return arguments[0]
        result = operation(*arguments, **(options or {}))
        if operation is aten._to_copy.default and result.is_meta and not arguments[0].is_meta:
            self.events.append("to device")
        return result


def test_the_shared_experts_are_launched_between_the_copies_and_a_layers_only_wait(checkpoint, monkeypatch):
    folder, events = checkpoint("v3"), []
    host = CpuExperts(CpuKernels(torch.bfloat16, 1), META, range(1, 3))
    source = open_weights(folder, Options())
    decoder = loaded_decoder(source, TritonKernels(META, torch.bfloat16), Collectives(), 64, host)

    def note(owner, name, event):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (events.append(event), function(*arguments))[1])

    note(TritonKernels, "route", "route")
    note(TritonKernels, "mlp", "device mlp")
    note(Fence, "__init__", "fence")
    note(Fence, "wait", "wait")
    note(CpuKernels, "moe", "host experts")
    runner, ids = Runner(decoder, 1), torch.zeros(5, dtype=torch.int64, device=META)
    with Copies(events), watched() as ran:  # The watch fails at any other wait, and at a copy that blocks.
        runner.run(BatchMetadata.of([Span([0], 0, 5)]), ids)
    layer = ["route", *["to host"] * 3, "fence", "device mlp", "wait", "host experts", "to device"]
    assert events[events.index("route") :] == layer * 2
    assert "grouped_matmul" not in ran


def test_a_warm_up_spends_no_time_on_the_host(checkpoint):
    runner = open_rank(checkpoint("v3"), kernels="reference", cpu_experts="all", **SMALL).runner
    with host_calls() as calls:
        warm_up(runner, 2, 16)
        assert calls == []
        logits_from_end(runner, 1)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("model", "kernels", "cpu_experts", "layers"),
    [
        ("v3", "reference", 99, [1, 2]),
        ("v3", "reference", 0, []),
        ("v3", "cpu", "all", []),
        ("llama", "reference", 1, []),
    ],
)
def test_only_layers_that_have_experts_on_another_device_move(checkpoint, caplog, model, kernels, cpu_experts, layers):
    decoder = open_rank(checkpoint(model), kernels=kernels, cpu_experts=cpu_experts, **SMALL).runner.decoder
    assert [index for index, layer in decoder.layers.items() if getattr(layer.mlp, "cpu", None)] == layers
    assert ("--cpu-experts because of a model without routed experts" in caplog.text) == (model == "llama")


def test_without_a_compiler_the_flag_is_refused(checkpoint, monkeypatch):
    monkeypatch.setenv("CC", "/no/such/compiler")
    with pytest.raises(StartupError, match=r"--cpu-experts .* need a C compiler"):
        open_rank(checkpoint("v3"), kernels="reference", cpu_experts="all")


@pytest.mark.parametrize("options", [{"kernels": "cpu"}, {"kernels": "reference", "cpu_experts": 1}], ids=str)
def test_a_layout_that_does_not_compile_ends_the_start_in_one_line(checkpoint, monkeypatch, options):
    monkeypatch.setattr(codecs, "flags", lambda format: ["--no-such-flag"])
    with pytest.raises(StartupError, match=r"^The C compiler could not .*--no-such-flag.* set CC to clang"):
        open_rank(checkpoint("v3"), quantization="int8", **options)
