"""What a checkpoint folder holds, checked whole against its config. This needs no torch, and reads no weights."""

import dataclasses
import math
import re
from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from latentserve.workers.checkpoint.files import INDEX, read_config, read_index, read_json, weight_files
from latentserve.workers.checkpoint.schemes.encodings import FLOATS, Encoding, Stored
from latentserve.workers.checkpoint.schemes.methods import declared_scheme
from latentserve.workers.checkpoint.schemes.scheme import Scheme
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.families import parse
from latentserve.workers.model.slices import parts
from latentserve.workers.protocol.startup import StartupError

LFS = b"version https://git-lfs"
# For rounding activations and the cache, which is not done in that way here.
CALIBRATION = re.compile(r"\.((input|output|activation|prob|q|k|v|kv)_(scale|global_scale|zero_point)|[kv]_bias)$")


class Header(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class Manifest:
    def __init__(self, folder: Path) -> None:
        config = read_config(folder / "config.json")
        self.model = parse(config)
        self.shapes = {name: part.shape for name, part in parts(self.model).items()}
        found = {name: header for path in weight_files(folder) for name, header in headers(path).items()}
        self.encodings: dict[str, Encoding] = {}  # By module.
        if scheme := declared_scheme(config):
            self.encodings = find_encodings(scheme, self.shapes, found)
            self.model = encoded(self.model, scheme, self.encodings)
        # For the fingerprint. A side file that was left beside plain weights says nothing about them.
        self.config = config if self.encodings else read_json(folder / "config.json")
        expected = {name: stored for weight in self.shapes for name, stored in self.tensors(weight).items()}
        self._check(folder, expected, found)
        self.files = {name: found[name].path for name in expected if name in found}

    def encoding(self, name: str) -> Encoding | None:
        return self.encodings.get(name.removesuffix(".weight"))

    def tensors(self, name: str) -> dict[str, Stored]:
        """Those that hold one of the model's weights."""
        encoding = self.encoding(name)
        if encoding is None:
            return {name: Stored(self.shapes[name])}
        prefix = name.removesuffix("weight")
        own = {prefix + suffix: stored for suffix, stored in encoding.tensors(*self.shapes[name]).items()}
        if f"{prefix}bias" in self.shapes:  # A real one is a weight of its own.
            own.pop(f"{prefix}bias", None)
        return own

    def _check(self, folder: Path, expected: dict[str, Stored], found: dict[str, Header]) -> None:
        for name, header in found.items():
            if name in expected:
                check_tensor(name, header, expected[name])
        if missing := [name for name, stored in expected.items() if name not in found and not stored.optional]:
            raise StartupError(f"{folder} lacks {len(missing):,} of the model's tensors, such as {missing[0]}.")
        if extra := [name for name in found if name not in expected and not self._unused(name)]:
            raise StartupError(
                f"{found[extra[0]].path} holds the tensor {extra[0]!r}, for which config.json has no place."
            )

    def _unused(self, name: str) -> bool:
        """Layers past the last predict further tokens, which this decoder does not do."""
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        extra_layer = layer is not None and int(layer[1]) >= self.model.layers
        tied_head = self.model.tied and name.startswith("lm_head.") and name != "lm_head.bias"
        return extra_layer or tied_head or name.endswith("rotary_emb.inv_freq") or bool(CALIBRATION.search(name))


def planned_model(config_path: Path) -> Architecture:
    """From the small files, which every node has before any weights. The index says which matrices have scales."""
    config = read_config(config_path)
    model = parse(config)
    scheme = declared_scheme(config)
    if not scheme or not config_path.with_name(INDEX).exists():
        return model
    index = read_index(config_path.parent)
    modules = (name.removesuffix(".weight") for name in parts(model))
    candidates = ((module, scheme.encoding_of(module) or scheme.encodings[0]) for module in modules)
    return encoded(model, scheme, {module: each for module, each in candidates if f"{module}.{each.scales}" in index})


def encoded(model: Architecture, scheme: Scheme, encodings: dict[str, Encoding]) -> Architecture:
    """A checkpoint that was widened often keeps the config of its original."""
    quantisation = scheme.quantisation(model.experts, encodings.get) if encodings else None
    return dataclasses.replace(model, quantisation=quantisation)


def find_encodings(scheme: Scheme, shapes: dict[str, tuple[int, ...]], found: dict[str, Header]) -> dict[str, Encoding]:
    """Configs are often vague about which matrices are quantised, and about the scales' dtype. The files decide."""
    encodings = {}
    for name, shape in shapes.items():
        if len(shape) != 2 or (name in found and found[name].dtype in FLOATS):
            continue
        module = name.removesuffix(".weight")
        declared = scheme.encoding_of(module)
        encoding = declared or scheme.encodings[0]
        if declared or f"{module}.{encoding.codes}" in found:
            scales = found.get(f"{module}.{encoding.scales}")
            if scales and FLOATS.get(scales.dtype, encoding.scale_dtype) != encoding.scale_dtype:
                encoding = dataclasses.replace(encoding, scale_dtype=FLOATS[scales.dtype])
            encodings[module] = encoding
    return encodings


def headers(path: Path) -> dict[str, Header]:
    try:
        with safe_open(path, "np") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118 (it is not a dict)
            return {name: Header(path, tuple(part.get_shape()), part.get_dtype()) for name, part in slices.items()}
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing; download it again.") from error
    except (SafetensorError, OSError) as error:
        if isinstance(error, SafetensorError) and path.stat().st_size < 1024 and path.read_bytes().startswith(LFS):
            raise StartupError(f"{path} is a Git LFS pointer, not the weights; run `git lfs pull`.") from error
        raise StartupError(f"{path} is cut short or damaged ({error}); download it again.") from error


def check_tensor(name: str, header: Header, expected: Stored) -> None:
    if header.dtype not in expected.dtypes:
        raise StartupError(
            f"The tensor {name} is stored as {header.dtype}, but config.json implies {' or '.join(expected.dtypes)}."
        )
    is_the_one_number = expected.shape == () and math.prod(header.shape) == 1
    if header.shape != expected.shape and not is_the_one_number:
        raise StartupError(
            f"The tensor {name} has the shape {list(header.shape)}, but config.json implies {list(expected.shape)}."
        )
