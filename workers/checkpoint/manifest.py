"""What a checkpoint folder holds, checked whole against its config. This needs no torch, and reads no weights."""

import contextlib
import dataclasses
import logging
import math
import re
from pathlib import Path

from latentserve.workers.checkpoint.files import (
    SINGLE,
    entry_file,
    read_config,
    read_index,
    read_text_config,
    refuse_adapter,
    weight_files,
)
from latentserve.workers.checkpoint.headers import Header, find_tensors, own_names
from latentserve.workers.checkpoint.pickled import as_safetensors
from latentserve.workers.checkpoint.schemes.encodings import FLOATS, Encoding, Stored
from latentserve.workers.checkpoint.schemes.methods import declared_scheme
from latentserve.workers.checkpoint.schemes.scheme import Scheme
from latentserve.workers.checkpoint.tying import has_own_head, with_embedding
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.models.blocks import parse
from latentserve.workers.layers.spec import parts, prediction_parts
from latentserve.workers.protocol.startup import StartupError

log = logging.getLogger(__name__)

# For rounding activations and the cache, which is not done in that way here.
CALIBRATION = re.compile(
    r"(\.|_proj_)((input|output|activation|prob|q|k|v|kv)_(scale|global_scale|zero_point)|[kv]_bias)$"
)
LAYER = re.compile(r"model\.layers\.(\d{1,9})\.")


class Manifest:
    def __init__(self, folder: Path) -> None:
        config = read_config(folder / "config.json")
        self.folder = folder
        self.model = parse(config)
        self.found = find_tensors([as_safetensors(path) for path in weight_files(folder)], self.model.experts)
        has_mtp_layer = f"model.layers.{self.model.layers}.eh_proj.weight" in self.found
        if not has_mtp_layer and entry_file(folder) == folder / SINGLE:
            self.found |= mtp_layer_beside(folder / SINGLE, self.model)
        if self.model.tied:
            self.model = dataclasses.replace(self.model, tied=not has_own_head(self.found))
            self.found = with_embedding(self.found)
        required = {name: part.shape for name, part in parts(self.model).items()}
        # These are checked only if they are wanted, so that a fault in them need not stop the model.
        self.predicting = prediction_shapes(self.model, self.found)
        self.shapes = required | self.predicting
        self.encodings: dict[str, Encoding] = {}  # By module.
        if scheme := declared_scheme(config):
            own = find_encodings(scheme, required, self.found)
            self.encodings = own and own | find_encodings(scheme, self.predicting, self.found)
            self.model = encoded(self.model, scheme, self.encodings)
        expected = {name: stored for weight in required for name, stored in self.tensors(weight).items()}
        self.check(expected)
        self._check_stacks()
        self._check_unexpected(expected)
        # For the fingerprint. A side file that was left beside plain weights says nothing about them.
        self.config = config if self.encodings else read_text_config(folder / "config.json")
        self.files = sorted({self.found[name].path for name in expected if name in self.found})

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

    def check(self, expected: dict[str, Stored]) -> None:
        for name, stored in expected.items():
            if name in self.found:
                check_tensor(name, self.found[name], stored)
        if missing := [name for name, stored in expected.items() if name not in self.found and not stored.optional]:
            raise StartupError(f"{self.folder} lacks {len(missing):,} of the model's tensors, such as {missing[0]}.")

    def _check_stacks(self) -> None:
        """The scales of a stack are halved between gate and up rows, which is wrong if a block holds both."""
        width = self.model.expert_width
        for module, encoding in self.encodings.items():
            scales = self.found.get(f"{module}.{encoding.scales}")
            band = encoding.band or width
            if scales and scales.piece and module.endswith("gate_proj") and width % band and 2 * width > band:
                raise StartupError(
                    f"A scale of {scales.name} serves both gate and up rows; use a checkpoint with experts apart."
                )

    def _check_unexpected(self, expected: dict[str, Stored]) -> None:
        """They are skipped, as in transformers. But one that belongs to a quantised matrix may change its values."""
        unexpected = [name for name in self.found if name not in expected and not self._is_unused(name)]
        for name in unexpected:
            if any(name[: dot.start()] in self.encodings for dot in re.finditer(r"\.", name)):
                header = self.found[name]
                raise StartupError(
                    f"{header.path} holds the tensor {header.name!r}, for which config.json has no place."
                )
        if unexpected:
            message = "Skipping the tensors of %s for which config.json has no place: %d, such as %r."
            log.warning(message, self.folder, len(unexpected), self.found[unexpected[0]].name)

    def _is_unused(self, name: str) -> bool:
        model = self.model
        if match := LAYER.match(name):
            layer = int(match[1])
            shares_a_choice = model.indexing is not None and layer not in model.indexing.layers
            if layer >= model.layers or (shares_a_choice and ".self_attn.indexer." in name):
                return True
        tied_head = model.tied and name.startswith("lm_head.") and name != "lm_head.bias"
        return tied_head or name.endswith("rotary_emb.inv_freq") or bool(CALIBRATION.search(name))


def mtp_layer_beside(path: Path, model: ModelSpec) -> dict[str, Header]:
    """transformers saves no MTP layer, so users add it as a second file. Nothing else in such a file is read."""
    found: dict[str, Header] = {}
    for other in sorted(set(path.parent.glob("*.safetensors")) - {path}):
        with contextlib.suppress(StartupError):
            found |= find_tensors([other], model.experts)
    return {name: header for name, header in found.items() if name.startswith(f"model.layers.{model.layers}.")}


def prediction_shapes(model: ModelSpec, found: dict[str, Header]) -> dict[str, tuple[int, ...]]:
    """Empty if the files end with the model's last layer."""
    if not any(name.startswith(f"model.layers.{model.layers}.") for name in found):
        return {}
    return {name: part.shape for name, part in prediction_parts(model).items()}


def planned_model(config_path: Path) -> ModelSpec:
    """From the small files, which every node has before any weights. The index says which matrices have scales."""
    refuse_adapter(config_path.parent)
    config = read_config(config_path)
    model = parse(config)
    if model.tied and config_path.name == "config.json":
        with contextlib.suppress(StartupError):  # Until the weights are here, the config is believed.
            found = find_tensors(weight_files(config_path.parent), model.experts)
            model = dataclasses.replace(model, tied=not has_own_head(found))
    scheme = declared_scheme(config)
    entry = entry_file(config_path.parent)
    if not scheme or not entry or entry.suffix != ".json":
        return model
    index = {name for stored in read_index(entry) for name in own_names(stored, model.experts)}
    modules = (name.removesuffix(".weight") for name in parts(model))
    candidates = ((module, scheme.encoding_of(module) or scheme.encodings[0]) for module in modules)
    return encoded(model, scheme, {module: each for module, each in candidates if f"{module}.{each.scales}" in index})


def encoded(model: ModelSpec, scheme: Scheme, encodings: dict[str, Encoding]) -> ModelSpec:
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


def check_tensor(name: str, header: Header, expected: Stored) -> None:
    is_double = header.dtype == "F64" and expected.dtypes == Stored(()).dtypes
    if header.dtype not in expected.dtypes and not is_double:
        raise StartupError(
            f"The tensor {name} is stored as {header.dtype}, but config.json implies {' or '.join(expected.dtypes)}."
        )
    is_the_one_number = expected.shape == () and math.prod(header.shape) == 1
    if header.shape != expected.shape and not is_the_one_number:
        raise StartupError(
            f"The tensor {name} has the shape {list(header.shape)}, but config.json implies {list(expected.shape)}."
        )
