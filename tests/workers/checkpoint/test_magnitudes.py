"""Quantizing never breaks a model that works: weights of any magnitude, and the demo's real answers."""

import json
import re

import pytest
import score_on_ranks
import tiny
import torch
import transformers
from engines import generate
from groups import open_group
from published import publish
from quantizers import compressed, group
from safetensors.torch import load_file, save_file
from shapes import weights_of

from latentserve.kernels.cache_rows import from_stored
from latentserve.kernels.choose import choose
from latentserve.kernels.cuda.backend import FP8_MATMUL_ERROR, TritonKernels
from latentserve.kernels.cuda.chip import Chip
from latentserve.kernels.cuda.matmul import fp8_linear
from latentserve.kernels.formats import FP8
from latentserve.kernels.quantized import dequantize
from latentserve.kernels.types import fp8_group_bytes
from latentserve.workers.checkpoint.balanced import BalancedSource
from latentserve.workers.checkpoint.quantization import FORMATS, INT4, INT6, INT8
from latentserve.workers.checkpoint.quantizer import quantize_rows
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.protocol.messages import Key, Sampling, Submit

CPU = torch.device("cpu")
POWERS = 2.0 ** torch.arange(-30, 31)
# The relative error of a row of normal values. For n bits over about 4.5 deviations, it is 4.5 / 2^n / sqrt(12).
ERRORS = {INT4: 0.1, INT6: 0.026, INT8: 0.007, FP8: 0.035}
BACKENDS = ["reference float32", "cpu float32", "cpu bfloat16", "triton float32"]
SMALL = {"cache_tokens": 256, "max_num_seqs": 2, "max_num_batched_tokens": 256}


@pytest.fixture(scope="module", params=BACKENDS)
def kernels(request):
    name, dtype = request.param.split()
    return choose(name, CPU, getattr(torch, dtype), threads=1)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def rows_of_every_magnitude(inputs):
    """In no order, with three rows of zeros."""
    return (torch.randn(64, inputs) * torch.cat([POWERS, torch.zeros(3)])[torch.randperm(64), None]).bfloat16().float()


def assert_rows_close(found, expected, error):
    assert ((found.double() - expected).norm(dim=1) <= error * expected.double().norm(dim=1)).all()


@pytest.mark.parametrize("format", ERRORS, ids=["int4", "int6", "int8", "fp8"])
def test_rows_of_any_magnitude_are_multiplied_by_inputs_of_any_magnitude(kernels, format):
    values = rows_of_every_magnitude(544)
    matrix = quantize_rows(values, format)
    assert_rows_close(matrix.dequantize(), values, ERRORS[format])
    packed = kernels.pack([matrix], 1, *matrix.shape, format)
    sizes = POWERS[::4, None]
    x = torch.randn(len(sizes), 544).to(kernels.dtype).float()
    error = 0.02 if kernels.dtype == torch.bfloat16 and format != FP8 else 1e-5  # Activations are rounded to 8 bits.
    assert_rows_close((kernels.linear(x * sizes, packed) / sizes).T, matrix.dequantize() @ x.T, error)
    if format != FP8:
        assert_rows_close(kernels.lookup(torch.arange(64), packed), matrix.dequantize(), 1e-6)


def test_fp8_activations_of_any_magnitude_are_rounded_alike():
    kernels = TritonKernels(CPU, torch.float16, Chip(2, 227 << 10, 90))

    matrix = quantize_rows(rows_of_every_magnitude(256), FP8)
    sizes = 2.0 ** torch.arange(-60, 31)[:, None]
    x = torch.randn(len(sizes), 256)
    found = fp8_linear(x * sizes, kernels.pack([matrix], 1, 64, 256, FP8), kernels.chip) / sizes
    assert_rows_close(found.T, matrix.dequantize() @ x.T, FP8_MATMUL_ERROR)


def test_the_fp8_cache_holds_rows_of_any_magnitude(kernels):

    latent, rope = rows_of_every_magnitude(64), rows_of_every_magnitude(64)
    cache = torch.zeros(4, 16, fp8_group_bytes(128), dtype=torch.uint8)
    no_rotation = torch.tensor([1.0, 0.0]).repeat(64, 32, 1)
    rows, slots = torch.cat([latent, rope], dim=1), torch.arange(64, dtype=torch.int32)
    kernels.rotate_and_store(torch.zeros(64, 1, 64), rows, None, 0.0, no_rotation, slots, cache)
    found = from_stored(cache.flatten(0, 1), 64, 64, torch.float32)
    assert_rows_close(found[:, :64], latent, 0.04)
    assert_rows_close(found[:, 64:], rope, 0.04)


PREQUANTIZED = {
    "awq": tiny.AWQ,
    "gptq": {"quant_method": "gptq", "bits": 4, "group_size": 32},
    "int4": compressed(group(["Linear"], "pack-quantized", num_bits=4, group_size=32)),
    "fp8": compressed(group(["Linear"], "float-quantized", num_bits=8, type="float", strategy="channel")),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("method", PREQUANTIZED)
def test_a_checkpoint_keeps_scales_that_float16_cannot_hold(kernels, checkpoint, tmp_path, method, dtype):
    publish(tiny.plain(checkpoint("v3-awq")), tmp_path, {"quantization_config": PREQUANTIZED[method]})
    module = "model.layers.0.self_attn.q_a_proj"
    is_transposed = method in ("awq", "gptq")
    key = f"{module}.scales" if is_transposed else f"{module}.weight_scale"
    path = tmp_path / json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"][key]
    tensors = load_file(path)
    save_file(tensors | {key: (scales := tensors[key].to(dtype))}, path)
    usual = dequantize(Checkpoint(tmp_path).read(f"{module}.weight"))
    sizes = POWERS[torch.arange(len(usual)) % len(POWERS), None]
    save_file(tensors | {key: scales * (sizes.T if is_transposed else sizes).to(dtype)}, path)
    matrix = Checkpoint(tmp_path).read(f"{module}.weight")
    found = kernels.linear(torch.eye(usual.shape[1]), kernels.pack([matrix], 1, *matrix.shape, matrix.format))
    assert_rows_close(found.T / sizes, usual, 1e-5)


def unbalance(tensors, config):
    """Move a random power of two across each channel, from the columns that read it to what produces it."""

    def powers(count):
        return POWERS[torch.randint(len(POWERS), (count,))]

    def move(producer, consumers, rows=None, columns=None):
        rows = powers(len(tensors[f"{producer}.weight"])) if rows is None else rows
        for name, tensor in tensors.items():
            if name.rpartition(".")[0] == producer:
                tensor *= rows if tensor.ndim == 1 else rows[:, None]
            elif re.fullmatch(rf"({consumers})\.weight", name):
                tensor /= rows if columns is None else columns

    heads = config.num_attention_heads
    for layer in (f"model.layers.{number}" for number in range(config.num_hidden_layers)):
        own = f"{layer}.self_attn"
        move(f"{layer}.input_layernorm", rf"{own}.([qkv]_proj|q_a_proj|kv_a_proj_with_mqa|indexer.(wk|weights_proj))")
        move(f"{layer}.post_attention_layernorm", rf"{layer}.mlp.*(gate|gate_proj|up_proj)")
        if f"{own}.v_proj.weight" in tensors:
            values = powers(len(tensors[f"{own}.v_proj.weight"])).view(config.num_key_value_heads, 1, -1)
            by_head = values.expand(-1, heads // len(values), -1)
            move(f"{own}.v_proj", f"{own}.o_proj", values.flatten(), by_head.flatten())
        else:
            move(f"{own}.q_a_layernorm", rf"{own}.(q_b_proj|indexer.wq_b)")
            move(f"{own}.kv_a_layernorm", f"{own}.kv_b_proj")
            values = powers(heads * config.v_head_dim).view(heads, -1)
            rows = torch.cat([torch.ones(heads, config.qk_nope_head_dim), values], dim=1)
            move(f"{own}.kv_b_proj", f"{own}.o_proj", rows.flatten(), values.flatten())
    for block in [name.removesuffix(".up_proj.weight") for name in tensors if name.endswith(".up_proj.weight")]:
        move(f"{block}.up_proj", f"{block}.down_proj")
    if not config.tie_word_embeddings:
        move("model.norm", "lm_head")


@pytest.fixture(scope="module", params=["v32", "qwen2"])
def twins(request, tmp_path_factory):
    """The folders of a model and of its unbalanced twin, and transformers' logits for both."""
    model = tiny.random_model(request.param)
    usual, twin = folders = [tmp_path_factory.mktemp(request.param) for _ in range(2)]
    for folder in folders:
        model.save_pretrained(folder)
        tiny.byte_tokenizer().save_pretrained(folder)
    tensors = load_file(usual / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    unbalance(tensors, model.config)
    save_file(tensors, twin / "model.safetensors", metadata={"format": "pt"})
    expected = score_on_ranks.logits_of(model)
    torch.testing.assert_close(score_on_ranks.logits_of(tiny.oracle(twin)), expected)
    return usual, twin, expected


def logits_of(folder, ranks=1, **options):
    with open_group(folder, ranks, **SMALL | options) as group:
        return score_on_ranks.score(group[0], score_on_ranks.SCHEDULES["prefill"])


@pytest.mark.parametrize("flag", FORMATS)
def test_columns_of_any_magnitude_quantize_as_well_as_even_ones(twins, flag):
    usual, twin, expected = twins
    options = {"quantization": flag, "dtype": "bfloat16", "kernels": "cpu"}
    errors = [(logits_of(folder, **options) - expected).norm(dim=1).median() for folder in (usual, twin)]
    assert errors[1] < 1.5 * errors[0]


def test_balancing_gives_one_model_on_any_ranks_and_with_experts_on_the_cpu(twins):
    twin = twins[1]
    expected = logits_of(twin, quantization="int4")
    on_cpu = {"cpu_experts": "all"} if Checkpoint(twin).model.experts else {}
    found = logits_of(twin, 2, quantization="int4", kernels="reference", **on_cpu)
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_a_norm_is_balanced_by_the_router_and_the_first_expert(checkpoint):
    """Other samples would quantize to another model, under the fingerprint that stored spills know."""
    consumers = BalancedSource(Checkpoint(checkpoint("v3"))).consumers["model.layers.1.post_attention_layernorm.weight"]
    modules = ["gate", "experts.0.gate_proj", "experts.0.up_proj"]
    assert consumers[:3] == [f"model.layers.1.mlp.{module}.weight" for module in modules]


def test_a_model_with_even_columns_is_left_as_it_is(twins):
    source = Checkpoint(twins[0])
    balanced = BalancedSource(source)
    assert all(torch.equal(balanced.read(name), source.read(name)) for name in weights_of(source.model))


FLAGS = [{"quantization": flag} for flag in FORMATS] + [{"kv_cache_dtype": "fp8"}]
# One case stands for the others in a quick run: it has the coarsest weights and the coarsest cache.
DEMO_CASES = [({"quantization": "int4", "kv_cache_dtype": "fp8"}, 1)]
DEMO_CASES += [pytest.param(flags, ranks, marks=pytest.mark.slow) for flags in FLAGS for ranks in (1, 2)]


@pytest.mark.parametrize(("flags", "ranks"), DEMO_CASES, ids=str)
def test_the_demo_knows_the_capital_of_france(checkpoint, flags, ranks):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint("demo"))
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(question, add_generation_prompt=True, return_dict=False)
    options = {"dtype": "auto", "kernels": "cpu", "max_context": 128, "max_num_batched_tokens": 64}
    with open_group(checkpoint("demo"), ranks, **SMALL | options | flags) as group:
        [reply] = generate(group[0].engine, [Submit(Key("demo", 0, 0), prompt, Sampling(0, 8, temperature=0))])
    assert "Paris" in tokenizer.decode(reply)
