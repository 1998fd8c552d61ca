"""What a GGUF model holds, checked whole against its metadata. This needs no torch, and reads no weights."""

import collections
import math
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from latentserve.kernels.formats import FP8, WeightFormat
from latentserve.workers.checkpoint.gguf.contents import read_contents
from latentserve.workers.checkpoint.gguf.header import Entry, Header
from latentserve.workers.checkpoint.gguf.types import INDICES, file_type_name, unsupported_type
from latentserve.workers.checkpoint.remembered import remembered_spec
from latentserve.workers.checkpoint.schemes.encodings import Stored
from latentserve.workers.checkpoint.schemes.scheme import WIDEST_CUT
from latentserve.workers.checkpoint.validation import check_tensors, unexpected_tensors
from latentserve.workers.layers.weight_spec import Role, WeightSpec, by_name
from latentserve.workers.models.gguf.lost_indexer import refuse_lost_indexer
from latentserve.workers.models.gguf.metadata import shown
from latentserve.workers.models.names import declared_names
from latentserve.workers.models.registry import family_of, gguf_config
from latentserve.workers.models.spec import Quantization
from latentserve.workers.protocol.startup import Options, StartupError

# llama.cpp's converter can fuse matrices, by concatenating their rows.
FUSIONS = {"ffn_gate_up_exps": ("ffn_gate_exps", "ffn_up_exps"), "attn_qkv": ("attn_q", "attn_k", "attn_v")}
WITH_MULTIPLIERS = ("NVFP4", "F8_E4M3")  # These types have a scale for the whole matrix, in a tensor of its own.


class Place(NamedTuple):
    """Some rows of one of the file's tensors."""

    tensor: str
    entry: Entry
    rows: range
    expert: int = 0


class Manifest:
    def __init__(self, header: Header) -> None:
        self.file = header.metadata.file
        self.config = gguf_config(header)
        try:
            model = remembered_spec(self.config)
        except StartupError as error:
            raise StartupError(f"{self.file}: {str(error).replace('config.json', 'its metadata')}") from error
        renames = family_of(self.config).renames
        declared_as_is = {weight.gguf for weight in model.weights()}  # A publisher may use such a name for safetensors.
        tensors = {
            name if name in declared_as_is else declared_names(name, renames)[0]: entry
            for name, entry in header.tensors.items()
        }
        self.header = header = replace(header, tensors=tensors)
        self.model = model = replace(model, has_mtp=f"blk.{len(model.layers)}.nextn.eh_proj.weight" in header.tensors)
        self.weights: dict[str, WeightSpec] = {}
        self.places: dict[str, Place] = {}  # The key is a weight's declared name, which stacked experts share.
        self.used = {*header.rotary_factors, *(weight.gguf for weight in model.unused_weights())}
        self._find(model.weights())
        self.mtp_fault: StartupError | None = None  # A faulty MTP layer need not stop the model.
        try:
            self._find(model.mtp_weights() if model.has_mtp else [])
        except StartupError as error:
            self.mtp_fault = error
        self._check_nothing_is_left()
        declared = {weight.name: weight for weight in self.weights.values()}.values()
        if held := [format for each in declared if each.role.is_quantizable and (format := self._format(each))]:
            block = min(WIDEST_CUT, max(format.block for format in held))
            self.model = replace(model, quantization=Quantization(self._file_type(), block, self._format))

    def place(self, name: str) -> Place:
        weight = self.weights[name]
        place = self.places[weight.name]
        skipped = weight.expert and weight.expert * place.entry.shape[1]
        return place._replace(rows=range(place.rows.start + skipped, place.rows.stop + skipped), expert=weight.expert)

    def multipliers(self, place: Place) -> Entry | None:
        has_one = place.entry.type.name in WITH_MULTIPLIERS
        return self.header.tensors.get(place.tensor.replace(".weight", ".scale")) if has_one else None

    def _find(self, weights: Iterable[WeightSpec]) -> None:
        tensors = self.header.tensors
        weights = list(weights)  # Several layers' tables may be one tensor.
        by_tensor = {weight.gguf: weight for weight in weights}
        expected = {}
        places = {}
        for weight in weights:
            tensor, first, total = self._rows(weight, by_tensor)
            if tensor in tensors and holds_reshaped(tensors[tensor], weight):
                tensors[tensor] = tensors[tensor]._replace(shape=weight.shape)
            expected[tensor] = Stored(stored_shape(weight, total, tensors.get(tensor)), dtypes=())
            if entry := tensors.get(tensor):
                if (entry.type.name == INDICES) != (weight.role is Role.INDICES):
                    raise unsupported_type(f"the type {entry.type.name}", f"The tensor {tensor} of {entry.file}")
                places[weight.name] = place = Place(tensor, entry, range(first, first + weight.shape[0]))
                if self.multipliers(place):
                    expected[tensor.replace(".weight", ".scale")] = Stored((weight.stack or 1,), dtypes=())
        check_tensors(expected, tensors, self.file, "the metadata")
        self.used |= expected.keys()
        self.places |= places
        self.weights |= by_name(weights)

    def _rows(self, weight: WeightSpec, by_tensor: dict[str, WeightSpec]) -> tuple[str, int, int]:
        """The tensor that holds a weight, the weight's first row in it, and the count of all its rows."""
        tensor = weight.gguf
        module = tensor.split(".")[-2]
        for fused, members in FUSIONS.items():
            if tensor not in self.header.tensors and module in members:
                siblings = [by_tensor.get(tensor.replace(module, member)) for member in members]
                counts = [sibling.shape[0] if sibling else 0 for sibling in siblings]
                if all(counts) and (name := tensor.replace(module, fused)) in self.header.tensors:
                    return name, sum(counts[: members.index(module)]), sum(counts)
        return tensor, 0, weight.shape[0]

    def _check_nothing_is_left(self) -> None:
        """Refuse tensors that the model does not use. Activations are never 4-bit, and no token is an image."""
        for name in unexpected_tensors(self.header.tensors, self.used, len(self.model.layers)):
            if not name.endswith((".input_scale", ".exp_probs_b_vl.bias")):
                file = self.header.tensors[name].file
                raise StartupError(f"{file} holds the tensor {shown(name)}, for which its model has no place.")

    def _format(self, weight: WeightSpec) -> WeightFormat | None:
        """Return None to dequantize fused matrices of different formats, and FP8 embeddings, which lack a kernel."""
        names = weight.name, weight.fused_with or weight.name
        own, other = (self.places[name].entry.type.format if name in self.places else None for name in names)
        if own and other and own != other:  # They may differ only in their codebooks.
            own, other = replace(own, codebook=None), replace(other, codebook=None)
        is_fp8_table = own == FP8 and weight.gguf == "token_embd.weight"
        return own if own == other and not is_fp8_table else None

    def _file_type(self) -> str:
        """Return the quantization that the file declares, or else the type of most of its weights."""
        weights: collections.Counter[str] = collections.Counter()
        for entry in self.header.tensors.values():
            if entry.type.format:
                weights[entry.type.name] += math.prod(entry.shape)
        return file_type_name(self.header.metadata.integer("general.file_type", 0)) or weights.most_common(1)[0][0]


def holds_reshaped(entry: Entry, weight: WeightSpec) -> bool:
    """Whether the entry can be read in the weight's own shape. Blocks of a quantized type must keep their rows."""
    keeps_blocks = not entry.type.format or entry.shape[-1] == weight.shape[-1]
    return not weight.stack and keeps_blocks and weight.fits(entry.shape)


def stored_shape(weight: WeightSpec, rows: int, entry: Entry | None) -> tuple[int, ...]:
    """Experts are stacked in one tensor. Another matrix may have its rows grouped by head, which moves no value."""
    shape = (rows, *weight.shape[1:])
    if weight.stack:
        return (weight.stack, *shape)
    is_by_head = entry and len(entry.shape) == 3 and (math.prod(entry.shape[:2]), entry.shape[2]) == shape
    return entry.shape if entry and is_by_head else shape


def read_manifest(path: Path, options: Options) -> Manifest:
    manifest = Manifest(read_contents(path, options.override_kv))
    metadata = manifest.header.metadata
    refuse_lost_indexer(metadata, manifest.model, options.max_context)
    metadata.refuse_unread_overrides(but=("tokenizer.", "general.sampling."))  # vocabulary.py reads those.
    return manifest
