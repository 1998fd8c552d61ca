"""A checkpoint folder: checked whole when it is opened, then read a slice at a time."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

from latentserve.workers.checkpoint.fingerprint import fingerprint
from latentserve.workers.messages import ModelFacts, StartupError
from latentserve.workers.model import architecture
from latentserve.workers.model.weights import tensor_shapes

INDEX = "model.safetensors.index.json"


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_json(folder / "config.json")
        self.model = architecture.parse(self.config)
        self.files: dict[str, Path] = {}
        expected = tensor_shapes(self.model)
        for path in weight_files(folder):
            for name, shape, dtype in headers(path):
                if name in expected:
                    check_tensor(name, shape, dtype, expected[name])
                    self.files[name] = path
                elif not self._unused(name):
                    raise StartupError(f"{path} holds the tensor {name!r}, for which config.json has no place.")
        if missing := [name for name in expected if name not in self.files]:
            raise StartupError(f"{folder} lacks {len(missing):,} of the model's tensors, such as {missing[0]}.")

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Tensor:
        index = tuple(slice(None) if part is None else slice(part.start, part.stop) for part in (rows, columns))
        # The tensor is a view of the mapped file, so only the slice is ever read. Mapping it anew each time lets
        # those pages go with the slice, instead of counting against the rank until the whole file is loaded.
        with safe_open(self.files[name], "pt") as file:
            whole = file.get_tensor(name)
        return whole[index[: whole.ndim]]

    def fingerprint(self, thorough: bool) -> str:
        return fingerprint(self.config, sorted(set(self.files.values())), thorough)

    def _unused(self, name: str) -> bool:
        """Layers past the last predict further tokens, which this decoder does not do."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        extra_layer = layer is not None and int(layer[1]) >= self.model.layers
        return extra_layer or name == "lm_head.weight" or name.endswith("rotary_emb.inv_freq")


def describe(folder: Path, max_context: int | None) -> ModelFacts:
    config, path = read_json(folder / "config.json"), folder / "generation_config.json"
    model, generation = architecture.parse(config), read_json(path) if path.exists() else {}
    ends = [source.get("eos_token_id") for source in (config, generation)]
    tokens = {token for end in ends if end is not None for token in (end if isinstance(end, list) else [end])}
    if strange := [token for token in tokens if token not in range(model.vocabulary)]:
        raise StartupError(f"The end token {strange[0]!r} of {folder} is not in its vocabulary.")
    context = model.context_under(max_context)
    return ModelFacts(str(folder), model.vocabulary, context, tuple(sorted(tokens)), generation)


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


def weight_files(folder: Path) -> list[Path]:
    if (folder / INDEX).exists():
        return [folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values()))]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    raise StartupError(f"{folder} has no .safetensors files; other formats of weights are not supported.")


def headers(path: Path) -> list[tuple[str, tuple[int, ...], str]]:
    try:
        with safe_open(path, "pt") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            return [(name, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()]
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing; download it again.") from error
    except (SafetensorError, OSError) as error:
        raise StartupError(f"{path} is cut short or damaged ({error}); download it again.") from error


def check_tensor(name: str, shape: tuple[int, ...], dtype: str, expected: tuple[int, ...]) -> None:
    if dtype not in ("BF16", "F16", "F32"):
        raise StartupError(f"The tensor {name} is stored as {dtype}, which is not supported.")
    if shape != expected:
        raise StartupError(f"The tensor {name} has the shape {list(shape)}, but config.json implies {list(expected)}.")
