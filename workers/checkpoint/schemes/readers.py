"""Some rows and columns of a quantized matrix, from its tensors. No value changes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from latentserve.kernels.formats import CHUNK, WeightFormat
from latentserve.kernels.quantized import Quantized, Weight, decode_e4m3
from latentserve.workers.checkpoint.schemes.encodings import Awq, Bytes, Encoding, Float8, Gptq, Mxfp4, Nvfp4, Packed
from latentserve.workers.checkpoint.schemes.packing import unpack, unpack_awq
from latentserve.workers.checkpoint.schemes.sorting import sort_columns
from latentserve.workers.protocol.startup import StartupError

E4M3_NAN = 0x7F  # The codes above it are negative.


@dataclass(frozen=True, slots=True)
class StoredMatrix:
    module: str
    encoding: Encoding
    tensor: Callable[[str], Tensor]  # Gets a tensor by the last part of its name.
    extras: frozenset[str]  # The optional tensors that are there.

    def read(self, rows: range, columns: range) -> Weight:
        self._check_extras()
        format = self.encoding.format
        if format is None:
            return self._dequantized(rows, columns)
        if format.reordered:
            return self._reordered(format, rows, columns)
        blocks = range(columns.start - columns.start % format.block, columns.stop)
        if isinstance(self.encoding, Nvfp4):
            parts = self._nvfp4_scales(self.encoding, rows, blocks)
        else:
            parts = self._headers(format, rows, self._groups(blocks[:: format.block]))
        weight = Quantized(format, self._codes(rows, blocks), **parts, input_scale=self._input_scale())
        return weight.columns(range(columns.start - blocks.start, len(blocks)))

    @property
    def column_groups(self) -> Tensor:
        return self.tensor(self.encoding.order).long()

    def has_full_groups(self) -> bool:
        """Whether the columns, once sorted, fall into the same groups as those of a matrix that is not reordered."""
        self._check_extras()
        groups = self.column_groups
        return torch.equal(groups.bincount(), self._groups(range(len(groups))).bincount())

    def _reordered(self, format: WeightFormat, rows: range, columns: range) -> Quantized:
        """A slice has only some columns of each group, so it gets the smallest blocks, and padding."""
        groups = self.column_groups[as_slice(columns)]
        if len(columns) < len(self.column_groups) or not self.has_full_groups():
            format = replace(format, block=CHUNK)
        order, is_padding = sort_columns(groups, format.block)
        parts = self._headers(format, rows, groups[order[:: format.block]])
        codes = self._codes(rows, columns).gather(1, order.expand(len(rows), -1))
        padding = is_padding.nonzero().flatten()
        codes[:, padding] = parts["zeros"][:, padding // format.block] if format.has_zeros else format.zero
        return Quantized(format, codes, **parts, order=order.int())

    def _headers(self, format: WeightFormat, rows: range, groups: Tensor) -> dict[str, Tensor]:
        scales = {"scales": self._scales(rows, groups).to(getattr(torch, format.scale_dtype))}
        return scales | {"zeros": self._zeros(rows, groups)} if format.has_zeros else scales

    def _dequantized(self, rows: range, columns: range) -> Tensor:
        encoding = self.encoding
        groups = self.column_groups[as_slice(columns)] if encoding.reordered else self._groups(columns)
        codes = self._codes(rows, columns)
        if isinstance(encoding, Float8):
            return decode_e4m3(codes).mul_(self._scales(rows, groups).float())
        zeros = 1 << encoding.bits - 1 if encoding.symmetric else self._zeros(rows, groups)
        return codes.float().sub_(zeros).mul_(self._scales(rows, groups))

    def _groups(self, columns: range) -> Tensor:
        numbers = torch.arange(columns.start, columns.stop, columns.step)
        return numbers // self.encoding.group if self.encoding.group else torch.zeros_like(numbers)

    def _codes(self, rows: range, columns: range) -> Tensor:
        stored = self.tensor(self.encoding.codes)
        match self.encoding:
            case Float8():
                return stored.view(torch.uint8)[as_slice(rows), as_slice(columns)]
            case Bytes():
                return self._unsigned(stored[as_slice(rows), as_slice(columns)])
            case Awq():
                return unpack_awq(stored[as_slice(columns)], rows)
            case Gptq():
                return unpack(stored.T[as_slice(rows)], self.encoding.bits, columns)
        return unpack(stored[as_slice(rows)], self.encoding.bits, columns)

    def _scales(self, rows: range, groups: Tensor) -> Tensor:
        stored = self.tensor(self.encoding.scales)
        if stored.dtype in (torch.uint8, torch.float8_e8m0fnu):
            stored = stored.view(torch.float8_e8m0fnu).float()
        if isinstance(self.encoding, Mxfp4):
            stored = stored / 2  # Its table is doubled.
        return self._by_row(stored.T if self.encoding.transposed else stored, rows, groups)

    def _zeros(self, rows: range, groups: Tensor) -> Tensor:
        stored = self.tensor(self.encoding.zeros)
        bits = self.encoding.bits
        match self.encoding:
            case Awq():
                return unpack_awq(stored, rows)[:, groups]
            case Gptq(zero_shortfall=shortfall):
                return (unpack(stored, bits, rows).T[:, groups] + shortfall) & (1 << bits) - 1
            case Packed(packs_zeros=True):
                return unpack(stored.T, bits, rows).T[:, groups]
        return self._unsigned(self._by_row(stored, rows, groups))

    def _by_row(self, grid: Tensor, rows: range, groups: Tensor) -> Tensor:
        """Select these rows and groups. Where rows share a value, each row gets its own copy."""
        band = self.encoding.band
        if band is None:
            return grid.reshape(1, -1)[:, groups].repeat(len(rows), 1)
        own = grid[as_slice(rows)] if band == 1 else grid[torch.arange(rows.start, rows.stop) // band]
        return own[:, groups]

    def _unsigned(self, signed: Tensor) -> Tensor:
        return signed.view(torch.uint8) + (1 << self.encoding.bits - 1)

    def _nvfp4_scales(self, encoding: Nvfp4, rows: range, columns: range) -> dict[str, Tensor]:
        groups = slice(columns.start // encoding.group, encoding.format.groups(columns.stop))
        steps = self.tensor(encoding.scales).view(torch.uint8)[as_slice(rows), groups]
        if steps.numel() and steps.max() >= E4M3_NAN:
            raise self._refusal(encoding.scales, "has a scale that is negative or not a number; download it again")
        overall = self.tensor(encoding.overall).float().reshape(1, 1)
        halved = 0.5 / overall if encoding.overall_divides else 0.5 * overall
        return {"scales": halved.repeat(len(rows), encoding.format.blocks(len(columns))), "steps": steps}

    def _input_scale(self) -> float:
        """Return 0 unless calibration has left a usable scale. It leaves none for an expert that it never met."""
        encoding = self.encoding
        if not isinstance(encoding, Nvfp4) or encoding.input_scale is None or encoding.input_scale not in self.extras:
            return 0.0
        stored = self.tensor(encoding.input_scale).float()
        scale = float(1 / stored if encoding.overall_divides else stored)
        return scale if 0 < scale < math.inf else 0.0

    def _check_extras(self) -> None:
        """Check that the optional tensors which the config does not declare have no effect on the weights."""
        encoding = self.encoding
        for name in self.extras & {"bias", encoding.zeros}:
            if self.tensor(name).any():
                raise self._refusal(name, "is not zero, but config.json has no place for it")
        if encoding.reordered or encoding.order in self.extras:
            order = self.column_groups
            in_turn = self._groups(range(len(order)))
            if not encoding.reordered and not torch.equal(order, in_turn):
                raise self._refusal(encoding.order, "reorders the columns; declare desc_act or actorder in config.json")
            if order.min() < 0 or order.max() > in_turn[-1]:
                raise self._refusal(encoding.order, "names a group that has no scale; download it again")

    def _refusal(self, name: str, fault: str) -> StartupError:
        return StartupError(f"The tensor {self.module}.{name} {fault}.")


def as_slice(cut: range | None) -> slice:
    return slice(None) if cut is None else slice(cut.start, cut.stop)
