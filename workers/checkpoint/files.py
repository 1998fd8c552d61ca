"""The files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from latentserve.workers.protocol.startup import StartupError

INDEX = "model.safetensors.index.json"
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
RENAMED = {"w_bit": "bits", "q_group_size": "group_size"}  # From quant_config.json.


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise StartupError(f"{path} must hold a JSON object.")
    return content


def read_config(path: Path) -> dict[str, Any]:
    """A config.json, with the quantisation that some tools declare only in a file beside it."""
    config = read_json(path)
    declared = config.get("quantization_config") or {}
    for name, method in SIDE_FILES.items():
        is_open = isinstance(declared, dict) and (not declared or declared.get("quant_method") == method)
        if is_open and (side := path.with_name(name)).exists():
            details = {RENAMED.get(key, key): value for key, value in read_json(side).items()}
            stated = {key: value for key, value in declared.items() if value is not None}
            return config | {"quantization_config": {"quant_method": method} | details | stated}
    return config


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor."""
    return dict(read_json(folder / INDEX).get("weight_map", {}))


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        return [folder / name for name in sorted(set(read_index(folder).values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(f"{folder} has no .safetensors files and no GGUF; .bin and other formats are not supported.")
