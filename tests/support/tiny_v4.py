"""DeepSeek V4 as its publisher stores it, from transformers' model."""

import json
import re

import torch
from published import save_in_files
from quantizers import by_modelopt

from latentserve.workers.check.random_weights import fp8_blocks

RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
# From transformers' names to DeepSeek's, in this order.
NAMES = {
    r"^model\.": "", "embed_tokens": "embed", "lm_head": "head", r"hc_head\.hc": "hc_head",
    r"(attn|ffn)_hc\.": r"hc_\1_", "self_attn": "attn", "mlp": "ffn", "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm", r"compressor\.indexer\.(scorer\.|(?=q_b))": "indexer.",
    r"compressor\.indexer": "indexer.compressor", r"compressor\.gate_proj": "compressor.wgate",
    r"compressor\.kv_norm": "compressor.norm", "position_bias": "ape", "sinks": "attn_sink", "q_a_norm": "q_norm",
    r"(q_a|q_b|kv|o_a|o_b)_proj": r"w\1", "e_score_correction_bias": "bias",
    "gate_proj": "w1", "down_proj": "w2", r"\.up_proj": ".w3",
}  # fmt: skip
IN_FP8 = r".*\.(wq_a|wq_b|attn\.wkv|wo_a|wo_b|w[123])"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def published_tensors(model):
    """Views of the weights, under DeepSeek's names."""
    for name, tensor in model.state_dict().items():
        for pattern, replacement in NAMES.items():
            name = re.sub(pattern, replacement, name)
        stem, _, last = name.rpartition(".")
        if stem.endswith(".experts"):
            parts = ["w2"] if last == "w2" else ["w1", "w3"]
            for part, stack in zip(parts, tensor.chunk(len(parts), dim=1), strict=True):
                yield from ((f"{stem}.{number}.{part}.weight", own) for number, own in enumerate(stack))
        else:
            yield name, tensor


def published_config(config):
    own = json.loads(config.to_json_string(use_diff=False))
    yarn = own.pop("rope_parameters")["compress"]
    scaling = {key: yarn[key] for key in ("factor", "original_max_position_embeddings", "beta_fast", "beta_slow")}
    own["compress_ratios"] = [*map(RATIOS.get, own.pop("layer_types")), 0]  # The last is the MTP layer's.
    own["num_hash_layers"] = own.pop("mlp_layer_types").count("hash_moe")
    del own["compress_rates"], own["partial_rotary_factor"]
    return own | {"rope_scaling": scaling | {"type": "yarn"}, "architectures": ["DeepseekV4ForCausalLM"]}


def in_fp8(weight, block):
    tensors, meant = fp8_blocks(weight, "ue8m0", block)
    return {"weight": tensors["weight"], "scale": tensors["weight_scale_inv"].to(torch.float8_e8m0fnu)}, meant


def in_mxfp4(weight):
    groups = weight.unflatten(1, (-1, 32))
    scales = (groups.abs().amax(2, keepdim=True) / 6).log2().ceil().exp2()
    codes = ((groups / scales)[..., None] - E2M1).abs().argmin(3)
    low, high = codes.byte().view(len(weight), -1, 2).unbind(2)
    tensors = {"weight": (low | high << 4).view(torch.int8), "scale": scales[..., 0].to(torch.float8_e8m0fnu)}
    return tensors, (E2M1[codes] * scales).flatten(1)


def publish(model, folder, block=128, experts="fp4", nvfp4_layers=(), **changes):
    """The model's weights become the dequantized ones. With no `block`, nothing is quantized."""
    stored = {}
    for name, tensor in published_tensors(model):
        module = name.removesuffix(".weight")
        if not (block and re.fullmatch(IN_FP8, module)):
            stored[name] = tensor.clone()
            continue
        if ".experts." in name and int(name.split(".")[1]) in nvfp4_layers:
            [(_, own, meant)] = by_modelopt({"matrix": tensor}, {"exclude_modules": []})
        else:
            own, meant = in_mxfp4(tensor) if ".experts." in name and experts == "fp4" else in_fp8(tensor, block)
        stored |= {f"{module}.{key}": each for key, each in own.items()}
        tensor.copy_(meant)
    save_in_files(stored, [], folder)
    config = published_config(model.config)
    if block:
        details = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [block, block]}
        listed = {f"layers.{layer}.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16} for layer in nvfp4_layers}
        config |= {"expert_dtype": experts, "quantization_config": details | {"quantized_layers": listed}}
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder
