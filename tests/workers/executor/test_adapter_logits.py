"""Logits with LoRA adapters against peft's, and what is refused."""

import json
import re

import peft
import pytest
import tiny
import tiny_adapters
import tiny_gguf
import torch
from engines import open_rank
from groups import open_group
from safetensors.torch import load_file, save_file
from stand_in_graphs import stand_in_for_graphs

from latentserve.workers.check.scoring import SCHEDULES, SEQUENCES, compute, logits_of, score
from latentserve.workers.executor.metadata import BatchMetadata, Span
from latentserve.workers.executor.prefill_graphs import PrefillGraphs
from latentserve.workers.protocol.startup import AdapterError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

SMALL = {"cache_tokens": 768, "max_num_seqs": 2, "max_num_batched_tokens": 256, "enable_lora": True, "max_loras": 2}
FIRST = len(SEQUENCES[0])
PATTERNS = {
    "target_modules": ["o_proj", "q_proj", "q_b_proj", "kv_b_proj", "v_proj", "lm_head", "embed_tokens"],
    "use_rslora": True, "rank_pattern": {"o_proj": 7}, "alpha_pattern": {r"layers\.1\..*": 2, "lm_head": 3},
}  # fmt: skip
WEIGHTS = "adapter_model.safetensors"


def add(group, number, folder):
    for rank in group:
        rank.adapters.add(number, folder)


def mixed(first, second):
    """The logits of the first sequence from one model, and of the second from another."""
    return torch.cat([first[:FIRST], second[FIRST:]])


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def case(family, ranks, *marks, **options):
    return pytest.param(family, ranks, options, marks=marks, id=f"{family} on {ranks} {' '.join(options)}".strip())


SLOW = pytest.mark.slow
CASES = [
    case("v3", 1), case("v3", 2), case("v3-plain", 3), case("llama", 3), case("v3-desc-act", 2),
    case("v3", 2, data_parallel_attention=True), case("v3", 2, pipeline_parallel=2),
    case("v3", 3, SLOW, shard_cache=True), case("v3", 1, SLOW, kernels="reference"), case("v2-lite", 2, SLOW),
    case("qwen2", 2, SLOW), case("qwen3", 1, SLOW), case("v32", 2, SLOW), case("kimi-linear", 2, SLOW),
    case("minicpm3", 1, SLOW), case("v3-fp8", 3, SLOW), case("glm", 1, SLOW), case("ling", 1, SLOW),
]  # fmt: skip


@pytest.mark.parametrize(("family", "ranks", "options"), CASES)
def test_a_batch_of_two_adapters_gives_the_logits_of_peft(checkpoint, tmp_path, family, ranks, options):
    base = checkpoint(family)
    every = logits_of(tiny_adapters.write(base, tmp_path / "every"))
    some = logits_of(tiny_adapters.write(base, tmp_path / "some", 1, **PATTERNS))
    plain = logits_of(tiny.oracle(base))
    assert min((each - plain).abs().max() for each in (every, some)) > 0.1
    with open_group(
        base, ranks, tensor_parallel=ranks // options.get("pipeline_parallel", 1), **SMALL | options
    ) as group:
        add(group, 5, tmp_path / "every")
        add(group, 9, tmp_path / "some")
        assert_close(score(group[0], SCHEDULES["prefill"], (5, 9)), mixed(every, some))
        assert_close(score(group[0], SCHEDULES["chunked"], (9, 0)), mixed(some, plain))
        assert_close(score(group[0], SCHEDULES["decode"], (9, 5)), mixed(some, every))
        assert_close(score(group[0], SCHEDULES["decode"]), plain)
        # Only each sequence's last token reaches the last MLP and the head.
        step = BatchMetadata.of([Span([0], 0, 9), Span([ranks + 1], 0, 7)], adapters=[5, 9])
        if family == "v3":
            found = compute(group[0], step, SEQUENCES[0][:9] + SEQUENCES[1][:7])
            assert_close(found, torch.stack([every[8], some[FIRST + 6]]))


@pytest.mark.parametrize("family", ["llama", pytest.param("v3", marks=SLOW)])
def test_an_adapter_follows_the_rows_that_a_gguf_converter_has_moved(tmp_path, family):
    draft = tiny_gguf.Draft(family)
    path = draft.write(tmp_path / "model.gguf")
    draft.model.save_pretrained(tmp_path / "base")
    targets = ["q_proj", "k_proj", "q_b_proj", "kv_b_proj"]
    expected = logits_of(tiny_adapters.write(tmp_path / "base", tmp_path / "adapter", target_modules=targets))
    with open_group(path, 2, kernels="reference", **SMALL) as group:
        add(group, 1, tmp_path / "adapter")
        assert_close(score(group[0], SCHEDULES["decode"], (1, 1)), expected)


@pytest.fixture(scope="module")
def saved(checkpoint, tmp_path_factory):
    """An adapter of every linear layer, and its logits."""
    folder = tmp_path_factory.mktemp("adapter")
    return folder, logits_of(tiny_adapters.write(checkpoint("v3"), folder))


@pytest.fixture(scope="module")
def rank(checkpoint):
    return open_rank(checkpoint("v3"), **SMALL)


def changed(source, folder, tensors=lambda found: found, **settings):
    folder.mkdir(exist_ok=True)
    config = json.loads((source / "adapter_config.json").read_text())
    (folder / "adapter_config.json").write_text(json.dumps(config | settings))
    save_file(
        {name: each.contiguous() for name, each in tensors(load_file(source / WEIGHTS)).items()}, folder / WEIGHTS
    )
    return folder


def test_experts_as_modules_of_their_own_give_the_logits_of_peft(checkpoint, saved, rank, tmp_path):
    """peft wrote these for transformers 4, and converts them as it loads them."""
    config, generator = tiny.oracle(checkpoint("v3")).config, torch.Generator().manual_seed(0)
    hidden, width, tensors = config.hidden_size, config.moe_intermediate_size, {}
    shapes = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    for expert in range(config.n_routed_experts):
        for matrix, (outputs, inputs) in shapes.items():
            module = f"base_model.model.model.layers.1.mlp.experts.{expert}.{matrix}"
            tensors[f"{module}.lora_A.weight"] = torch.randn(4, inputs, generator=generator) / 5
            tensors[f"{module}.lora_B.weight"] = torch.randn(outputs, 4, generator=generator) / 5
    settings = {"target_modules": list(shapes), "target_parameters": None, "rank_pattern": {}, "alpha_pattern": {}}
    changed(saved[0], tmp_path, lambda _: tensors, **settings)
    expected = logits_of(peft.PeftModel.from_pretrained(tiny.oracle(checkpoint("v3")), tmp_path))
    assert (expected - logits_of(tiny.oracle(checkpoint("v3")))).abs().max() > 0.1
    rank.adapters.add(1, tmp_path)
    assert_close(score(rank, SCHEDULES["prefill"], (1, 1)), expected)


def test_stacked_experts_as_earlier_releases_of_peft_wrote_them_give_the_same_logits(saved, rank, tmp_path):
    """Those took an expert's outputs for its inputs."""
    experts = tiny.COMMON["n_routed_experts"]

    def exchanged(tensors):
        for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
            a, b = tensors[name], tensors[other := name.replace("lora_A", "lora_B")]
            tensors[name] = b.unflatten(1, (-1, experts)).permute(2, 1, 0).flatten(0, 1)
            tensors[other] = a.unflatten(0, (experts, -1)).permute(2, 1, 0).flatten(1)
        return tensors

    rank.adapters.add(2, changed(saved[0], tmp_path, exchanged, peft_version="0.18.1"))
    assert_close(score(rank, SCHEDULES["prefill"], (2, 2)), saved[1])


def test_an_adapter_follows_the_channels_that_quantizing_rescales(checkpoint, tmp_path):
    """Channels are moved between the producers and their consumers, which the balancing then undoes."""
    model = tiny.oracle(checkpoint("llama"))
    for layer in model.model.layers:
        for producer, consumers in [
            (layer.post_attention_layernorm, [layer.mlp.gate_proj, layer.mlp.up_proj]),
            (layer.mlp.up_proj, [layer.mlp.down_proj]),
        ]:
            producer.weight.data[::9] *= 16
            for consumer in consumers:
                consumer.weight.data[:, ::9] /= 16
    model.save_pretrained(tmp_path / "base")
    tiny.byte_tokenizer().save_pretrained(tmp_path / "base")
    expected = logits_of(tiny_adapters.write(tmp_path / "base", tmp_path / "adapter"))
    rank = open_rank(tmp_path / "base", quantization="int8", **SMALL)
    rank.adapters.add(1, tmp_path / "adapter")
    error = (score(rank, SCHEDULES["prefill"], (1, 1)) - expected).norm()
    assert error < 0.05 * (expected - logits_of(model)).norm()


@pytest.mark.parametrize("quantization", [None, "int8"])
def test_no_bit_of_a_row_depends_on_the_other_adapters_or_on_its_slot(checkpoint, saved, tmp_path, quantization):
    rank = open_rank(checkpoint("v3"), dtype="bfloat16", quantization=quantization, **SMALL)
    rank.adapters.add(1, saved[0])
    for number in (2, 3):
        rank.adapters.add(number, changed(saved[0], tmp_path, lora_alpha=number))
    pairs = [(1, 2), (0, 3), (2, 3), (1, 0), (1, 1), (0, 0)]
    found = dict(zip(pairs, (score(rank, SCHEDULES["decode"], pair) for pair in pairs), strict=True))
    assert torch.equal(found[1, 2][:FIRST], found[1, 0][:FIRST])
    assert torch.equal(found[1, 1][:FIRST], found[1, 0][:FIRST])
    assert torch.equal(found[0, 3], mixed(found[0, 0], found[2, 3]))
    assert not torch.equal(found[1, 2][:FIRST], found[2, 3][:FIRST])


@SLOW
@torch.inference_mode()
def test_graphs_that_were_captured_before_an_adapter_was_added_apply_it(checkpoint, saved, monkeypatch):
    runner = (rank := open_rank(checkpoint("v3"), kernels="triton", enforce_eager=True, **SMALL)).runner
    stand_in_for_graphs(monkeypatch)
    runner.kernels.graph_pool, runner.kernels.graph_sizes, runner.kernels.prefill_graph_sizes = "a pool", (2,), (4,)
    runner.capture(2)
    runner.prefill_graphs = PrefillGraphs(runner.decoder, runner.cache, 4)
    runner.prefill_graphs.pool = "another pool"
    runner.prefill_graphs.capture()
    monkeypatch.setattr(runner.decoder, "last_states", None)
    rank.adapters.add(1, saved[0])
    for start, end in [(0, 3), (3, 4)]:
        step = BatchMetadata.of([Span([1], start, end - start)], adapters=[1])
        assert_close(runner.run(step, torch.tensor(SEQUENCES[0][start:end])), saved[1][end - 1 : end])


def with_tensor(name, *shape):
    return lambda found: found | {f"base_model.model.{name}": torch.ones(shape)}


def with_factors(module, outputs, inputs, rank=4):
    first, second = (
        with_tensor(f"{module}.lora_A.weight", rank, inputs),
        with_tensor(f"{module}.lora_B.weight", outputs, rank),
    )
    return lambda found: first(second(found))


HIDDEN = tiny.COMMON["hidden_size"]
REFUSALS = {
    "DoRA": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["lm_head"]},
    "biases": {"bias": "all"},
    "'pissa_niter_4'": {"init_lora_weights": "pissa_niter_4"},
    "'IA3'": {"peft_type": "IA3"},
    "alpha_pattern": {"alpha_pattern": {"(": 1}},
    "'model.norm.weight' is not a LoRA factor": {"tensors": with_tensor("model.norm.weight", HIDDEN)},
    "whole lm_head.weight": {"tensors": with_tensor("lm_head.base_layer.weight", tiny.VOCABULARY, HIDDEN)},
    "lora_A and lora_B": {"tensors": with_tensor("lm_head.lora_A.weight", 4, HIDDEN)},
    "layers.9.self_attn.o_proj": {"tensors": with_factors("model.layers.9.self_attn.o_proj", HIDDEN, HIDDEN)},
    "lm_head is [999": {"tensors": with_factors("lm_head", 999, HIDDEN)},
    "--max-lora-rank 17": {"tensors": with_factors("lm_head", tiny.VOCABULARY, HIDDEN, 17)},
    "not finite": {"tensors": lambda found: {name: each / 0 for name, each in found.items()}},
    "no LoRA factors": {"tensors": lambda found: {}},
}


@pytest.mark.parametrize("words", REFUSALS)
def test_what_cannot_be_applied_is_refused_by_name(saved, rank, tmp_path, words):
    with pytest.raises(AdapterError, match=re.escape(words)):
        rank.adapters.add(7, changed(saved[0], tmp_path, **REFUSALS[words]))
    assert 7 not in rank.adapters.slots.prepared


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"lora_target_modules": ("self_attn",)}, "--lora-target-modules leaves out"),
        ({"kernels": "reference", "cpu_experts": "all"}, r"experts\.\d+\.\w+, which cannot take an adapter with --cpu"),
    ],
)
def test_a_matrix_without_slots_is_refused_by_name(checkpoint, saved, options, words):
    with pytest.raises(AdapterError, match=words):
        open_rank(checkpoint("v3"), **SMALL | options).adapters.add(1, saved[0])
