"""Which layers each pipeline stage holds."""

import functools
import itertools
import re
from dataclasses import replace

from latentserve.workers.kv_cache.spec import PagedState
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.footprint import Footprint
from latentserve.workers.planning.layout import check_layout
from latentserve.workers.protocol.startup import Options, StartupError


def split_model(model: ModelSpec, options: Options, size: int) -> list[ModelSpec]:
    """The model as each stage of `size` ranks holds it, from the first to the last."""
    model = replace(model.whole, data_parallel=options.data_parallel_attention and size > 1)
    count = options.pipeline_parallel
    if count == 1:
        return [model]
    starts = possible_starts(model)
    if count > len(starts):
        shared = " that a stage can begin with, since the others share an earlier layer's cache or top-k selection"
        which = "" if len(starts) == len(model.layers) else shared
        raise StartupError(f"--pipeline-parallel is {count}, but the model has {len(starts)} layers{which}.")
    has_drafter = model.has_mtp and options.speculate in ("auto", "mtp")
    # The drafter is on the last stage, which should have every layer that it reads.
    early = [start for start in starts if all(start <= tap for tap in model.mtp_kind.taps)]
    if has_drafter and count <= len(early):
        starts = early
    bounds = [*starts, len(model.layers)]
    runs = [replace(model, stage=range(*pair)) for pair in itertools.pairwise(bounds)]
    sizes = [Footprint.of(run, options, size - 1, size).weight_bytes for run in runs]
    if has_drafter:
        sizes[-1] += Footprint.of_mtp_layer(runs[-1], options, size - 1, size).weight_bytes
    cuts = even_cuts(sizes, count)
    model = replace(model, stage_starts=tuple(bounds[first] for first in cuts[:-1]))
    return [replace(model, stage=range(bounds[first], bounds[end])) for first, end in itertools.pairwise(cuts)]


def check_prefill_split(model: ModelSpec, decode: Options, prefill: Options) -> None:
    """Refuse a split of the prefill groups that cannot run, or whose pages the decode groups could not read."""
    try:
        check_layout(model, prefill, prefill.tensor_parallel)
        written = split_model(model, prefill, prefill.tensor_parallel)[0].whole
    except StartupError as error:
        raise StartupError(re.sub("--(tensor|pipeline)-", r"--prefill-\1-", str(error))) from error
    read = split_model(model, decode, decode.tensor_parallel)[0].whole
    if written.cache_spec("float32") != read.cache_spec("float32"):
        raise StartupError(
            "This model's layers share pages within a stage, so prefill groups must have the same stages as the "
            "others; leave out --prefill-pipeline-parallel, and with several stages --prefill-tensor-parallel too."
        )


def possible_starts(model: ModelSpec) -> list[int]:
    """A stage cannot begin with a layer that takes an earlier one's choice, or between rows and a reader of them."""
    # Layers that only take turns in a buffer read nothing of each other's.
    every = model.cache_spec("float32").buffers.values()
    buffers = [each for each in every if isinstance(each.state, PagedState) and each.state.turns == 1]
    tied = {index for buffer in buffers for reader, owner in buffer.readers for index in range(owner + 1, reader + 1)}
    standalone = (index for index, layer in enumerate(model.layers) if layer.mixer == layer.mixer.standalone)
    return [index for index in standalone if index not in tied]


def even_cuts(sizes: list[float], count: int) -> tuple[int, ...]:
    """The bounds of `count` runs, none empty, whose largest sum is the least. Ties go to the most even."""
    totals = [0.0, *itertools.accumulate(sizes)]

    @functools.cache
    def best(end: int, runs: int) -> tuple[float, float, tuple[int, ...]]:
        """Return the best cut of the sizes before `end`, as (largest sum, sum of the sums' squares, bounds)."""
        if runs == 1:
            return totals[end], totals[end] ** 2, (0, end)
        choices = []
        for start in range(runs - 1, end):
            largest, squares, bounds = best(start, runs - 1)
            last = totals[end] - totals[start]
            choices.append((max(largest, last), squares + last**2, (*bounds, end)))
        return min(choices)

    return best(len(sizes), count)[2]
