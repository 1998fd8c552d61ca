"""The plan's sizes against what a decoder holds, and what it suggests."""

import dataclasses
import json
import re
import zlib
from unittest import mock

import pytest
import shapes
import torch
from shapes import format_named, weights_of
from typer.testing import CliRunner

from latentserve.cluster.cli.commands import cli
from latentserve.kernels.cpu.backend import CpuKernels
from latentserve.kernels.types import Matrices
from latentserve.workers.check.random_weights import FORMATS, random_quantized
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.executor import context as seats
from latentserve.workers.executor import memory
from latentserve.workers.layers.cpu_experts import CpuExperts
from latentserve.workers.models.spec import Quantization
from latentserve.workers.planning.capacity import GIB, check_fit
from latentserve.workers.planning.footprint import Footprint
from latentserve.workers.planning.report import report
from latentserve.workers.protocol.startup import Options, StartupError

R1 = shapes.V3 | shapes.FP8
H100 = ["--gpu-memory", "80"]
GPU = Options(device="cuda")
# On three ranks, columns are cut inside blocks. Every count of rows fills whole panels.
SPARSE = shapes.V3 | {
    "vocab_size": 384, "num_hidden_layers": 4, "first_k_dense_replace": 1, "hidden_size": 256, "q_lora_rank": 256,
    "intermediate_size": 768, "moe_intermediate_size": 288, "n_routed_experts": 4, "num_experts_per_tok": 2,
    "n_group": 1, "topk_group": 1, "num_attention_heads": 3, "num_key_value_heads": 3, "kv_lora_rank": 256,
}  # fmt: skip


def mixed_format(weight):
    """Another in each layer and for each kind of matrix, and some in plain floats."""
    kind = weight.name.replace("experts.{}", "experts").replace("up_proj", "gate_proj")
    choices = [FORMATS["Q4_K"], FORMATS["Q6_K"], FORMATS["Q8_0"], None]
    return choices[zlib.crc32(kind.encode()) % len(choices)]


class MixedWeights:
    def __init__(self, model):
        self.model, self.weights = model, weights_of(model)

    def read(self, name, rows=None, columns=None):
        shape = self.weights[name].shape
        shape = (len(rows), *shape[1:]) if rows else shape
        if format := self.model.format_of(self.weights[name]):
            return random_quantized(format, *shape).columns(columns or range(shape[1]))
        return torch.randn(shape)[..., : len(columns) if columns else None]

    def prefetch(self, name, rows=None):
        pass


def tensors_in(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Matrices):
        yield from [value.data, *value.parts.values()]
    elif isinstance(value, list | tuple):
        for each in value:
            yield from tensors_in(each)
    elif type(value).__module__.startswith(("latentserve.workers.layers", "latentserve.workers.models")) and hasattr(
        value, "__dict__"
    ):
        yield from tensors_in(list(vars(value).values()))


def bytes_in(*values):
    return sum({tensor.data_ptr(): tensor.nbytes for tensor in tensors_in(values)}.values())


@pytest.mark.parametrize(
    ("changes", "block", "number", "size"),
    [
        ({}, 32, 0, 1),
        ({"tie_word_embeddings": True, "gguf_changes": ["key_up_transposed"]}, 32, 1, 3),
        ({"moe_intermediate_size": 240}, 16, 1, 3),  # A cut inside a chunk is dequantized.
        ({"moe_intermediate_size": 64}, 32, 2, 3),  # Experts are dealt out whole.
    ],
)
def test_the_plan_gives_the_bytes_that_a_decoder_holds_in_each_memory(changes, block, number, size):
    model = dataclasses.replace(
        declared_model(SPARSE | changes), quantization=Quantization("mixed", block, mixed_format)
    )
    assert format_named(model, "model.embed_tokens.weight")
    kernels = CpuKernels(torch.float32, 1)
    host = CpuExperts(kernels, kernels.device, range(1, 3))
    decoder = shapes.loaded_decoder(MixedWeights(model), kernels, shapes.OneOfMany(number, size), 16, host)
    on_host = bytes_in([decoder.layers[index].mlp.matrices for index in (1, 2)])
    on_device = bytes_in(decoder.head, decoder.embedding, decoder.norm, *decoder.layers.values()) - on_host
    planned = Footprint.of(model, Options(device="cuda", dtype="float32", cpu_experts=2), number, size)
    assert (planned.weight_bytes, planned.host_bytes) == pytest.approx((on_device, on_host), rel=0.01)


def plan(folder, config, *flags):
    (folder / "config.json").write_text(json.dumps(config))
    result = CliRunner().invoke(cli, ["plan", str(folder), *flags, *([] if "--gpu-memory" in flags else H100)])
    return {line[:24].strip(): line[24:] for line in result.stdout.splitlines()}, result.exception


def figure(text):
    return float(text.split()[0].replace(",", ""))


def test_the_plan_gives_both_memories_and_the_speed_that_each_allows(tmp_path):
    flags = ["--cpu-experts", "ALL", "--host-bandwidth", "400", "--bandwidth", "1000"]
    rows, problem = plan(tmp_path, R1, *flags, "--host-memory", "1024")
    expert = 3 * 7168 * 2048 * (1 + 4 / 128)  # In FP8, with a float32 scale for each 128.
    assert problem is None
    buffers = 8192 * 4 * (3 * 7168 + 8 * (7168 + 2048))  # Of the largest step, in float32.
    assert figure(rows["host memory per rank"]) == pytest.approx((58 * 256 * expert + buffers) / GIB, abs=0.01)
    assert figure(rows["limit of the host"]) == pytest.approx(400e9 / (58 * 8 * expert), abs=0.05)
    in_turn = 1 / figure(rows["limit of the host"]) + 1 / figure(rows["limit of the device"])
    assert figure(rows["decode limit"]) == pytest.approx(1 / (in_turn - 58 * expert / 1000e9), abs=0.1)
    _, problem = plan(tmp_path, R1, *flags, "--host-memory", "512")
    assert re.search(r"needs 630\.\d GiB of host memory for --cpu-experts, but has 512", str(problem))


def test_a_model_that_is_too_large_gets_the_fewest_layers_that_fit():
    # Of R1's 647 GiB, 72 may stay. Each sparse layer's routed experts take 10.83.
    model = declared_model(R1)
    assert "--cpu-experts 54 would fit" in report(model, GPU, 80 * GIB, 1e12)[1]
    with pytest.raises(StartupError, match=r"--tensor-parallel 16 would fit.*--cpu-experts 54 would fit, with 587"):
        check_fit(model, GPU, 0, 1, 80 * GIB, 1024 * GIB)
    check_fit(model, Options(device="cuda", cpu_experts=54), 0, 1, 80 * GIB, 1024 * GIB)
    with pytest.raises(StartupError, match="--cpu-experts 54"):
        check_fit(model, Options(device="cuda", cpu_experts=53), 0, 1, 80 * GIB, 1024 * GIB)


@pytest.mark.parametrize(
    ("config", "options", "memory", "host_memory"),
    [(R1, Options(), 80, 1024), (R1, GPU, 80, 256), (R1, GPU, 8, 1024), (shapes.QWEN3, GPU, 8, 1024)],
    ids=["no GPU", "a small host", "a small GPU", "no experts"],
)
def test_the_flag_is_not_suggested_where_it_would_not_help(config, options, memory, host_memory):
    assert "--cpu-experts" not in report(declared_model(config), options, memory * GIB, 1e12, host_memory * GIB)[1]


@pytest.mark.parametrize(
    ("config", "memories", "way"),
    [
        (shapes.V2_LITE, ["--gpu-memory", "24"], "--quantization int8"),  # 15.7B weights.
        (shapes.V2_LITE, ["--gpu-memory", "12"], "--quantization int4"),
        (shapes.V3, ["--gpu-memory", "16", "--host-memory", "512"], "--quantization int4 --cpu-experts 58"),
    ],
)
def test_a_16_bit_model_gets_the_mildest_rounding_that_fits(tmp_path, config, memories, way):
    assert f"{way} would fit" in str(plan(tmp_path, config, *memories)[1])
    assert plan(tmp_path, config, *memories, *way.split())[1] is None


def test_a_quantized_checkpoint_is_not_told_to_round(tmp_path):
    problem = str(plan(tmp_path, R1, "--gpu-memory", "500")[1])
    assert "do not fit" in problem and "--quantization" not in problem


def test_a_gpus_rank_checks_the_hosts_memory_before_it_loads(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (80 * GIB, 80 * GIB))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: type("Gpu", (), {"uuid": "a"}))
    monkeypatch.setattr(seats, "free_host_memory", lambda: 1000 * GIB)
    store = torch.distributed.HashStore()
    store.set("host memory/1", "127.0.0.1")
    store.set("memory/1", "b")
    seat, options = seats.RankContext(store, 0, 2), Options(device="cuda", cpu_experts="all")
    with pytest.raises(StartupError, match=r"needs 611\.\d GiB of host memory for --cpu-experts, but has 500\.0"):
        seats.check_memory(seat, options, declared_model(shapes.V3), torch.device("cuda"), seats.CoreShare(1))


@pytest.mark.parametrize(
    ("utilization", "others", "cache"), [(None, 0, 65), (0.9, 0, 57), (0.5, 45, 17), (0.9, 40, 25), (1, 0, 67)]
)
def test_a_rank_keeps_within_its_share_of_a_gpu_and_within_what_others_leave(monkeypatch, utilization, others, cache):
    """Of 100 GiB, the weights have 25, a step 5 more, and the graphs 3."""
    answers = {"mem_get_info": ((75 - others) * GIB, 100 * GIB), "max_memory_reserved": 30 * GIB}
    answers |= {"memory_reserved": 25 * GIB} | dict.fromkeys(["empty_cache", "reset_peak_memory_stats", "synchronize"])
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda answer=answer: answer)
    monkeypatch.setattr(memory, "open_runner", lambda *_: mock.Mock(runners=[None]))
    monkeypatch.setattr(memory, "warm_up", mock.Mock())
    found = memory.free_gpu_memory(None, None, Options(gpu_memory_utilization=utilization), others * GIB)
    assert found / GIB == pytest.approx(cache)


def test_the_plan_counts_the_host_cache(tmp_path):
    token_bytes = 61 * 576 * 2
    rows, _ = plan(tmp_path, R1, "-tp", "16", "--host-cache-gb", "100")
    assert rows["host cache"] == f"100.0 GB on each node; {100e9 / token_bytes:,.0f} tokens"
    flags = ["--cpu-experts", "all", "--host-memory", "700"]
    rows, problem = plan(tmp_path, R1, *flags)
    left = (700 - figure(rows["host memory per rank"])) * GIB / 1e9
    assert problem is None and figure(rows["host cache"]) == pytest.approx(left / 2, abs=0.1)
    assert "--host-cache-gb" in str(plan(tmp_path, R1, *flags, "--host-cache-gb", "100")[1])


def test_a_rank_leaves_a_chosen_host_cache_its_memory_and_counts_on_the_default_one_to_give_way(monkeypatch):
    def room(free, held, gigabytes=None):
        monkeypatch.setattr(seats, "free_host_memory", lambda: free * 10**9)
        context = seats.RankContext(torch.distributed.HashStore(), host_cache_held=held * 10**9)
        model, options = declared_model(shapes.V3), Options(host_cache_gb=gigabytes)
        share, room = seats.check_memory(context, options, model, torch.device("cpu"), seats.CoreShare(1))
        assert free * 10**9 - share.host_cache == room.host
        return round(room.host / 1e9)

    assert room(2000, held=0) == room(1500, held=500) == 2000
    assert room(2000, held=0, gigabytes=90) == room(1910, held=90, gigabytes=90) == 1900
    with pytest.raises(StartupError, match=r"holds 1,800\.0 GB; lower --host-cache-gb"):
        room(2000, held=0, gigabytes=1900)
