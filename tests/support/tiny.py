"""Small seeded checkpoints in the published layouts, written and scored by transformers."""

import importlib.util
import json
from pathlib import Path

import torch
import transformers
from published import publish
from quantizers import compressed, group
from shapes import FP8
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from latentserve.workers.check import small_models
from latentserve.workers.check.small_models import COMMON as COMMON
from latentserve.workers.check.small_models import INDEXED, YARN, randomize
from latentserve.workers.check.small_models import (
    VOCABULARY as VOCABULARY,  # 3 special tokens, 256 bytes, and spare rows.
)

# It hides its marker, or a random model would be let begin thoughts that it never ends.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}: {{ message.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant: {{ '<' ~ 'think>' if thinking }}{% endif %}"
)
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 64}
LONGROPE = dict.fromkeys(["short_factor", "long_factor"], [1.0, 1.5, 4.0, 9.0])  # noqa: RUF024
LONGROPE |= {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 2560}
# Quantizers want whole groups. On two ranks, the columns are cut inside a block of 256, and inside a group of 64.
IN_GROUPS = {
    "hidden_size": 128, "intermediate_size": 320, "moe_intermediate_size": 64, "q_lora_rank": 64, "kv_lora_rank": 64,
    "v_head_dim": 32, "num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1,
}  # fmt: skip
# Queries grow at positions 64 and 128.
MISTRAL_YARN = YARN | {"mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
CONFIGS = small_models.CONFIGS | {
    "v3-plain": (
        "DeepseekV3Config",
        # With 3 ranks, one has no head, and experts are too narrow to split.
        {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "norm_topk_prob": False, "rope_interleave": False}
        | {
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "moe_intermediate_size": 24,
            "tie_word_embeddings": True,
        },
    ),
    "v2": (
        "DeepseekV2Config",
        {"q_lora_rank": 36, "topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 2}
        | {"rope_parameters": YARN},
    ),
    "v2-lite": ("DeepseekV2Config", {"q_lora_rank": None, "topk_method": "greedy", "rope_parameters": YARN}),
    "kimi": ("DeepseekV3Config", {"q_lora_rank": 36, "n_group": 1, "topk_group": 1, "rope_parameters": YARN}),
    "glm": ("Glm4MoeLiteConfig", {"q_lora_rank": 36, "n_group": 1, "topk_group": 1}),
    "glm5": (
        "GlmMoeDsaConfig",
        INDEXED | {"num_hidden_layers": 4, "indexer_types": ["full", "shared", "full", "shared"]},
    ),
    "glm5-next": (
        "Glm5NextTextConfig",
        INDEXED
        | {"num_hidden_layers": 4, "qk_rope_head_dim": 0, "index_kpool": 4, "swiglu_limit": 0.75, "pad_token_id": None}
        | {"layer_types": ["linear_attention", "indexed_attention", "indexed_attention", "linear_attention"]}
        | {"indexer_types": ["full", "full", "shared", "full"], "mlp_layer_types": ["dense", *["sparse"] * 3]}
        | {"linear_num_heads": 5, "linear_head_dim": 12, "rms_norm_eps": 1e-3, "hc_eps": 1e-2, "hc_sinkhorn_iters": 3},
    ),
    "minicpm3": (
        "MiniCPM3Config",
        {"q_lora_rank": 36, "scale_emb": 12, "scale_depth": 1.4, "dim_model_base": 20, "rope_parameters": LONGROPE},
    ),
    "sarvam": ("SarvamMLAConfig", {"rope_scaling": YARN | {"rope_type": "deepseek_yarn"}}),
    "ling": (
        "BailingHybridConfig",
        {"q_lora_rank": 36, "num_local_experts": 8, "n_group": 4, "topk_group": 2, "layer_group_size": 2}
        | {"head_dim": 12, "expert_swiglu_limit_list": [0, 0.5, 0], "share_expert_swiglu_limit_list": [0, 0, 0.75]}
        | {"pad_token_id": None},
    ),
    "youtu": ("YoutuConfig", {"q_lora_rank": 36}),
    # Two groups on three ranks repeat; three on two split unevenly.
    "llama": ("LlamaConfig", {"num_attention_heads": 4, "num_key_value_heads": 2, "rope_parameters": LLAMA3}),
    "mistral": ("MistralConfig", {"num_key_value_heads": 1, "sliding_window": 41}),
    "qwen2": ("Qwen2Config", {"num_attention_heads": 4, "num_key_value_heads": 4}),
    "qwen3": ("Qwen3Config", {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 12}),
    # Last blocks are ragged, and on three ranks the experts are dealt out whole.
    "v3-fp8": (
        "DeepseekV3Config",
        {"hidden_size": 200, "intermediate_size": 384, "moe_intermediate_size": 300, "q_lora_rank": 136}
        | {"kv_lora_rank": 144, "v_head_dim": 64, "n_group": 4, "topk_group": 2, "rope_parameters": YARN},
    ),
    "qwen3-fp8": ("Qwen3Config", {"hidden_size": 200, "head_dim": 32, "num_attention_heads": 10}),
    "v32-fp8": (
        "DeepseekV32Config",
        INDEXED | {"hidden_size": 200, "q_lora_rank": 136, "n_group": 4, "topk_group": 2, "num_hidden_layers": 2},
    ),
    "kimi-k25": ("DeepseekV3Config", IN_GROUPS | {"rope_parameters": YARN}),
    "mistral4": (
        "Mistral4Config",
        {"q_lora_rank": 36, "first_k_dense_replace": 0, "num_hidden_layers": 2, "rope_parameters": MISTRAL_YARN}
        | {"moe_intermediate_size": 136},  # Two ranks cut the experts' columns, and three deal them out whole.
    ),
    # Layers 2 and 5 are unrotated. Choices pass between the two kinds, and a layer that shares rows may choose.
    "mistral-large4": (
        "MistralLarge4TextConfig",
        {key: each for key, each in INDEXED.items() if key != "q_lora_rank"}
        | {"num_hidden_layers": 7, "no_rope_layers": [1, 1, 0, 1, 1, 0, 1], "kv_source_layers": [0, 1, 2, 3, 3, 2, 6]}
        | {"indexer_types": ["full", "full", "full", "shared", "full", "shared", "full"], "rms_norm_eps": 1e-2}
        | {"n_group": 4, "topk_group": 2, "final_logit_softcapping": 3.0, "rope_parameters": YARN},
    ),
    "v3-compressed": ("DeepseekV3Config", IN_GROUPS),
    "v3-nvfp4": ("DeepseekV3Config", IN_GROUPS),
    "v3-awq": ("DeepseekV3Config", IN_GROUPS | {"v_head_dim": 64, "moe_intermediate_size": 128}),
    "v3-desc-act": ("DeepseekV3Config", IN_GROUPS | {"v_head_dim": 48, "moe_intermediate_size": 128}),
    "qwen2-gptq": ("Qwen2Config", IN_GROUPS | {"num_attention_heads": 4, "num_key_value_heads": 4}),
}
MIXED = compressed(
    group(["Linear"], "pack-quantized", num_bits=4, strategy="group", group_size=32),
    group(["Embedding", "re:.*q_._proj"], "pack-quantized", num_bits=4, group_size=32, symmetric=False),
    group(["re:.*shared_experts", "re:.*o_proj"], "int-quantized", num_bits=8, strategy="channel"),
    group(["re:.*kv_b_proj"], "float-quantized", num_bits=8, type="float", strategy="tensor"),
    ignore=["lm_head", "model.layers.0.mlp.up_proj", "re:.*experts.2.down"],
)
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "exclude_modules": ["model.layers.0.self_attn.q*"]}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": ["kv_a_proj_with_mqa"]}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 64, "lm_head": True}
KIMI_INT4 = compressed(
    group(["Linear"], "pack-quantized", num_bits=4, strategy="group", group_size=32),
    ignore=["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
)
MISTRAL_FP8 = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
MISTRAL_FP8 |= {"modules_to_not_convert": ["model.vision_tower", "model.multi_modal_projector", "lm_head"]}
UNWRITABLE = [] if importlib.util.find_spec("compressed_tensors") else ["v3-compressed", "v3-nvfp4", "kimi-k25"]
UNWRITABLE += [name for name, (kind, _) in CONFIGS.items() if not hasattr(transformers, kind)]
# These are written as their makers publish them, with these changes to config.json.
PUBLISHED = {
    "kimi": {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"}},
    "v3-fp8": FP8,
    "qwen3-fp8": FP8,
    "v32-fp8": {"quantization_config": FP8["quantization_config"] | {"scale_fmt": "ue8m0"}},
    "kimi-k25": {"model_type": "kimi_k2", "quantization_config": KIMI_INT4},
    "mistral4": {"quantization_config": MISTRAL_FP8},
    "v3-compressed": {"quantization_config": MIXED},
    "v3-nvfp4": {"quantization_config": NVFP4},
    "v3-awq": {"quantization_config": AWQ},
    "qwen2-gptq": {"quantization_config": GPTQ},
    "v3-desc-act": {"quantization_config": GPTQ | {"desc_act": True}},
}
WRAPPERS = {"kimi-k25": "kimi_k25", "mistral4": "mistral3"}
SMALL_TOWER = {"depth": 1, "num_heads": 1, "patch_size": 2}
SMALL_TOWER |= dict.fromkeys(["hidden_size", "intermediate_size", "out_hidden_size", "projection_intermediate_size"], 8)
SMALL_PIXTRAL = {"model_type": "pixtral", "hidden_size": 8, "intermediate_size": 8, "patch_size": 2, "image_size": 4}
SMALL_PIXTRAL |= {"num_hidden_layers": 1, "num_attention_heads": 1}


def random_model(name, **changes):
    kind, own = CONFIGS[name]
    config = small_models.config_of(kind, own | changes)
    torch.manual_seed(0)
    own_class = getattr(transformers, kind.replace("Config", "ForCausalLM"), None)
    if kind == "Glm5NextTextConfig":  # Only the model with a vision tower has a head.
        config = transformers.Glm5NextConfig(text_config=config, vision_config=dict(SMALL_TOWER))
        own_class = transformers.Glm5NextForConditionalGeneration
    if kind == "MistralLarge4TextConfig":
        config = transformers.MistralLarge4Config(text_config=config, vision_config=dict(SMALL_PIXTRAL))
        own_class = transformers.MistralLarge4ForConditionalGeneration
    return randomize(own_class(config) if own_class else transformers.AutoModelForCausalLM.from_config(config))


def byte_tokenizer(template=TEMPLATE):
    """One token per byte, so that every character beyond ASCII is split over tokens."""
    special = ["<s>", "</s>", "<turn>"]
    pieces = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def write(name, folder, **changes):
    random_model(name, **changes).save_pretrained(folder / "plain" if name in PUBLISHED else folder)
    if name in PUBLISHED:
        publish(folder / "plain", folder, PUBLISHED[name], keep_source=False, wrapper=WRAPPERS.get(name))
    byte_tokenizer().save_pretrained(folder)
    return folder


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def plain(folder):
    """The same model as transformers saves it, in floats."""
    return folder / "plain" if Path(folder, "plain").exists() else folder


def oracle(folder, dtype=torch.float32):
    model = small_models.oracle(plain(folder), dtype)
    config = model.config
    if config.model_type == "mistral4":  # Mistral's params.json leaves the softmax as it is; transformers sharpens it.
        for layer in model.model.layers:
            layer.self_attn.scaling = (config.qk_nope_head_dim + config.qk_rope_head_dim) ** -0.5
    return model


def greedy(model, prompt, count):
    tokens = list(prompt)
    with torch.inference_mode():
        for _ in range(count):
            tokens.append(int(model(torch.tensor([tokens])).logits[0, -1].argmax()))
    return tokens[len(prompt) :]
