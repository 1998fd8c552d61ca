"""A source whose matrices have columns of like magnitude, which is what quantizing needs.

Neighbouring columns share a scale, so a small column beside a large one would become zeros. That matters when the small
column's input is large. Such a channel gets a power of two moved from the norm or the row that produces it into the
columns that read it, which changes no product.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from latentserve.kernels.quantised import Weight, widen
from latentserve.workers.checkpoint.schemes.readers import as_slice
from latentserve.workers.layers.spec import parts, prediction_parts
from latentserve.workers.layers.loading import Source

SAMPLE = 64  # Rows that stand for a matrix's columns, or columns that stand for its rows.
SAMPLED_CONSUMERS = 3
LEAST_IMBALANCE = 2  # In powers of two. Channels that all stay under it are left as they are.
# By the end of a consumer's module name: that of the module that produces its input, first found first.
PRODUCERS = {
    "q_b_proj": ("q_a_layernorm",),
    "wq_b": ("q_a_layernorm",),
    "kv_b_proj": ("kv_a_layernorm",),
    "o_proj": ("v_proj", "kv_b_proj", "v_b_proj"),
    "down_proj": ("up_proj",),
    **dict.fromkeys(["q_proj", "k_proj", "v_proj", "q_a_proj", "kv_a_proj_with_mqa"], ("input_layernorm",)),
    **dict.fromkeys(["wk", "weights_proj"], ("input_layernorm",)),
    **dict.fromkeys(["gate", "gate_proj", "up_proj"], ("post_attention_layernorm",)),
}


class BalancedSource:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.model = model = source.model
        self.shapes = {name: part.shape for name, part in (parts(model) | prediction_parts(model)).items()}
        self.producers = {name: found for name in self.shapes if (found := self._find_producer(name))}
        self.consumers: dict[str, list[str]] = {}
        for consumer, producer in self.producers.items():
            self.consumers.setdefault(producer, []).append(consumer)
        self.shifts: dict[str, Tensor | None] = {}  # By producer: the exponent that each of its rows gains.

    def read(self, name: str, rows: range | None = None, columns: range | None = None) -> Weight:
        weight = self.source.read(name, rows, columns)
        if (shifts := self._shifts(name.replace(".bias", ".weight"))) is not None:
            own = shifts[as_slice(rows)]
            weight = widen(weight).float().ldexp(own if len(weight.shape) == 1 else own[:, None])
        if name in self.producers and (shifts := self._shifts(self.producers[name])) is not None:
            weight = widen(weight).float().ldexp(-shifts[self._rows_read_by(name)][as_slice(columns)])
        return weight

    def prefetch(self, name: str, rows: range | None = None) -> None:
        self.source.prefetch(name, rows)

    def has_prediction_layer(self) -> bool:
        return self.source.has_prediction_layer()

    def fingerprint(self, thorough: bool, progress: Callable[[int], object]) -> str:
        return self.source.fingerprint(thorough, progress)

    def _find_producer(self, name: str) -> str | None:
        """The nearest in the tree of modules."""
        if name == "lm_head.weight":  # A prediction layer reads the last norm's output and the head too.
            return None if self.model.predicts else "model.norm.weight"
        *path, module, kind = name.split(".")
        parents = (".".join(path[:depth]) for depth in range(len(path), 0, -1))
        candidates = (f"{parent}.{each}.weight" for parent in parents for each in PRODUCERS.get(module, ()))
        return next((each for each in candidates if each in self.shapes), None) if kind == "weight" else None

    def _rows_read_by(self, consumer: str) -> Tensor:
        """The producer's row for each of the consumer's columns."""
        model = self.model
        rows = torch.arange(self.shapes[self.producers[consumer]][0])
        if not consumer.endswith("o_proj.weight"):
            return rows
        if model.grouped:
            return rows.view(model.groups, -1).repeat_interleave(model.heads // model.groups, dim=0).flatten()
        return rows.view(model.heads, -1)[:, -model.value :].flatten()

    def _shifts(self, producer: str) -> Tensor | None:
        if producer in self.consumers and producer not in self.shifts:
            self.shifts[producer] = self._measure(producer)
        return self.shifts.get(producer)

    def _measure(self, producer: str) -> Tensor | None:
        """Every rank reads the same samples, so the model does not depend on the count of ranks."""
        consumers = self.consumers[producer][:SAMPLED_CONSUMERS]
        sample = [widen(self.source.read(name, range(min(SAMPLE, self.shapes[name][0])))) for name in consumers]
        by_column = column_exponents(torch.cat([each.float() for each in sample]))
        shape = self.shapes[producer]
        consumed = torch.full(shape[:1], torch.nan)
        consumed.scatter_reduce_(0, self._rows_read_by(consumers[0]), by_column, "mean", include_self=False)
        if not (consumed.abs() >= LEAST_IMBALANCE).any():
            return None
        values = widen(self.source.read(producer, None, range(min(SAMPLE, shape[1])) if shape[1:] else None))
        produced = column_exponents(values.float().reshape(shape[0], -1).T.where(consumed.isfinite(), 0))
        # A shift evens out both sides, or there is none.
        shifts = (consumed.sign() * torch.minimum(consumed.abs(), produced.abs())).where(consumed * produced < 0, 0)
        return shifts.round().to(torch.int8) if (shifts.abs() >= LEAST_IMBALANCE).any() else None


def column_exponents(values: Tensor) -> Tensor:
    """By how many powers of two each column exceeds the average one, whatever the rows' magnitudes. NaN for zeros."""
    exponents = values.abs().log2_().nan_to_num_(torch.nan, torch.nan, torch.nan)
    return (exponents - exponents.nanmean(1, keepdim=True)).nanmean(0)
