"""A source whose matrices are quantized as they are read."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from latentserve.kernels.formats import CHUNK, WeightFormat
from latentserve.kernels.quantized import Quantized, Weight, dequantize
from latentserve.workers.layers.loading import Table
from latentserve.workers.layers.lora import Basis
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models.source import Source
from latentserve.workers.models.spec import ModelSpec

VERSION = 3  # Raise this if the arithmetic here or in balanced.py, or a format, changes. It is in the fingerprint.
READ_WEIGHTS = 1 << 22  # This many weights are read from the source at a time.
QUANTIZED_WEIGHTS = 1 << 18  # This many are quantized at a time, so that the temporaries stay in the CPU's cache.
E4M3_LARGEST = 448
REFITS = 2


class QuantizingSource:
    def __init__(self, source: Source, model: ModelSpec) -> None:
        """`model` is the spec of the quantized model."""
        self.source = source
        self.model = model
        self.renames = source.renames
        self.weights = by_name([*model.weights(), *model.mtp_weights()])

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        format = self.model.format_of(self.weights[name])
        if format is None:
            return self.source.read(name, rows, columns)
        outputs, inputs = self.weights[name].shape
        rows = range(outputs) if rows is None else rows
        columns = range(inputs) if columns is None else columns
        # Whole blocks are quantized and then sliced, so that no value depends on the count of ranks.
        skipped = columns.start % format.block
        blocks = range(columns.start - skipped, min(inputs, format.blocks(columns.stop) * format.block))
        return self._quantize(name, format, rows, blocks).columns(range(skipped, skipped + len(columns)))

    def basis(self, name: str) -> Basis:
        return self.source.basis(name)

    def prefetch(self, name: str, rows: range | None = None) -> None:
        self.source.prefetch(name, rows)

    def table(self, name: str) -> Table:
        return self.source.table(name)

    def tokenizer_file(self) -> Path:
        return self.source.tokenizer_file()

    def has_mtp_layer(self) -> bool:
        return self.source.has_mtp_layer()

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        assert self.model.quantization
        identity = f"{self.source.fingerprint(thorough, progress)} {self.model.quantization.name} {VERSION}"
        return hashlib.sha256(identity.encode()).hexdigest()[:32]

    def _quantize(self, name: str, format: WeightFormat, rows: range, columns: range) -> Quantized:
        blank = quantize_rows(torch.zeros(1, len(columns)), format)
        whole = {key: part.new_empty(len(rows), part.shape[1]) for key, part in blank.parts.items()}
        rows_read = max(1, READ_WEIGHTS // len(columns))
        done = 0
        while done < len(rows):
            values = dequantize(self.source.read(name, rows[done : done + rows_read], columns))
            for piece in values.split(max(1, QUANTIZED_WEIGHTS // len(columns))):
                for key, part in quantize_rows(piece, format).parts.items():
                    whole[key][done : done + len(piece)] = part
                done += len(piece)
        return Quantized(format, **whole)


def quantize_rows(values: Tensor, format: WeightFormat) -> Quantized:
    """Quantize a matrix. Each block's result depends on its own values alone."""
    inputs = values.shape[1]
    padded = F.pad(values, (0, -inputs % format.block)) if inputs % format.block else values
    blocks = padded.float().contiguous().unflatten(1, (-1, format.block))
    quantize = quantize_to_e4m3 if format.e4m3 else quantize_with_offsets if format.has_offsets else quantize_symmetric
    return cast(Quantized, quantize(blocks, format).columns(range(inputs)))


def quantize_to_e4m3(blocks: Tensor, format: WeightFormat) -> Quantized:
    """blocks: [rows, blocks, block]. A block's largest value gets the largest level."""
    scales = blocks.abs().amax(-1, keepdim=True) / E4M3_LARGEST
    levels = (blocks * inverse(scales)).clamp_(-E4M3_LARGEST, E4M3_LARGEST)
    return Quantized(format, levels.to(torch.float8_e4m3fn).view(torch.uint8).flatten(1), scales.flatten(1))


def quantize_symmetric(blocks: Tensor, format: WeightFormat) -> Quantized:
    """A block's extreme value gets the lowest level. That is a power of two, so a bf16 weight gives an exact scale."""
    least, most = blocks.amin(-1, keepdim=True), blocks.amax(-1, keepdim=True)
    scales = (most.where(most > -least, least) / -format.zero).to(getattr(torch, format.scale_dtype))
    levels = (blocks * inverse(scales.float())).round_().clamp_(-format.zero, format.zero - 1)
    return Quantized(format, as_bytes(levels.add_(format.zero)).flatten(1), scales.flatten(1))


def quantize_with_offsets(blocks: Tensor, format: WeightFormat) -> Quantized:
    """Fit a scale and an offset to each group, and then quantize those as multiples of the block's scale and offset."""
    groups = blocks.unflatten(2, (-1, CHUNK))
    top = (1 << format.bits) - 1
    scale, offset = fit_groups(groups, top)
    scales, steps = quantize_to_steps(scale, format)
    scale = scales.float() * steps
    offsets, offset_steps = quantize_to_steps(offset, format)
    codes = nearest_codes(groups, scale, offsets.float() * offset_steps, top)
    return Quantized(
        format,
        as_bytes(codes).flatten(1),
        scales.flatten(1),
        offsets=offsets.flatten(1),
        steps=as_bytes(steps).flatten(1),
        offset_steps=as_bytes(offset_steps).flatten(1),
    )


def fit_groups(groups: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Start from each group's range. Then, in turn, choose the codes and fit a line to them by least squares."""
    offset = groups.amin(-1, keepdim=True).neg_().clamp_(min=0)
    scale = (groups.amax(-1, keepdim=True) + offset) / top
    mean = groups.mean(-1, keepdim=True)
    for _ in range(REFITS):
        codes = nearest_codes(groups, scale, offset, top)
        mean_code = codes.mean(-1, keepdim=True)
        covariance = (codes * groups).mean(-1, keepdim=True) - mean_code * mean
        variance = codes.square_().mean(-1, keepdim=True) - mean_code * mean_code
        slope = covariance * inverse(variance)
        intercept = mean - slope * mean_code
        is_storable = (slope > 0) & (intercept <= 0)
        scale = slope.where(is_storable, scale)
        offset = intercept.neg_().where(is_storable, offset)
    return scale, offset


def nearest_codes(groups: Tensor, scale: Tensor, offset: Tensor, top: int) -> Tensor:
    return (groups + offset).mul_(inverse(scale)).round_().clamp_(0, top)


def quantize_to_steps(values: Tensor, format: WeightFormat) -> tuple[Tensor, Tensor]:
    """values: [rows, blocks, groups, 1], none negative. Returns each block's unit, and each group's count of it."""
    most = (1 << format.step_bits) - 1
    unit = (values.amax(2, keepdim=True) / most).to(getattr(torch, format.scale_dtype))
    return unit, (values * inverse(unit.float())).round_().clamp_(0, most)


def inverse(values: Tensor) -> Tensor:
    """Return the reciprocals, with 0 for 0."""
    return values.reciprocal().nan_to_num_(posinf=0, neginf=0)


def as_bytes(whole_numbers: Tensor) -> Tensor:
    return whole_numbers.to(torch.int16).to(torch.uint8)  # This is several times as fast as a single conversion.
