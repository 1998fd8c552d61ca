"""Rewrites what transformers saved into the layout that DeepSeek publishes."""

import json

import torch
from quantisers import QUANTISERS
from safetensors.torch import load_file, save_file


def publish(source, target, changes, keep_source=True):
    """Older config keys, two files with an index, and a layer that predicts further tokens.

    With a quantization_config, the source's weights become the dequantised ones, unless it is to be kept.
    """
    config, tensors = json.loads((source / "config.json").read_text()), load_file(source / "model.safetensors")
    rope, layers = config.pop("rope_parameters"), config["num_hidden_layers"]
    config |= {"torch_dtype": config.pop("dtype"), "rope_theta": rope.pop("rope_theta"), "num_nextn_predict_layers": 1}
    config["rope_scaling"] = None if (kind := rope.pop("rope_type")) == "default" else rope | {"type": kind}
    (target / "config.json").write_text(json.dumps(config | changes))

    stored = tensors | {f"model.layers.{layers}.eh_proj.weight": torch.zeros(4, 8)}
    if details := changes.get("quantization_config"):
        matrices = {name.removesuffix(".weight"): each for name, each in tensors.items() if is_matrix(name, each)}
        for module, own, meant in QUANTISERS[details["quant_method"]](matrices, details):
            del stored[f"{module}.weight"]
            stored = {f"{module}.{key}": each for key, each in own.items()} | stored  # A real bias stays.
            tensors[f"{module}.weight"] = None if keep_source else meant.contiguous()
    if not keep_source:
        save_file(tensors, source / "model.safetensors", metadata={"format": "pt"})
    files = {name: f"model-0000{1 + number % 2}-of-000002.safetensors" for number, name in enumerate(stored)}
    for file in set(files.values()):
        save_file({name: stored[name] for name in stored if files[name] == file}, target / file)
    (target / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def is_matrix(name, tensor):
    return tensor.ndim == 2 and not name.endswith("mlp.gate.weight")
