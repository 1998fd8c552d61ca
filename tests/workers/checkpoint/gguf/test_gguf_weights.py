"""Weights against the `gguf` package's, and logits against transformers' on those weights."""

import re
from pathlib import Path

import gguf
import numpy as np
import pytest
import score_on_ranks
import torch
from engines import open_rank
from gguf import GGMLQuantizationType as Type
from groups import open_group
from shapes import format_named, weights_of
from tiny_gguf import Draft, random_blocks

from latentserve.kernels.quantized import alternate, dequantize, format_of
from latentserve.workers.check.random_weights import code_bits
from latentserve.workers.checkpoint.gguf.blocks import unpack
from latentserve.workers.checkpoint.gguf.reader import GgufCheckpoint
from latentserve.workers.checkpoint.gguf.types import tensor_type

QUANTIZED = [kind for kind in gguf.quants._type_traits if kind != Type.BF16]
KERNELS = "reference"  # The others are compared with it layout by layout, and take seconds to compile for each.
# By name: the model, how its file is laid out, and the tensors in each part.
CASES = {
    "v3 with k_b, split": ("v3", {}, 9),
    "v3 with all three, fused experts": ("v3", {"up": ("k_b", "v_b", "kv_b"), "fused_experts": True}, 0),
    "v2 with kv_b": ("v2", {"up": ("kv_b",)}, 0),
    "v32": ("v32", {}, 0),
    "glm5": ("glm5", {}, 0),
    "mistral4": ("mistral4", {"fused_experts": True}, 0),
    "llama": ("llama", {}, 0),
    "qwen2": ("qwen2", {}, 0),
    "qwen3": ("qwen3", {}, 0),
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # Some random scales are not numbers.
@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_every_type_keeps_its_values_and_nearly_its_size(kind, monkeypatch):
    monkeypatch.setattr("latentserve.workers.checkpoint.gguf.blocks.PIECE", 7 * 2048)
    shape = gguf.quant_shape_to_byte_shape((64, 2048), kind)
    data = np.random.default_rng(0).integers(0, 255 if kind.name == "NVFP4" else 256, shape, np.uint8)
    expected = gguf.quants.dequantize(data, kind)
    weight = unpack(tensor_type(kind, ""), data)
    finite = np.isfinite(expected)
    assert finite.mean() > 0.85
    assert np.array_equal(weight.dequantize().numpy()[finite], expected[finite])
    assert int(weight.codes.max()) < 2 ** code_bits(weight.format)
    for steps in (weight.steps, weight.offset_steps):
        assert steps is None or int(steps.max()) < 2**weight.format.step_bits
    assert weight.format.row_bytes(2048) <= (1.23 if kind == Type.TQ1_0 else 1.1) * shape[1]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """By case: its first part, and transformers' logits."""
    found = {}
    for case, (name, layout, tensors_per_part) in CASES.items():
        draft = Draft(name, **layout)
        path = draft.write(tmp_path_factory.mktemp("gguf") / "model.gguf", tensors_per_part)
        found[case] = path, score_on_ranks.logits_of(draft.model)
    return found


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_logits_match_transformers_on_one_rank_and_on_two(files, dequantize_once, case, ranks):
    path, expected = files[case]
    limits = {"cache_tokens": 256, "max_num_seqs": 2, "max_num_batched_tokens": 256}
    with open_group(path, ranks, kernels=KERNELS, **limits) as [leader, *_]:
        for logits in score_on_ranks.score_all(leader).values():
            torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)


def test_each_rank_reads_its_slices_in_the_formats_that_the_plan_counts(files):
    source = GgufCheckpoint(files["v3 with k_b, split"][0])
    model = source.model
    assert format_named(model, "model.embed_tokens.weight") and format_named(model, "lm_head.weight")
    assert format_named(model, "model.layers.1.mlp.experts.7.up_proj.weight")
    assert not format_named(model, "model.layers.1.mlp.shared_experts.up_proj.weight")
    for rank in range(3):
        for name, part in weights_of(model, rank, 3).items():
            weight = source.read(name, part.rows, part.columns)
            format = model.format_of(part)
            assert format_of(weight) == (format and format.from_column(part.columns.start if part.columns else 0))
            expected = dequantize(source.read(name))
            for dimension, cut in enumerate([part.rows, part.columns]):
                expected = expected if cut is None else expected.narrow(dimension, cut.start, len(cut))
            assert torch.equal(dequantize(weight), expected)


def test_gate_and_up_that_differ_only_in_their_codebooks_stay_in_four_bits(tmp_path):
    draft = Draft("qwen2", ["IQ2_XS"])
    data = random_blocks(Type.IQ2_S, (768, 256), 0.1)
    draft.tensors["blk.0.ffn_up.weight"] = data, Type.IQ2_S
    source = GgufCheckpoint(draft.write(tmp_path / "model.gguf"))
    pair = alternate(*(source.read(f"model.layers.0.mlp.{name}_proj.weight") for name in ("gate", "up")))
    assert pair.format == format_named(source.model, "model.layers.0.mlp.up_proj.weight")
    assert np.array_equal(pair.dequantize()[1::2], gguf.quants.dequantize(data, Type.IQ2_S))


def test_nvfp4_is_multiplied_by_each_expert_s_scale(tmp_path):
    draft = Draft("v2", ["F16"])
    data = np.random.default_rng(0).integers(0, 127, (8, 256, 256 // 64 * 36), np.uint8)
    scales = np.linspace(0.1, 0.8, 8, dtype=np.float32)
    draft.tensors["blk.1.ffn_down_exps.weight"] = data, Type.NVFP4
    draft.tensors["blk.1.ffn_down_exps.scale"] = draft.tensors["blk.1.ffn_down_exps.input_scale"] = scales, Type.F32
    source = GgufCheckpoint(draft.write(tmp_path / "model.gguf"))
    for start in (96, 112):
        weight = source.read("model.layers.1.mlp.experts.5.down_proj.weight", None, range(start, 256))
        expected = gguf.quants.dequantize(data, Type.NVFP4)[5, :, start:] * scales[5]
        np.testing.assert_allclose(dequantize(weight), expected, rtol=1e-6)


def with_newer_types(draft, path, monkeypatch, tensors):
    """`tensors` holds bytes and a type's number. The package can write a type once it knows its size."""
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, 42, (64, 18))
    monkeypatch.setitem(gguf.GGML_QUANT_SIZES, 43, (1, 1))
    draft.tensors |= tensors
    draft.write(path)
    monkeypatch.undo()
    return path


def test_fp8_tensors_with_their_scales_give_transformers_logits(tmp_path, monkeypatch):
    draft = Draft("v2", ["F32"], up=("kv_b",))
    layer = draft.model.model.layers[1]
    gate, up = layer.mlp.experts.gate_up_proj.data.chunk(2, dim=1)
    matrices = {"ffn_gate_exps": gate, "ffn_up_exps": up, "ffn_down_exps": layer.mlp.experts.down_proj.data}
    matrices = {f"blk.1.{name}": matrix for name, matrix in matrices.items()}
    matrices["blk.1.attn_output"] = layer.self_attn.o_proj.weight.data
    matrices["token_embd"] = draft.model.model.embed_tokens.weight.data
    tensors = {}
    for name, matrix in matrices.items():
        scales = matrix.abs().amax((-2, -1), keepdim=True) / 448
        codes = (matrix / scales).to(torch.float8_e4m3fn)
        matrix.copy_(codes.float() * scales)
        tensors[f"{name}.weight"] = codes.view(torch.uint8).numpy(), 43
        tensors[f"{name}.scale"] = scales.flatten().numpy(), Type.F32
    path = with_newer_types(draft, tmp_path / "model.gguf", monkeypatch, tensors)
    rank = open_rank(path, cache_tokens=256, max_num_seqs=2, max_num_batched_tokens=256)
    found = score_on_ranks.score(rank, score_on_ranks.SCHEDULES["prefill"])
    rank.close()
    torch.testing.assert_close(found, score_on_ranks.logits_of(draft.model), atol=1e-3, rtol=0)
    for start in (96, 128):
        weight = GgufCheckpoint(path).read("model.layers.1.self_attn.o_proj.weight", None, range(start, 256))
        assert torch.equal(dequantize(weight), matrices["blk.1.attn_output"][:, start:])


def test_q2_0_has_a_scale_and_then_four_codes_to_a_byte(tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    codes = random.integers(0, 4, (256, 4, 16, 4), np.uint8)
    scales = random.normal(size=(256, 4, 1)).astype(np.float16)
    packed = (codes << np.array([0, 2, 4, 6], np.uint8)).sum(-1, dtype=np.uint8)
    data = np.concatenate([scales.view(np.uint8), packed], axis=-1).reshape(256, -1)
    tensors = {"blk.0.attn_output.weight": (data, 42)}
    path = with_newer_types(Draft("v2", ["F16"]), tmp_path / "model.gguf", monkeypatch, tensors)
    weight = GgufCheckpoint(path).read("model.layers.0.self_attn.o_proj.weight", None, range(32, 256))
    expected = (codes.reshape(256, 4, 64).astype(np.float32) - 1) * scales
    assert np.array_equal(dequantize(weight), expected.reshape(256, 256)[:, 32:])


def test_queries_keys_and_values_may_share_a_tensor(tmp_path):
    draft = Draft("qwen2", ["Q8_0"], num_key_value_heads=2)
    for kind in ("weight", "bias"):
        data, types = zip(*(draft.tensors.pop(f"blk.1.attn_{name}.{kind}") for name in "qkv"), strict=True)
        draft.tensors[f"blk.1.attn_qkv.{kind}"] = np.concatenate(data), types[0]
    source = GgufCheckpoint(draft.write(tmp_path / "model.gguf"))
    for name, expected in draft.model.state_dict().items():
        assert torch.equal(dequantize(source.read(name, range(64, 128))), expected[64:128])


def test_a_file_s_pages_are_let_go_once_they_are_read(files):
    path = files["v2 with kv_b"][0]
    source = GgufCheckpoint(path)

    def resident():
        sizes = re.findall(rf"{re.escape(str(path))}\n.*?Rss: +(\d+)", Path("/proc/self/smaps").read_text(), re.DOTALL)
        return sum(map(int, sizes))

    norm = source.read("model.norm.weight")
    assert norm.sum() and resident()
    del norm
    for name in weights_of(source.model):
        dequantize(source.read(name)).sum()
    assert resident() == 0


def test_the_fingerprint_covers_every_part(tmp_path):
    draft = Draft("qwen2", ["Q8_0"])
    first = draft.write(tmp_path / "model.gguf", 20)
    before = GgufCheckpoint(first).fingerprint(False, bool)
    assert GgufCheckpoint(max(tmp_path.iterdir())).fingerprint(False, bool) == before
    draft.tensors["output.weight"][0][:] = 0
    assert GgufCheckpoint(draft.write(tmp_path / "model.gguf", 20)).fingerprint(False, bool) != before
