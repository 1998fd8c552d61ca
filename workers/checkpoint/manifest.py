"""What a checkpoint folder holds, checked whole against its config. This needs no torch, and reads no weights."""

import contextlib
import dataclasses
import logging
import re
from pathlib import Path
from typing import Any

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
from latentserve.workers.checkpoint.remembered import remembered_spec
from latentserve.workers.checkpoint.schemes.encodings import FLOATS, INTEGERS, Encoding, Stored
from latentserve.workers.checkpoint.schemes.methods import declared_scheme
from latentserve.workers.checkpoint.schemes.scheme import Scheme
from latentserve.workers.checkpoint.tying import has_own_head, with_embedding
from latentserve.workers.checkpoint.validation import check_tensors, unexpected_tensors
from latentserve.workers.layers.weight_spec import TABLE_GROUP, Role, WeightSpec, by_name
from latentserve.workers.models.multimodal import text_config
from latentserve.workers.models.names import Renames
from latentserve.workers.models.registry import family_of
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.startup import StartupError

log = logging.getLogger(__name__)

# These are ignored unless an encoding names them: scales for activations and the cache, and old rotary tables.
UNUSED = re.compile(
    r"(\.|_proj_)((input|output|activation|prob|q|k|v|kv)_(scale|global_scale|zero_point)|[kv]_bias)$"
    r"|rotary_emb\.inv_freq$"
)


class Manifest:
    def __init__(self, folder: Path) -> None:
        config = read_config(folder / "config.json")
        self.folder = folder
        self.model = declared_model(config)
        renames = family_of(config).renames
        self.found = find_tensors([as_safetensors(path) for path in weight_files(folder)], self.model.experts, renames)
        in_mtp = self.model.mtp_prefixes
        if f"{in_mtp[0]}eh_proj.weight" not in self.found and entry_file(folder) == folder / SINGLE:
            self.found |= tensors_beside(folder / SINGLE, in_mtp, self.model.experts, renames)
        if self.model.vocabulary.tied:
            self.model = self.model.with_tied_head(not has_own_head(self.found))
            self.found = with_embedding(self.found)
        required = by_name(self.model.weights())
        # The MTP weights are checked only if they are wanted, so that a fault in them need not stop the model.
        self.mtp = by_name(self.model.mtp_weights()) if any(name.startswith(in_mtp) for name in self.found) else {}
        self.weights = required | self.mtp
        self.found |= in_declared_shapes(self.found, self.weights)
        self.encodings: dict[str, Encoding] = {}  # By module.
        if scheme := declared_scheme(config):
            own = find_encodings(scheme, required, self.found)
            self.encodings = own and own | find_encodings(scheme, self.mtp, self.found)
            self.model = encoded(self.model, scheme, self.encodings)
        expected = self.check(required)
        self._check_stacks()
        self._check_unexpected(expected)
        # This config goes into the fingerprint. A side file that was left beside plain weights says nothing about them.
        self.config = config if self.encodings else read_text_config(folder / "config.json")
        self.files = sorted({self.found[name].path for name in expected if name in self.found})

    def encoding(self, name: str) -> Encoding | None:
        return self.encodings.get(name.removesuffix(".weight"))

    def tensors(self, name: str) -> dict[str, Stored]:
        """Return the stored tensors that hold one of the model's weights."""
        encoding = self.encoding(name)
        if encoding is None:
            weight = self.weights[name]
            if weight.role is Role.MAPPED and name in self.found and self.found[name].dtype == "F8_E4M3":
                return fp8_table(weight)
            return {name: Stored(weight.shape, INTEGERS) if weight.role is Role.INDICES else Stored(weight.shape)}
        prefix = name.removesuffix("weight")
        own = {prefix + suffix: stored for suffix, stored in encoding.tensors(*self.weights[name].shape).items()}
        if f"{prefix}bias" in self.weights:  # A real bias is a weight of its own.
            own.pop(f"{prefix}bias", None)
        return own

    def check(self, weights: dict[str, WeightSpec]) -> dict[str, Stored]:
        """Check the tensors that hold these weights, and return them."""
        expected = {name: stored for weight in weights for name, stored in self.tensors(weight).items()}
        check_tensors(expected, self.found, self.folder, "config.json")
        return expected

    def _check_stacks(self) -> None:
        """Refuse a stack in which a block holds both gate and up rows, since its scales are halved between them."""
        for module, encoding in self.encodings.items():
            weight = self.weights[f"{module}.weight"]
            width = weight.shape[0]
            scales = self.found.get(f"{module}.{encoding.scales}")
            band = encoding.band or width
            if scales and scales.piece and weight.fused_with and width % band and 2 * width > band:
                raise StartupError(
                    f"A scale of {scales.name} serves both gate and up rows; use a checkpoint with experts apart."
                )

    def _check_unexpected(self, expected: dict[str, Stored]) -> None:
        """Skip unexpected tensors, as transformers does, but refuse any that could change a quantized matrix."""
        unused = {weight.name.rpartition(".")[0] for weight in self.model.unused_weights()}
        unused |= {"lm_head"} if self.model.vocabulary.tied else set()
        unexpected = [
            name
            for name in unexpected_tensors(self.found, expected, len(self.model.layers))
            if name == "lm_head.bias" or not (name.rpartition(".")[0] in unused or UNUSED.search(name))
        ]
        for name in unexpected:
            if any(name[: dot.start()] in self.encodings for dot in re.finditer(r"\.", name)):
                header = self.found[name]
                raise StartupError(
                    f"{header.path} holds the tensor {header.name!r}, for which config.json has no place."
                )
        if unexpected:
            message = "Skipping the tensors of %s for which config.json has no place: %d, such as %r."
            log.warning(message, self.folder, len(unexpected), self.found[unexpected[0]].name)


def declared_model(config: dict[str, Any]) -> ModelSpec:
    """The model as config.json alone describes it."""
    model = remembered_spec(config)
    scheme = declared_scheme(text_config(config))
    return dataclasses.replace(model, quantization=scheme.quantization()) if scheme else model


def fp8_table(weight: WeightSpec) -> dict[str, Stored]:
    """The tensors of a mapped table in FP8. Each row has scales of its own, whatever the config says of matrices."""
    rows, width = weight.shape
    scales = Stored((rows, width // TABLE_GROUP), ("F8_E8M0", "U8", *FLOATS))
    return {weight.name: Stored(weight.shape, ("F8_E4M3",)), f"{weight.name}_scale_inv": scales}


def in_declared_shapes(found: dict[str, Header], weights: dict[str, WeightSpec]) -> dict[str, Header]:
    """Return the tensors that hold a weight in another shape than its layer declares, viewed in that shape."""
    pairs = ((name, found[name], weight) for name, weight in weights.items() if name in found)
    return {
        name: header.viewed(weight.shape)
        for name, header, weight in pairs
        if header.shape != weight.shape and weight.fits(header.shape)
    }


def tensors_beside(path: Path, prefixes: tuple[str, ...], experts: int, renames: Renames) -> dict[str, Header]:
    """Find an MTP layer in other files, where users add it since transformers saves none. Nothing else is read."""
    found: dict[str, Header] = {}
    for other in sorted(set(path.parent.glob("*.safetensors")) - {path}):
        with contextlib.suppress(StartupError):
            found |= find_tensors([other], experts, renames)
    return {name: header for name, header in found.items() if name.startswith(prefixes)}


def planned_model(config_path: Path) -> ModelSpec:
    """Build the spec from the small files, which a node has before any weights. The index says which have scales."""
    refuse_adapter(config_path.parent)
    config = read_config(config_path)
    model = declared_model(config)
    experts, renames = model.experts, family_of(config).renames
    if model.vocabulary.tied and config_path.name == "config.json":
        with contextlib.suppress(StartupError):  # Until the weights are here, the config is believed.
            found = find_tensors(weight_files(config_path.parent), experts, renames)
            model = model.with_tied_head(not has_own_head(found))
    scheme = declared_scheme(config)
    entry = entry_file(config_path.parent)
    if not scheme or not entry or entry.suffix != ".json":
        return model
    index = {name for stored in read_index(entry) for name in own_names(stored, experts, renames)}
    modules = (name.removesuffix(".weight") for name in by_name([*model.weights(), *model.mtp_weights()]))
    candidates = ((module, scheme.encoding_of(module) or scheme.encodings[0]) for module in modules)
    return encoded(model, scheme, {module: each for module, each in candidates if f"{module}.{each.scales}" in index})


def encoded(model: ModelSpec, scheme: Scheme, encodings: dict[str, Encoding]) -> ModelSpec:
    """Set the quantization from the encodings found, since a dequantized checkpoint often keeps its old config."""
    quantization = scheme.quantization(encodings.get) if encodings else None
    return dataclasses.replace(model, quantization=quantization)


def find_encodings(scheme: Scheme, weights: dict[str, WeightSpec], found: dict[str, Header]) -> dict[str, Encoding]:
    """Configs are often vague about which matrices are quantized, and about the scales' dtype. The files decide."""
    encodings = {}
    for name, weight in weights.items():
        is_matrix = len(weight.shape) == 2 and weight.role not in (Role.INDICES, Role.MAPPED)
        if not is_matrix or (name in found and found[name].dtype in FLOATS):
            continue
        module = name.removesuffix(".weight")
        declared = scheme.encoding_of(module)
        encoding = declared or scheme.encodings[0]
        if name in found and not encoding.holds(found[name].dtype):
            encoding = next((each for each in scheme.alternatives if each.holds(found[name].dtype)), encoding)
        if declared or f"{module}.{encoding.codes}" in found:
            scales = found.get(f"{module}.{encoding.scales}")
            if scales and FLOATS.get(scales.dtype, encoding.scale_dtype) != encoding.scale_dtype:
                encoding = dataclasses.replace(encoding, scale_dtype=FLOATS[scales.dtype])
            encodings[module] = encoding
    return encodings
