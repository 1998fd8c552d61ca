"""Checkpoints whose files differ from the decoder's table: prefixes, vision towers, stacks and spare tensors."""

import json
import shutil

import pytest
import shapes
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file
from shapes import format_named, weights_of

from latentserve.kernels.quantized import dequantize
from latentserve.workers.check.random_weights import fp8_blocks
from latentserve.workers.checkpoint.load import read_model_spec
from latentserve.workers.checkpoint.reader import Checkpoint
from latentserve.workers.inspection import prepare
from latentserve.workers.protocol.startup import Options, StartupError

VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
STACK = "model.layers.1.mlp.experts.gate_up_proj"


def tensors_of(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def rewritten(source, target, tensors):
    shutil.copy(source / "config.json", target)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "model.safetensors")
    return target


def assert_same_weights(source, state):
    """`state` is that of transformers' text model, which stacks the experts."""
    for name in weights_of(source.model):
        block, is_routed, rest = name.partition(".experts.")
        if is_routed:
            expert, matrix, _ = rest.split(".")
            gate, up = state[f"{block}.experts.gate_up_proj"].chunk(2, dim=1)
            stacks = {"gate_proj": gate, "up_proj": up, "down_proj": state[f"{block}.experts.down_proj"]}
        assert torch.equal(dequantize(source.read(name)), stacks[matrix][int(expert)] if is_routed else state[name]), (
            name
        )


@pytest.mark.parametrize("as_published", [True, False], ids=["published names", "module names"])
@pytest.mark.parametrize(("wrapper", "text"), [("Mistral3", "mistral4"), ("Mistral3", "mistral"), ("Kimi_K25", "v3")])
def test_the_text_model_is_read_from_what_transformers_saves_with_a_vision_tower(tmp_path, wrapper, text, as_published):
    inner = tiny.random_model(text)
    config = getattr(transformers, f"{wrapper}Config")(
        text_config=inner.config, vision_config=dict(VISION), tie_word_embeddings=False
    )
    whole = getattr(transformers, f"{wrapper}ForConditionalGeneration")(config)
    whole.model.language_model = inner.model
    whole.lm_head = inner.lm_head
    whole.save_pretrained(tmp_path, save_original_format=as_published)
    assert any("vision_tower" in name for name in tensors_of(tmp_path))
    assert_same_weights(Checkpoint(tmp_path), inner.state_dict())


def test_a_stack_with_a_scale_for_each_expert_stays_in_fp8(checkpoint):
    source = Checkpoint(checkpoint("mistral4"))
    assert tensors_of(checkpoint("mistral4"))[f"language_model.{STACK}_scale_inv"].shape == (8, 1, 1)
    for model in (source.model, read_model_spec(checkpoint("mistral4"), Options())):
        assert format_named(model, "model.layers.1.mlp.experts.7.up_proj.weight").e4m3
        assert not format_named(model, "lm_head.weight")
    assert_same_weights(source, tensors_of(tiny.plain(checkpoint("mistral4"))))


def stacked_in_blocks(folder, width):
    model = tiny.random_model("mistral4", moe_intermediate_size=width)
    model.config.quantization_config = shapes.FP8["quantization_config"]
    model.config.save_pretrained(folder)
    state = model.state_dict()
    stored, meant = zip(*map(fp8_blocks, state[STACK]), strict=True)
    stacks = {STACK + key.removeprefix("weight"): torch.stack([each[key] for each in stored]) for key in stored[0]}
    save_file(state | stacks, folder / "model.safetensors")
    return state | {STACK: torch.stack(meant)}


def test_a_stacks_blocks_are_halved_between_gate_and_up_unless_one_holds_both(tmp_path):
    expected = stacked_in_blocks(tmp_path, 256)
    assert_same_weights(Checkpoint(tmp_path), expected)
    stacked_in_blocks(tmp_path, 200)
    with pytest.raises(StartupError, match="serves both gate and up rows"):
        Checkpoint(tmp_path)


def test_a_stack_of_too_few_experts_is_refused(checkpoint, tmp_path):
    tensors = tensors_of(source := tiny.plain(checkpoint("mistral4")))
    with pytest.raises(StartupError, match=r"gate_up_proj has the shape \[7, 272, 80\].* 8 experts"):
        Checkpoint(rewritten(source, tmp_path, tensors | {STACK: tensors[STACK][1:]}))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e8m0fnu, torch.uint8], ids=str)
def test_scales_that_are_powers_of_two_may_be_stored_as_exponents(checkpoint, tmp_path, dtype):
    tensors = tensors_of(source := checkpoint("v32-fp8"))
    for name in tensors:
        if name.endswith("scale_inv") and dtype != torch.float32:
            tensors[name] = (tensors[name].log2() + 127).to(torch.uint8).view(dtype)
    assert_same_weights(Checkpoint(rewritten(source, tmp_path, tensors)), tiny.oracle(source).state_dict())


def test_a_byte_is_no_scale_unless_the_config_says_what_it_means(checkpoint, tmp_path):
    tensors = tensors_of(source := checkpoint("v3-fp8"))
    name = "model.layers.0.self_attn.o_proj.weight_scale_inv"
    with pytest.raises(StartupError, match="stored as U8"):
        Checkpoint(rewritten(source, tmp_path, tensors | {name: tensors[name].to(torch.uint8)}))


def test_an_indexer_in_a_layer_that_shares_a_choice_and_the_caches_scales_are_skipped(checkpoint, tmp_path):
    tensors = tensors_of(source := checkpoint("glm5"))
    spare = {name.replace(".0.", ".1."): each for name, each in tensors.items() if ".0.self_attn.indexer" in name}
    spare |= {f"model.layers.0.self_attn.{key}_proj.{key}_scale": torch.tensor(1.0) for key in "kv"}
    assert len(spare.keys() - tensors.keys()) == 7
    model = Checkpoint(rewritten(source, tmp_path, tensors | spare)).model
    assert [layer.mixer.has_indexer for layer in model.layers] == [True, False, True, False]


def test_an_mtp_layer_is_read_by_name_and_leaves_the_fingerprint_alone(checkpoint, tmp_path):
    tensors = tensors_of(source := checkpoint("v32-fp8"))
    own = {name: each for name, each in tensors.items() if "eh_proj" not in name}
    before = Checkpoint(rewritten(source, tmp_path, own)).fingerprint(False, bool)
    further = {name.replace("layers.1.", "layers.2."): each for name, each in own.items() if "layers.1." in name}
    further |= {"model.layers.2.eh_proj.weight": torch.randn(200, 400), "model.layers.2.enorm.weight": torch.ones(3)}
    save_file(further, tmp_path / "prediction.safetensors")
    weights = Checkpoint(tmp_path)
    assert weights.fingerprint(False, bool) == before
    assert torch.equal(weights.read("model.layers.2.eh_proj.weight"), further["model.layers.2.eh_proj.weight"])
    for module in ("mlp.experts.3.up_proj", "self_attn.indexer.wk"):
        copy, original = (weights.read(f"model.layers.{layer}.{module}.weight") for layer in (2, 1))
        assert copy.format.e4m3 and torch.equal(dequantize(copy), dequantize(original))
    with pytest.raises(StartupError, match=r"enorm\.weight of .* has the shape \[3\]"):
        weights.has_mtp_layer()


def test_mistrals_second_copy_of_the_weights_is_not_read(checkpoint, tmp_path):
    source = checkpoint("mistral4")
    rewritten(source, tmp_path, tensors_of(source))
    (tmp_path / "consolidated.safetensors").write_text("The same weights again.")
    assert Checkpoint(tmp_path).model.experts == 8
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(StartupError, match="Mistral's own layout"):
        Checkpoint(tmp_path)


def test_end_tokens_come_from_both_levels_of_a_config_and_from_the_generation_config(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("mistral4"), tmp_path / "model")
    (folder / "model-vision.safetensors").unlink()
    tiny.configure(folder, eos_token_id=7)
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": 9, "temperature": 0.7}))
    facts = prepare(Options(str(folder)), weights=True)
    assert facts.end_tokens == (1, 7, 9)
    assert facts.generation["temperature"] == 0.7
