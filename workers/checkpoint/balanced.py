"""A source whose matrices have columns of like magnitude, which is what quantizing needs.

Neighbouring columns share a scale, so a small column beside a large one would become zeros. That matters when the small
column's input is large. Such a channel gets a power of two moved from the norm or the row that produces it into the
columns that read it, which leaves the matmul's result unchanged.
"""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from latentserve.kernels.quantized import Weight, dequantize
from latentserve.workers.checkpoint.schemes.readers import as_slice
from latentserve.workers.layers.loading import Table
from latentserve.workers.layers.lora import Basis
from latentserve.workers.layers.weight_spec import by_name
from latentserve.workers.models.source import Source

SAMPLE = 64  # The rows sampled to measure a matrix's columns, or the columns sampled to measure its rows.
SAMPLED_CONSUMERS = 3
LEAST_IMBALANCE = 2  # In powers of two. If all channels stay under this imbalance, none is shifted.


class BalancedSource:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.model = model = source.model
        self.renames = source.renames
        self.weights = by_name([*model.weights(), *model.mtp_weights()])
        self.producers = {
            name: each.reads.format(each.expert)
            for name, each in self.weights.items()
            if each.reads and each.reads_linearly
        }
        self.consumers: dict[str, list[str]] = {}
        for consumer, producer in self.producers.items():
            self.consumers.setdefault(producer, []).append(consumer)
        self.shifts: dict[str, Tensor | None] = {}  # By producer: the exponent that each of its rows gains.

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        weight = self.source.read(name, rows, columns)
        if (shifts := self._shifts(name.replace(".bias", ".weight"))) is not None:
            own = shifts[as_slice(rows)]
            weight = dequantize(weight).float().ldexp(own if len(weight.shape) == 1 else own[:, None])
        if (shifts := self._column_shifts(name)) is not None:
            weight = dequantize(weight).float().ldexp(shifts[as_slice(columns)])
        return weight

    def basis(self, name: str) -> Basis:
        return self.source.basis(name)._replace(row_shifts=self._shifts(name), column_shifts=self._column_shifts(name))

    def prefetch(self, name: str, rows: range | None = None) -> None:
        self.source.prefetch(name, rows)

    def table(self, name: str) -> Table:
        return self.source.table(name)

    def tokenizer_file(self) -> Path:
        return self.source.tokenizer_file()

    def has_mtp_layer(self) -> bool:
        return self.source.has_mtp_layer()

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        return self.source.fingerprint(thorough, progress)

    def _column_shifts(self, name: str) -> Tensor | None:
        shifts = self._shifts(self.producers[name]) if name in self.producers else None
        return None if shifts is None else -shifts[self._rows_read_by(name)]

    def _rows_read_by(self, consumer: str) -> Tensor:
        """The producer's row for each of the consumer's columns."""
        weight = self.weights[consumer]
        columns = torch.arange(weight.shape[1])
        return weight.row_of_column(columns) if weight.row_of_column else columns

    def _shifts(self, producer: str) -> Tensor | None:
        if producer in self.consumers and producer not in self.shifts:
            self.shifts[producer] = self._measure(producer)
        return self.shifts.get(producer)

    def _measure(self, producer: str) -> Tensor | None:
        """Return each row's shift, or None. All ranks read the same samples, so the count of ranks changes nothing."""
        consumers = self.consumers[producer][:SAMPLED_CONSUMERS]
        sample = [dequantize(self.source.read(name, range(self.weights[name].shape[0])[:SAMPLE])) for name in consumers]
        by_column = column_exponents(torch.cat([each.float() for each in sample]))
        shape = self.weights[producer].shape
        consumed = torch.full(shape[:1], torch.nan)
        consumed.scatter_reduce_(0, self._rows_read_by(consumers[0]), by_column, "mean", include_self=False)
        if not (consumed.abs() >= LEAST_IMBALANCE).any():
            return None
        values = dequantize(self.source.read(producer, None, range(min(SAMPLE, shape[1])) if shape[1:] else None))
        produced = column_exponents(values.float().reshape(shape[0], -1).T.where(consumed.isfinite(), 0))
        # A channel is shifted only if that evens out both its producer and its consumers.
        shifts = (consumed.sign() * torch.minimum(consumed.abs(), produced.abs())).where(consumed * produced < 0, 0)
        return shifts.round().to(torch.int8) if (shifts.abs() >= LEAST_IMBALANCE).any() else None


def column_exponents(values: Tensor) -> Tensor:
    """By how many powers of two each column exceeds the average one, whatever the rows' magnitudes. NaN for zeros."""
    exponents = values.abs().log2_().nan_to_num_(torch.nan, torch.nan, torch.nan)
    return (exponents - exponents.nanmean(1, keepdim=True)).nanmean(0)
