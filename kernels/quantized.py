"""Quantized weights on their way from a checkpoint to a backend's `pack`."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import SupportsFloat

import torch
from torch import Tensor

from latentserve.kernels.formats import Codebook, WeightFormat

BY_BLOCK = ("scales", "zeros", "offsets")
BY_GROUP = ("steps", "offset_steps")


@dataclass(frozen=True, slots=True)
class Quantized:
    """A matrix in which each row has its own scales, so that rows can be moved whatever blocks they came from.

    `WeightFormat` says what the parts mean, and which are there. Each code has a byte to itself.
    """

    format: WeightFormat
    codes: Tensor  # [outputs, inputs], in uint8; or a codebook's keys [outputs, runs], in int32
    scales: Tensor  # [outputs, blocks], in the format's `scale_dtype`
    zeros: Tensor | None = None  # [outputs, blocks], in uint8
    offsets: Tensor | None = None  # Shaped and typed like `scales`.
    steps: Tensor | None = None  # [outputs, groups], in uint8
    offset_steps: Tensor | None = None  # Shaped and typed like `steps`.
    order: Tensor | None = None  # [inputs], in int32: the input that each column multiplies. Padding repeats some.
    input_scale: SupportsFloat = 0.0  # The global scale of NVFP4 activations, if the checkpoint was calibrated.

    @property
    def shape(self) -> torch.Size:
        return torch.Size([len(self.codes), self.codes.shape[1] * self.format.run])

    @property
    def parts(self) -> dict[str, Tensor]:
        found = {name: getattr(self, name) for name in ("codes", *BY_BLOCK, *BY_GROUP)}
        return {name: part for name, part in found.items() if part is not None}

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, rows: slice | Tensor) -> "Quantized":
        parts = {name: part[rows] for name, part in self.parts.items()}
        return Quantized(self.format, order=self.order, input_scale=self.input_scale, **parts)

    def columns(self, columns: range) -> "Weight":
        """Slice these columns, in the format that `WeightFormat.from_column` gives."""
        assert self.order is None
        format = self.format.from_column(columns.start)
        if columns.stop % self.format.run:
            return self.without_codebook().columns(columns)
        if format is None:
            skipped = columns.start % self.format.block
            return dequantize(self.columns(range(columns.start - skipped, columns.stop)))[:, skipped:]
        cut = {}
        for name, part in self.parts.items():
            if name in BY_BLOCK and format != self.format:
                part = part.repeat_interleave(self.format.block // format.block, dim=1)
            width = format.block if name in BY_BLOCK else format.group if name in BY_GROUP else format.run
            cut[name] = part[:, columns.start // width : -(-columns.stop // width)]
        return Quantized(format, **cut, input_scale=self.input_scale)

    def without_codebook(self, entries: Tensor | None = None) -> "Quantized":
        """Give each weight a code of its own. `entries` is `codebook_entries`, if that is already on the device."""
        codebook = self.format.codebook
        if not codebook:
            return self
        entries = codebook_entries(codebook, self.codes.device) if entries is None else entries
        places = torch.arange(codebook.signs, dtype=torch.uint8, device=entries.device)
        signs = (self.codes >> codebook.index_bits).to(torch.uint8)[..., None] >> places & 1
        codes = entries[self.codes & len(entries) - 1] | signs << 3
        return replace(self, format=replace(self.format, codebook=None), codes=codes.flatten(1))

    def dequantize(self) -> Tensor:
        """Return the matrix's values in float32, with its columns in the order of the inputs."""
        format = self.format
        inputs = self.shape[1]

        def spread(values: Tensor, width: int) -> Tensor:
            return values.float().repeat_interleave(width, dim=1)[:, :inputs]

        values = levels(format, self.without_codebook().codes)
        if self.zeros is not None:
            values -= spread(self.zeros, format.block)
        scales = spread(self.scales, format.block)
        if self.steps is not None:
            scales *= spread(decode_steps(format, self.steps), format.group)
        values *= scales
        if self.offsets is not None:
            offsets = spread(self.offsets, format.block)
            if self.offset_steps is not None:
                offsets *= spread(self.offset_steps, format.group)
            values -= offsets
        if self.order is not None:
            return values.new_zeros(len(values), int(self.order.max()) + 1).index_add_(1, self.order, values)
        return values


Weight = Tensor | Quantized


def levels(format: WeightFormat, codes: Tensor) -> Tensor:
    """Return each code's level, in a new float32 tensor."""
    if format.e4m3:
        return decode_e4m3(codes)
    if format.table:
        return torch.tensor(format.table, dtype=torch.float32, device=codes.device)[codes.int()]
    return codes.float().sub_(format.zero)


def codebook_entries(codebook: Codebook, device: torch.device) -> Tensor:
    """Return the codes [entries, width], in uint8."""
    return torch.frombuffer(bytearray(codebook.entries), dtype=torch.uint8).view(-1, codebook.width).to(device)


def decode_steps(format: WeightFormat, codes: Tensor) -> Tensor:
    if format.e4m3_steps:
        return decode_e4m3(codes)
    if format.step_divisor:
        return (2 * codes.float() + 1) / format.step_divisor
    return codes.float() - format.step_zero


def decode_e4m3(codes: Tensor) -> Tensor:
    return codes.view(torch.float8_e4m3fn).float()


def format_of(weight: Weight) -> WeightFormat | None:
    return weight.format if isinstance(weight, Quantized) else None


def dequantize(weight: Weight) -> Tensor:
    return weight.dequantize() if isinstance(weight, Quantized) else weight


def can_join(*weights: Weight) -> bool:
    """Whether the matrices have one format and one order of columns, and so can be made into one."""
    if len({format_of(weight) for weight in weights}) > 1:
        return False
    orders = [weight.order for weight in weights if isinstance(weight, Quantized) and weight.order is not None]
    return all(torch.equal(order, orders[0]) for order in orders)


def map_rows(move: Callable[..., Tensor], *weights: Weight) -> Weight:
    """Apply `move` to matrices of one format. It may cut, join, pad and reorder rows, but not look inside one."""
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    if not quantized:
        return move(*weights)
    assert can_join(*weights)
    moved = {name: move(*(weight.parts[name] for weight in quantized)) for name in quantized[0].parts}
    input_scale = max(float(weight.input_scale) for weight in quantized)
    return Quantized(quantized[0].format, order=quantized[0].order, input_scale=input_scale, **moved)


def concatenate(*weights: Weight) -> Weight:
    return map_rows(lambda *parts: torch.cat(parts), *weights)


def alternate(*weights: Weight) -> Weight:
    """Interleave the matrices' rows."""
    return map_rows(lambda *parts: torch.stack(parts, dim=1).flatten(0, 1), *weights)
