"""Rewrites what transformers saved into the layouts that its makers publish."""

import json
import re

import torch
from quantizers import QUANTIZERS
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
# By the outer model_type, one tensor of the vision tower and one of its projector.
VISION = {
    "kimi_k25": ["vision_tower.encoder.blocks.0.wqkv.weight", "mm_projector.proj.0.weight"],
    "mistral3": ["vision_tower.transformer.layers.0.attention.q_proj.weight", "multi_modal_projector.linear_1.weight"],
}


def publish(source, target, changes, keep_source=True, wrapper=None):
    """Two files with an index. As DeepSeek does it: older config keys, and a layer that predicts further tokens.

    With a quantization_config, the source's weights become the dequantized ones, unless it is to be kept.
    With a `wrapper`, the model is the text model of one of that model_type, and its vision weights have a file.
    """
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    stored = dict(tensors)
    if details := changes.get("quantization_config"):
        matrices = {name: each for name, each in tensors.items() if is_matrix(name, each)}
        modules = {name.removesuffix(".weight"): each for name, each in matrices.items()}
        for module, own, meant in QUANTIZERS[details["quant_method"]](modules, details):
            name = module if module in tensors else f"{module}.weight"
            del stored[name]
            stored = {stored_name(name, key): each for key, each in own.items()} | stored  # A real bias stays.
            tensors[name] = None if keep_source else meant.contiguous()
    if not keep_source:
        save_file(tensors, source / "model.safetensors", metadata={"format": "pt"})
    if wrapper != "mistral3":
        config = with_older_keys(config)
    if wrapper:
        stored = {f"language_model.{name}": each for name, each in stored.items()}
    else:
        config["num_nextn_predict_layers"] = 1
        stored.setdefault(f"model.layers.{config['num_hidden_layers']}.enorm.weight", torch.zeros(4))
    (target / "config.json").write_text(json.dumps(wrapped(config | changes, wrapper) if wrapper else config | changes))
    save_in_files(stored, VISION.get(wrapper, []), target)


def publish_as_moonshot(folder):
    """Give a saved Kimi Linear its maker's lists of layers, which count from 1, and its dense MLPs' names."""
    config = json.loads((folder / "config.json").read_text())
    kinds = list(enumerate(config.pop("layer_types"), 1))
    config["linear_attn_config"] = {
        "kda_layers": [number for number, kind in kinds if kind == "linear_attention"],
        "full_attn_layers": [number for number, kind in kinds if kind == "full_attention"],
        "num_heads": config.pop("linear_num_heads"),
        "head_dim": config.pop("linear_head_dim"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }
    config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
    config |= {"moe_router_activation_func": "sigmoid", "mla_use_nope": True, "rope_theta": 1e4, "rope_scaling": None}
    (folder / "config.json").write_text(json.dumps(config))
    tensors = load_file(folder / "model.safetensors")
    renamed = {re.sub(r"block_sparse_moe(?=\.\w+_proj)", "mlp", name): each for name, each in tensors.items()}
    save_file(renamed, folder / "renamed", metadata={"format": "pt"})
    (folder / "renamed").replace(folder / "model.safetensors")


def stored_name(weight, key):
    """A stack of experts is a parameter and no module, so the names of its scales continue its own."""
    if weight.endswith(".weight"):
        return weight.removesuffix("weight") + key
    return weight + (key.removeprefix("weight") if key.startswith("weight") else f"_{key}")


def with_older_keys(config):
    config = dict(config)
    rope = dict(config.pop("rope_parameters"))
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": rope.pop("rope_theta")}
    kind = rope.pop("rope_type")
    return config | {"rope_scaling": None if kind == "default" else rope | {"type": kind}}


def wrapped(config, wrapper):
    """Mistral states the dtype and the quantization outside the text_config, and Kimi inside."""
    outside = ["dtype", "quantization_config"] if wrapper == "mistral3" else []
    text = {key: value for key, value in config.items() if key not in outside}
    outer = {key: value for key, value in config.items() if key in outside}
    return outer | {"model_type": wrapper, "text_config": text, "vision_config": {}}


def save_in_files(tensors, vision, target):
    files = {name: f"model-0000{1 + number % 2}-of-000002.safetensors" for number, name in enumerate(tensors)}
    files |= dict.fromkeys(vision, "model-vision.safetensors")
    tensors = tensors | {name: torch.zeros(4, 8) for name in vision}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in tensors if files[name] == file}, target / file)
    (target / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def is_matrix(name, tensor):
    return tensor.ndim >= 2 and not name.endswith("mlp.gate.weight")
