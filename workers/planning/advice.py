"""What to tell users about the splits: `plan`'s table, and a warning at the start if the network is too slow."""

from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.planning.capacity import GIB
from latentserve.workers.planning.splits import Hardware, Limits, ParallelPlan, best_of, compare, limits_of
from latentserve.workers.protocol.startup import Options

HEADINGS = ("split", "GiB a rank", "tokens that fit", "kB a token", "round trips", "one stream", "full batch")
WORTH_SAYING = 1.5  # Another split is suggested if it is this many times as fast for one stream.


def comparison(model: ModelSpec, options: Options, hardware: Hardware) -> tuple[list[tuple[str, ...]], str | None]:
    """The rows of a table, and the flags of the best split if any fits."""
    limits = compare(model, options, hardware)
    best = best_of(limits)
    return [HEADINGS, *map(cells, limits)], best.split.flags if best else None


def cells(limits: Limits) -> tuple[str, ...]:
    sizes = f"{limits.weight_bytes / GIB:,.1f}", f"{limits.tokens:,}"
    traffic = f"{limits.traffic.sent_bytes / 1e3:,.0f}", f"{limits.traffic.round_trips}"
    speeds = (f"{limits.single:,.1f}", f"{limits.batch:,.0f}") if limits.fits else ("no room", "")
    return limits.split.flags, *sizes, *traffic, *speeds


def better_split(model: ModelSpec, options: Options, hardware: Hardware) -> str | None:
    """Suggest a much faster split, if there is one, for a group whose network has been measured."""
    ranks = hardware.nodes * hardware.ranks_per_node // options.pipeline_parallel
    present = ParallelPlan(1, options.pipeline_parallel, ranks, options.data_parallel_attention)
    own = limits_of(model, options, present, hardware)
    others = [each for each in compare(model, options, hardware) if each.split.groups == 1]
    best = best_of([each for each in others if each.single >= WORTH_SAYING * own.single])
    if not best:
        return None
    return (
        f"An all-reduce between this group's nodes takes {1e3 * hardware.round_trip:.2g} ms, and a token needs "
        f"{own.traffic.round_trips}. That limits a stream to {own.single:,.0f} tokens/s; "
        f"with {best.split.flags} the limit would be {best.single:,.0f}."
    )
