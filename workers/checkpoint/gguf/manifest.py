"""What a GGUF model holds, checked whole against its metadata. This needs no torch, and reads no weights."""

import collections
import math
import re
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from latentserve.kernels.formats import FP8, WeightFormat
from latentserve.workers.models.gguf.config import config_of
from latentserve.workers.checkpoint.gguf.contents import read_contents
from latentserve.workers.checkpoint.gguf.header import Entry, Header
from latentserve.workers.models.gguf.lost_indexer import refuse_lost_indexer
from latentserve.workers.models.gguf.metadata import shown
from latentserve.workers.checkpoint.gguf.types import file_type_name
from latentserve.workers.checkpoint.schemes.scheme import UNROUNDED
from latentserve.workers.models.spec import ModelSpec, Quantisation
from latentserve.workers.models.blocks import parse
from latentserve.workers.layers.spec import Shard, parts, prediction_parts
from latentserve.workers.protocol.startup import Options, StartupError

NAME = re.compile(r"(?:model\.layers\.(?P<layer>\d+)\.)?(?P<module>.+)\.(?P<kind>\w+)")
EXPERT = re.compile(r"(?<=\.experts\.)\d+")
INDEXER = re.compile(r"blk\.[0-9]+\.indexer\.(attn_q_b|attn_k|k_norm|proj)\.(weight|bias)")
MODULES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.indexer.wq_b": "indexer.attn_q_b",
    "self_attn.indexer.wk": "indexer.attn_k",
    "self_attn.indexer.k_norm": "indexer.k_norm",
    "self_attn.indexer.weights_proj": "indexer.proj",
    "mlp.gate": "ffn_gate_inp",
    "shared_head.norm": "nextn.shared_head_norm",
    **{name: f"nextn.{name}" for name in ("eh_proj", "enorm", "hnorm")},
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "q_a", "q_b", "kv_b", "k_b", "v_b")},
    **{
        f"mlp.{block}{name}_proj": f"ffn_{name}{suffix}"
        for block, suffix in [("", ""), ("shared_experts.", "_shexp"), ("experts.0.", "_exps")]
        for name in ("gate", "up", "down")
    },
}
LARGEST_SHARD_BLOCK = 128
WITH_MULTIPLIERS = ("NVFP4", "F8_E4M3")  # These types have a scale for the whole matrix, in a tensor of its own.


class Place(NamedTuple):
    """Some rows of one of the file's tensors."""

    tensor: str
    entry: Entry
    rows: range
    expert: int = 0


class Manifest:
    def __init__(self, header: Header) -> None:
        self.header = header
        self.config = config_of(header)
        self.model = model = plain_architecture(header, self.config)
        # A layer's experts are stacked in one tensor, so its first stands for all.
        shard = replace(Shard.of(model, 0, 1), experts=range(1))
        self.places = {name: self._find(name, part.shape) for name, part in parts(model, shard).items()}
        self.prediction_fault: StartupError | None = None  # It need not stop the model.
        if model.predicts:
            try:
                predicting = prediction_parts(model, shard)
                self.places |= {name: self._find(name, part.shape) for name, part in predicting.items()}
            except StartupError as error:
                self.prediction_fault = error
        self._check_nothing_is_left()
        self.formats = {name: self._format(name) for name in self.places}
        if held := [format for format in self.formats.values() if format]:
            block = min(LARGEST_SHARD_BLOCK, max(format.block for format in held))
            self.model = replace(model, quantisation=Quantisation(self._file_type(), block, self.format_of))

    def format_of(self, name: str) -> WeightFormat | None:
        return self.formats.get(EXPERT.sub("0", name))

    def place(self, name: str) -> Place:
        place = self.places[EXPERT.sub("0", name)]
        if not (match := EXPERT.search(name)):
            return place
        skipped = int(match[0]) * place.entry.shape[1]
        return place._replace(rows=range(place.rows.start + skipped, place.rows.stop + skipped), expert=int(match[0]))

    def multipliers(self, place: Place) -> Entry | None:
        has_one = place.entry.type.name in WITH_MULTIPLIERS
        return self.header.tensors.get(place.tensor.replace(".weight", ".scale")) if has_one else None

    def _find(self, name: str, shape: tuple[int, ...]) -> Place:
        tensors = self.header.tensors
        tensor = name_in_file(name)
        rows = range(shape[0])
        if tensor not in tensors and (fusion := self._fusion(tensor)):
            tensor, first, total = fusion
            rows = range(first, first + shape[0])
            shape = (total, *shape[1:])
        if tensor not in tensors:
            raise StartupError(f"{self.header.metadata.file} lacks the tensor {tensor}.")
        entry = tensors[tensor]
        if EXPERT.search(name):
            shape = (self.model.experts, *shape)
        elif name.endswith(("k_b_proj.weight", ".v_b_proj.weight")) and len(entry.shape) == 3:
            shape = (self.model.heads, shape[0] // self.model.heads, shape[1])
        check_shape(tensor, entry, shape)
        return Place(tensor, entry, rows)

    def _fusion(self, tensor: str) -> tuple[str, int, int] | None:
        """The converter can join matrices. If it has: their tensor, this one's first row, and the count of all."""
        model = self.model
        keys = model.groups * model.rope
        fusions = {"ffn_gate_up_exps": dict.fromkeys(["ffn_gate_exps", "ffn_up_exps"], model.expert_width)}
        if model.grouped:
            fusions["attn_qkv"] = {"attn_q": model.heads * model.rope, "attn_k": keys, "attn_v": keys}
        module = tensor.split(".")[-2]
        for fused, rows in fusions.items():
            if module in rows and (name := tensor.replace(module, fused)) in self.header.tensors:
                counts = list(rows.values())
                return name, sum(counts[: list(rows).index(module)]), sum(counts)
        return None

    def _check_nothing_is_left(self) -> None:
        used = {place.tensor for place in self.places.values()} | self.header.rotary_factors.keys()
        for place in self.places.values():
            if multipliers := self.multipliers(place):
                name = place.tensor.replace(".weight", ".scale")
                check_shape(name, multipliers, (self.model.experts if "_exps" in name else 1,))
                used.add(name)
        for name, entry in self.header.tensors.items():
            if name not in used and not self._is_unused(name):
                raise StartupError(f"{entry.file} holds the tensor {shown(name)}, for which its model has no place.")

    def _is_unused(self, name: str) -> bool:
        """Layers past the last predict further tokens. Activations are not rounded to 4 bits, so need no scale."""
        layer = re.match(r"blk\.([0-9]{1,9})\.", name)
        is_extra_layer = layer is not None and int(layer[1]) >= self.model.layers
        # An indexer that no weight of the model is read from is in a layer that shares an earlier layer's choice.
        is_idle_indexer = self.model.indexing is not None and INDEXER.fullmatch(name) is not None
        is_repeated = self.model.key_up_transposed and name.endswith(".attn_kv_b.weight")
        return is_extra_layer or is_idle_indexer or is_repeated or name.endswith(".input_scale")

    def _format(self, name: str) -> WeightFormat | None:
        """Gate and up matrices are fused, so a pair that differs is widened."""
        entry = self.places[name].entry
        if len(entry.shape) == 1 or name.endswith(UNROUNDED):
            return None
        if name.endswith("embed_tokens.weight") and entry.type.format == FP8:  # The kernels look up no FP8 rows.
            return None
        pair = [re.sub("(gate|up)_proj", half, name) for half in ("gate_proj", "up_proj")]
        return entry.type.format if len({self.places[half].entry.type.format for half in pair}) == 1 else None

    def _file_type(self) -> str:
        """The one that the file declares, or else the type of most of its weights."""
        weights: collections.Counter[str] = collections.Counter()
        for entry in self.header.tensors.values():
            if entry.type.format:
                weights[entry.type.name] += math.prod(entry.shape)
        return file_type_name(self.header.metadata.integer("general.file_type", 0)) or weights.most_common(1)[0][0]


def read_manifest(path: Path, options: Options) -> Manifest:
    manifest = Manifest(read_contents(path, options.override_kv))
    metadata = manifest.header.metadata
    refuse_lost_indexer(metadata, manifest.model, options.max_context)
    metadata.refuse_unread_overrides(but=("tokenizer.", "general.sampling."))  # vocabulary.py reads those.
    return manifest


def plain_architecture(header: Header, config: dict) -> ModelSpec:
    try:
        model = parse(config)
    except StartupError as error:
        raise StartupError(f"{header.metadata.file}: {str(error).replace('config.json', 'its metadata')}") from error
    model = replace(model, predicts=f"blk.{model.layers}.nextn.eh_proj.weight" in header.tensors)
    if config["model_type"] in ("llama", "mistral"):  # The converter has made neighbours of each rotary pair.
        return replace(model, rotary=replace(model.rotary, interleaved=True))
    return replace(model, key_up_transposed=not model.grouped and "blk.0.attn_k_b.weight" in header.tensors)


def name_in_file(name: str) -> str:
    match = NAME.fullmatch(name)
    assert match
    block = f"blk.{match['layer']}." if match["layer"] else ""
    if match["kind"] == "e_score_correction_bias":
        return f"{block}exp_probs_b.bias"
    return f"{block}{MODULES[match['module']]}.{match['kind']}"


def check_shape(name: str, entry: Entry, expected: tuple[int, ...]) -> None:
    if entry.shape != expected:
        raise StartupError(
            f"The tensor {name} of {entry.file} has the shape {list(entry.shape)}, "
            f"but the metadata implies {list(expected)}."
        )
