"""The files of a checkpoint folder."""

import json
from pathlib import Path
from typing import Any

from latentserve.workers.protocol.startup import StartupError

INDEX = "model.safetensors.index.json"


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
    """A config.json."""
    return read_json(path)


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(f"{folder} has no .safetensors files; GGUF, .bin and other formats are not supported.")
