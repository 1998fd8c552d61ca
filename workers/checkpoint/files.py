"""The files of a checkpoint folder."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from latentserve.workers.models.multimodal import is_vision, text_config, with_text_names
from latentserve.workers.protocol.startup import StartupError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ENTRY_FILES = (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")  # In transformers' order.
CONSOLIDATED = "consolidated*"  # Mistral publishes the same weights a second time, under names of its own.
SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
RENAMED = {"w_bit": "bits", "q_group_size": "group_size"}  # These are keys of quant_config.json.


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


def read_text_config(path: Path) -> dict[str, Any]:
    return with_mistral_params(text_config(read_json(path)), path.with_name("params.json"))


def with_mistral_params(config: dict[str, Any], path: Path) -> dict[str, Any]:
    """Add whether YaRN scales Mistral's softmax, which only params.json says. It becomes part of the fingerprint."""
    if config.get("model_type") != "mistral4":
        return config
    yarn = read_json(path).get("yarn") if path.exists() else None
    return {"apply_yarn_scaling": yarn.get("apply_scale", False) if isinstance(yarn, dict) else False} | config


def read_config(path: Path) -> dict[str, Any]:
    """The text model's config, with the quantization that some tools declare only in a file beside it."""
    config = read_text_config(path)
    declared = config.get("quantization_config") or {}
    for name, method in SIDE_FILES.items():
        is_open = isinstance(declared, dict) and (not declared or declared.get("quant_method") == method)
        if is_open and (side := path.with_name(name)).exists():
            details = {RENAMED.get(key, key): value for key, value in with_text_names(read_json(side)).items()}
            stated = {key: value for key, value in declared.items() if value is not None}
            return config | {"quantization_config": {"quant_method": method} | details | stated}
    return config


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict) or not files or not all(isinstance(name, str) for name in files.values()):
        raise StartupError(f"{path} has no weight_map that names the file of each tensor; download it again.")
    return files


def entry_file(folder: Path) -> Path | None:
    """Return the weight file or index that transformers would open. Any others are left from an earlier save."""
    config = folder / "config.json"
    if config.exists() and (named := read_json(config).get("transformers_weights")):
        return inside(folder, str(named))
    present = [folder / name for name in ENTRY_FILES if (folder / name).exists()]
    # An index that lists the single file is not stale: it adds a file to it, as for an MTP layer.
    if present[:2] == [folder / SINGLE, folder / INDEX] and extends_single_file(folder):
        return folder / INDEX
    return present[0] if present else None


def extends_single_file(folder: Path) -> bool:
    try:
        names = set(read_index(folder / INDEX).values())
    except StartupError:
        return False
    return SINGLE in names and all((folder / name).exists() for name in names)


def weight_files(folder: Path) -> list[Path]:
    """Return the weight files in order. If two hold a tensor of the same name, the later file wins."""
    if entry := entry_file(folder):
        return indexed_files(entry) if entry.suffix == ".json" else [entry]
    files = sorted(folder.glob("*.safetensors"))
    if readable := [path for path in files if not path.match(CONSOLIDATED)]:
        return readable
    if files:
        raise StartupError(f"{folder} has weights in Mistral's own layout alone; use a copy in transformers' layout.")
    raise StartupError(f"{folder} has no .safetensors files, no pytorch_model.bin and no GGUF.")


def indexed_files(index: Path) -> list[Path]:
    """Return the files that an index lists, except those that hold only a vision tower."""
    names = {file for tensor, file in read_index(index).items() if not is_vision(tensor)}
    return [inside(index.parent, name) for name in sorted(names, key=lambda name: (name == SINGLE, name))]


def inside(folder: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise StartupError(f"The checkpoint in {folder} names the file {name!r}, which is outside that folder.")
    return folder / name


class AdapterAsModel(StartupError):
    """What was named as a model is an adapter. `latentserve serve` then serves it on its base."""


def is_only_adapter(names: Iterable[str]) -> bool:
    """Whether these files are a peft adapter with no model. Some trainers leave the base's config.json beside it."""
    own = set(names)
    weights = {name for name in own if name in ENTRY_FILES or name.endswith(".safetensors")}
    has_model = bool(weights - {"adapter_model.safetensors"}) or not any("adapter_model." in name for name in own)
    return "adapter_config.json" in own and not ("config.json" in own and has_model)


def refuse_adapter(folder: Path) -> None:
    """Refuse a peft adapter as a model, even one beside a whole model, because transformers would apply it there."""
    config = folder / "adapter_config.json"
    if not config.exists():
        return
    is_alone = is_only_adapter(path.name for path in folder.iterdir())
    if not is_alone and not any(folder.glob("adapter_model.*")):
        return
    base = read_json(config).get("base_model_name_or_path") or "its base model"
    if is_alone:
        raise AdapterAsModel(f"{folder} holds a LoRA or other peft adapter for {base}; name that model here.")
    raise StartupError(
        f"{folder} holds both a model and a LoRA or other peft adapter for {base}. Move the adapter_* files to a "
        "folder of their own and serve that, or remove them if the weights beside them are merged already."
    )
