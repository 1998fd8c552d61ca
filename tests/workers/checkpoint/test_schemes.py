"""Quantized checkpoints as a whole: what their configs say, what is planned, and what is refused."""

import json
import shutil

import pytest
import shapes
import tiny
import torch
from published import publish
from quantizers import compressed, group
from safetensors.torch import load_file, save_file
from shapes import format_named, weights_of

from latentserve.kernels.quantized import format_of
from latentserve.workers.checkpoint.files import read_config
from latentserve.workers.checkpoint.load import open_weights, read_model_spec
from latentserve.workers.checkpoint.manifest import Manifest, declared_model
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.inspection import prepare
from latentserve.workers.planning.capacity import GIB
from latentserve.workers.planning.report import report
from latentserve.workers.protocol.startup import Options, StartupError

KIMI_K2 = shapes.V3 | {"vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64}
KIMI_K2 |= {"n_routed_experts": 384, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
ROUTED_INT4 = compressed(
    group(["Linear"], "pack-quantized", num_bits=4, group_size=32),
    ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|down)_proj"],
)
Q = "model.layers.0.self_attn.q_a_proj"


def linear(format="pack-quantized", **weights):
    return compressed(group(["Linear"], format, **{"num_bits": 4, "group_size": 32} | weights))


REFUSED = {
    "'bitsandbytes' is not supported; these are: fp8": {"quant_method": "bitsandbytes"},
    "AWQ with version 'gemv'": tiny.AWQ | {"version": "gemv"},
    "AWQ with bits 8": tiny.AWQ | {"bits": 8},
    "AWQ with group_size 0": tiny.AWQ | {"group_size": 0},
    "GPTQ with bits None": {"quant_method": "gptq"},
    "GPTQ with checkpoint_format 'marlin'": tiny.GPTQ | {"checkpoint_format": "marlin"},
    "ModelOpt with quant_algo 'W4A8_AWQ'": {"quant_algo": "W4A8_AWQ"},
    "format 'marlin-24'": linear("marlin-24"),
    "format 'mxfp8-quantized'": linear("mxfp8-quantized", type="float"),
    "MXFP4 with group_size 16": linear("mxfp4-pack-quantized", type="float", group_size=16),
    "num_bits 7": linear(num_bits=7),
    "strategy 'token'": linear(strategy="token"),
    "Sparse .* 'sparse-24-bitmask'": linear() | {"sparsity_config": {"format": "sparse-24-bitmask"}},
    "transform_config": linear() | {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
    "'compressed-tensors' is not valid": linear() | {"ignore": ["re:("]},
    "'gptq' is not valid": tiny.GPTQ | {"dynamic": 3},
}
DAMAGE = {
    f"lacks the tensor {Q}.qzeros": lambda tensors: tensors.pop(f"{Q}.qzeros"),
    f"{Q}.scales of .* has the shape \\[1, 64\\]": lambda tensors: tensors.update({f"{Q}.scales": torch.ones(1, 64)}),
    f"{Q}.qweight of .* is stored as F32": lambda tensors: tensors.update({f"{Q}.qweight": torch.ones(128, 8)}),
    f"'{Q}.pre_quant_scale'": lambda tensors: tensors.update({f"{Q}.pre_quant_scale": torch.ones(128)}),
}


def bits_of(config, details):
    model = declared_model(config | {"quantization_config": details})
    return lambda module: (format := format_named(model, f"{module}.weight")) and format.bits


def rewritten(source, target, change):
    """In one file."""
    tensors = {name: each for path in source.glob("*.safetensors") for name, each in load_file(path).items()}
    change(tensors)
    save_file(tensors, target / "model.safetensors")
    shutil.copy(source / "config.json", target)
    return target


@pytest.mark.parametrize("name", ["v3-compressed", "v3-nvfp4", "v3-awq", "qwen2-gptq"])
def test_a_rank_reads_each_weight_in_the_format_that_the_config_alone_plans(checkpoint, name):
    if name in tiny.UNWRITABLE:
        pytest.skip("compressed-tensors is not installed.")
    source = Checkpoint(checkpoint(name))
    planned = declared_model(read_config(checkpoint(name) / "config.json"))
    found = set()
    for weight, part in weights_of(planned, 1, 2).items():
        format = planned.format_of(part)
        expected = format.from_column(part.columns.start) if format and part.columns else format
        assert format_of(source.read(weight, part.rows, part.columns)) == expected, weight
        found.add(expected and expected.bits)
    assert {4, None} <= found


def test_the_plan_of_kimi_k2_thinking_is_the_size_of_its_files():
    rows, _ = report(declared_model(KIMI_K2 | {"quantization_config": ROUTED_INT4}), Options(), 1000 * GIB, 1e12)
    assert rows["weights per rank"].endswith("in compressed-tensors int4")
    assert float(rows["weights per rank"].split()[0]) * GIB == pytest.approx(594e9, rel=0.005)


def test_fused_and_stacked_matrices_are_widened_together_and_no_others():
    ignore = ["model.layers.0.mlp.up_proj", "model.layers.3.mlp.experts.200.down_proj", Q]
    bits = bits_of(shapes.V3, linear() | {"ignore": ignore})
    dequantized = ["0.mlp.gate_proj", "3.mlp.experts.0.down_proj", "0.self_attn.q_a_proj", "3.mlp.gate"]
    kept = ["0.mlp.down_proj", "3.mlp.experts.0.up_proj", "4.mlp.experts.200.down_proj", "0.self_attn.kv_b_proj"]
    assert [bits(f"model.layers.{name}") for name in dequantized + kept] == [None] * 4 + [4] * 4


def test_gptqs_exceptions_and_lists_choose_each_modules_bits():
    dynamic = {r"-:model\.layers\.0\.": {}, "+:.*o_proj": {"bits": 8}}
    listed = [["self_attn.q_proj", "self_attn.o_proj"]]
    bits = bits_of(shapes.QWEN3, tiny.GPTQ | {"dynamic": dynamic, "modules_in_block_to_quantize": listed})
    modules = ["0.self_attn.o_proj", "1.self_attn.o_proj", "1.self_attn.q_proj", "1.self_attn.k_proj"]
    assert [bits(f"model.layers.{name}") for name in modules] == [None, 8, 4, None]


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4", "exclude_modules": None}}, "NVFP4"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}, None),
        ("quantize_config.json", {"bits": 3, "group_size": -1, "desc_act": True}, "GPTQ int3"),
        ("quant_config.json", {"w_bit": 4, "q_group_size": 64, "version": "GEMM"}, "AWQ int4"),
    ],
)
def test_a_file_beside_the_config_may_declare_the_quantization(tmp_path, file, content, name):
    (tmp_path / "config.json").write_text(json.dumps(shapes.V3 | {"quantization_config": None}))
    (tmp_path / file).write_text(json.dumps(content), encoding="utf-8-sig")
    quantization = declared_model(read_config(tmp_path / "config.json")).quantization
    assert (quantization and quantization.name) == name
    (tmp_path / "config.json").write_text(json.dumps(shapes.V3 | shapes.FP8))
    assert read_config(tmp_path / "config.json") == shapes.V3 | shapes.FP8  # It is part of the fingerprint.


def test_the_files_decide_what_a_config_gets_wrong(checkpoint, tmp_path):
    def change(tensors):
        tensors[f"{Q}.scales"] = tensors[f"{Q}.scales"].float() * 1e-9
        tensors["model.layers.0.self_attn.k_scale"] = torch.tensor(1.0)

    tiny.configure(
        rewritten(checkpoint("v3-awq"), tmp_path, change),
        quantization_config=tiny.AWQ | {"modules_to_not_convert": ["o_proj"]},
    )
    source = Checkpoint(tmp_path)
    original = Checkpoint(checkpoint("v3-awq"))
    assert all(
        format_of(source.read(name)) == source.model.format_of(each) for name, each in weights_of(source.model).items()
    )
    assert format_named(source.model, "model.layers.0.self_attn.o_proj.weight").bits == 4
    assert torch.equal(source.read(f"{Q}.weight").scales, original.read(f"{Q}.weight").scales.float() * 1e-9)


def test_the_index_decides_what_a_config_gets_wrong_in_the_plan(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("v3-awq"), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tiny.configure(folder, quantization_config=tiny.AWQ | {"modules_to_not_convert": ["o_proj"]})
    planned = read_model_spec(folder, Options())
    held = Checkpoint(checkpoint("v3-awq"))
    assert all(planned.format_of(each) == format_of(held.read(name)) for name, each in weights_of(planned).items())


def test_a_widened_checkpoint_that_kept_its_originals_config_is_planned_and_rounded_as_plain(checkpoint, tmp_path):
    """DeepSeek's script for this leaves config.json as it is."""
    publish(checkpoint("v3"), tmp_path, {})
    tiny.configure(tmp_path, **shapes.FP8)
    assert read_model_spec(tmp_path, Options()).quantization is None
    for flag, bits in {"int4": 4, "fp8": 8}.items():
        options = Options(quantization=flag)
        assert format_named(read_model_spec(tmp_path, options), f"{Q}.weight").bits == bits
        assert open_weights(tmp_path, options).read(f"{Q}.weight").format.bits == bits


def test_a_flag_that_cannot_be_followed_is_refused_before_any_rank_starts(checkpoint):
    with pytest.raises(StartupError, match="in AWQ int4 already"):
        prepare(Options(str(checkpoint("v3-awq")), quantization="int8"), weights=False)


def test_fp8_leaves_the_modules_that_its_config_lists():
    left = {"modules_to_not_convert": ["model.layers.1", "o_proj", "model.layers.0.mlp.gate"]}
    bits = bits_of(shapes.V3, shapes.FP8["quantization_config"] | left)
    modules = ["1.mlp.up_proj", "2.self_attn.o_proj", "0.mlp.gate_proj", "10.self_attn.q_a_proj"]
    assert [bits(f"model.layers.{name}") for name in modules] == [None, None, 8, 8]


def test_a_side_file_left_beside_plain_weights_changes_no_fingerprint(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("v3"), tmp_path / "model")
    (folder / "quantize_config.json").write_text(json.dumps(tiny.GPTQ))
    assert Checkpoint(folder).fingerprint(False, print) == Checkpoint(checkpoint("v3")).fingerprint(False, print)


@pytest.mark.parametrize("message", REFUSED)
def test_an_unknown_method_or_variant_is_refused_by_name(message):
    with pytest.raises(StartupError, match=message):
        declared_model(shapes.V3 | {"quantization_config": REFUSED[message]})


@pytest.mark.parametrize("message", DAMAGE)
def test_a_missing_or_misshapen_tensor_is_refused_by_name(checkpoint, tmp_path, message):
    with pytest.raises(StartupError, match=message):
        Manifest(rewritten(checkpoint("v3-awq"), tmp_path, DAMAGE[message]))
