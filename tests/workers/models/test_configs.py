"""What the configs of this year's models mean, and which are refused. Each states a published config's facts."""

import json
import math

import pytest
import shapes
import torch
from shapes import format_named, weights_of

from latentserve.workers.checkpoint.load import read_model_spec
from latentserve.workers.checkpoint.manifest import declared_model
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.protocol.startup import Options, StartupError

INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
V3_2 = shapes.V3 | INDEXER | shapes.FP8 | {"model_type": "deepseek_v32"}
GLM_5 = shapes.V3 | INDEXER | {
    "model_type": "glm_moe_dsa", "vocab_size": 154880, "num_hidden_layers": 78, "hidden_size": 6144,
    "intermediate_size": 12288, "num_attention_heads": 64, "num_key_value_heads": 64, "q_lora_rank": 2048,
    "qk_nope_head_dim": 192, "v_head_dim": 256, "index_n_heads": 32, "n_group": 1, "topk_group": 1,
}  # fmt: skip
GLM_5_2 = GLM_5 | {"head_dim": 192, "index_topk_freq": 4, "index_skip_topk_offset": 3}
KIMI_K2 = shapes.V3 | {
    "model_type": "kimi_k2", "vocab_size": 163840, "num_attention_heads": 64, "num_key_value_heads": 64,
    "first_k_dense_replace": 1, "n_routed_experts": 384, "n_group": 1, "topk_group": 1,
}  # fmt: skip
KIMI_K2_5 = {"model_type": "kimi_k25", "text_config": KIMI_K2}
MISTRAL_YARN = {
    "rope_type": "yarn", "rope_theta": 1e4, "factor": 128.0, "original_max_position_embeddings": 8192,
    "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1,
}  # fmt: skip
MISTRAL_4 = {
    "model_type": "mistral4", "vocab_size": 131072, "num_hidden_layers": 36, "hidden_size": 4096, "head_dim": 128,
    "num_attention_heads": 32, "q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 64, "v_head_dim": 128, "n_routed_experts": 128, "num_experts_per_tok": 4,
    "moe_intermediate_size": 2048, "first_k_dense_replace": 0, "rope_parameters": MISTRAL_YARN,
}  # fmt: skip
MISTRAL_SMALL_4 = {"model_type": "mistral3", "text_config": MISTRAL_4, "dtype": "bfloat16"}


def parameters(model):
    return sum(weight.size for weight in weights_of(model).values())


@pytest.mark.parametrize(
    ("config", "published"),
    [(V3_2, 671e9), (GLM_5, 744e9), (KIMI_K2_5, 1.026e12), (MISTRAL_SMALL_4, 119e9)],
    ids=["V3.2", "GLM-5", "Kimi K2.5", "Mistral Small 4"],
)
def test_a_text_model_has_its_published_size(config, published):
    assert parameters(declared_model(config)) == pytest.approx(published, rel=0.002)


@pytest.mark.parametrize(("config", "in_files"), [(GLM_5, 753_864_139_008), (GLM_5_2, 753_329_940_480)])
def test_glm_5_and_its_mtp_layer_are_all_that_its_files_hold(config, in_files):
    model = declared_model(config)
    further = [part.size for part in by_name(model.mtp_weights()).values()]
    assert parameters(model) + sum(further) == in_files


def test_yarn_added_to_glm_5_2_turns_the_rotary_key_alone():
    yarn = {"rope_type": "yarn", "rope_theta": 8e6, "factor": 2.0, "original_max_position_embeddings": 4096}
    assert declared_model(GLM_5_2 | {"rope_parameters": yarn}).mixers[0].rotary.table(3).shape == (3, 32, 2)


def test_mistrals_queries_grow_at_each_multiple_of_its_original_context():
    factors = declared_model(MISTRAL_SMALL_4).mixers[0].query_scaling.factors(torch.tensor([0, 8191, 8192, 262143]))
    assert factors.tolist() == pytest.approx([1, 1, 1 + 0.1 * math.log(2), 1 + 0.1 * math.log(32)])


@pytest.mark.parametrize(("apply_scale", "scale"), [(False, 0.088388), (True, 0.194969), (None, 0.088388)])
def test_mistrals_softmax_is_sharpened_only_if_its_own_params_say_so(tmp_path, apply_scale, scale):
    (tmp_path / "config.json").write_text(json.dumps(MISTRAL_SMALL_4))
    if apply_scale is not None:
        (tmp_path / "params.json").write_text(json.dumps({"yarn": {"factor": 128, "apply_scale": apply_scale}}))
    [mixer] = read_model_spec(tmp_path, Options()).mixers
    assert mixer.scale == pytest.approx(scale, abs=1e-6)
    assert mixer.rotary.waves()[1] == 1


def test_a_quantizations_lists_may_name_modules_under_the_prefix():
    ignore = ["language_model.lm_head", "language_model.model.layers.1.self_attn*", "vision_tower*"]
    nvfp4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ignore}
    model = declared_model(KIMI_K2_5 | {"quantization_config": nvfp4})
    assert not format_named(model, "lm_head.weight")
    assert not format_named(model, "model.layers.1.self_attn.o_proj.weight")
    assert format_named(model, "model.layers.1.mlp.experts.0.up_proj.weight").bits == 4


@pytest.mark.parametrize(
    "pattern",
    ["language_model.*self_attn", r"^model\.language_model.+self_attn", r".*language_model\.model\.layers.*self_attn"],
)
def test_a_pattern_under_the_prefix_still_finds_its_modules(pattern):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 32}}
    int4 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"all": group}}
    model = declared_model(KIMI_K2_5 | {"quantization_config": int4 | {"ignore": [f"re:{pattern}"]}})
    assert not format_named(model, "model.layers.1.self_attn.o_proj.weight")
    assert format_named(model, "model.layers.1.mlp.experts.0.up_proj.weight").bits == 4


@pytest.mark.parametrize(("config", "flag"), [(V3_2, None), (GLM_5, "int4"), (GLM_5, "int8"), (GLM_5, "fp8")])
def test_an_indexer_is_quantized_but_for_the_weights_of_its_heads(tmp_path, config, flag):
    (tmp_path / "config.json").write_text(json.dumps(config))
    model = read_model_spec(tmp_path, Options(quantization=flag))
    modules = ["wq_b", "wk", "k_norm", "weights_proj"]
    quantized = [name for name in modules if format_named(model, f"model.layers.0.self_attn.indexer.{name}.weight")]
    assert quantized == ["wq_b", "wk"]


REFUSED = {
    "LongCat-Flash .* two attention blocks": {"model_type": "longcat_flash"},
    "'ministral3' is not supported": MISTRAL_SMALL_4 | {"text_config": {"model_type": "ministral3"}},
    "has no text_config": {"model_type": "kimi_k25"},
    "sets index_topk, but the model type 'deepseek_v3'": shapes.V3 | INDEXER,
    "sets index_topk, but the model type 'kimi_k2'": KIMI_K2_5 | {"text_config": KIMI_K2 | INDEXER},
    "partial_rotary_factor to 0.5; only 1": shapes.QWEN3 | {"partial_rotary_factor": 0.5},
    "partial_rotary_factor to 1.0; only 0.5": MISTRAL_4
    | {"rope_parameters": MISTRAL_YARN | {"partial_rotary_factor": 1.0}},
    "scoring_func to 'sigmoid'": MISTRAL_4 | {"scoring_func": "sigmoid"},
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_would_be_computed_wrongly_is_refused_by_its_cause(message):
    with pytest.raises(StartupError, match=message) as refusal:
        declared_model(REFUSED[message])
    assert "V3.2" not in str(refusal.value)
