"""Summarizes a benchmark's traces as statistics, a table and a plot."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.table import Table

from latentserve.cluster.bench.load import Trace, Workload
from latentserve.cluster.terminal import printable


@dataclass(frozen=True, slots=True)
class Result:
    """The results of one server under one load. The inter-token latencies are None if no reply had two tokens."""

    url: str
    concurrency: int | None
    rate: float | None
    requests_per_second: float
    tokens_per_second: float
    ttft_median_ms: float
    ttft_p99_ms: float
    between_median_ms: float | None
    between_p99_ms: float | None
    latency_median_ms: float

    @classmethod
    def of(cls, url: str, workload: Workload, traces: list[Trace]) -> "Result":
        seconds = max(trace.chunks[-1] for trace in traces) - min(trace.sent for trace in traces)
        firsts = percentiles([trace.chunks[0] - trace.sent for trace in traces])
        gaps = [later - earlier for trace in traces for earlier, later in itertools.pairwise(trace.chunks)]
        between = percentiles(gaps) if gaps else (None, None)
        return cls(
            url, workload.concurrency, workload.rate, len(traces) / seconds, sum(t.tokens for t in traces) / seconds,
            *firsts, between[0], between[1], percentiles([trace.chunks[-1] - trace.sent for trace in traces])[0],
        )  # fmt: skip

    @property
    def load(self) -> str:
        return f"{self.rate:g}/s" if self.rate else f"{self.concurrency} at once"


def percentiles(seconds: list[float]) -> tuple[float, float]:
    median, high = np.percentile(seconds, [50, 99]) * 1e3
    return float(median), float(high)


def table(results: list[Result]) -> Table:
    """Each server's throughput is also given as a multiple of the first's under the same load."""
    rows, first = Table(box=None, pad_edge=False), {result.load: result for result in reversed(results)}
    rows.add_column("server", overflow="fold")
    for heading in ("load", "tokens/s", "ratio", "first token\nmedian, p99 ms", "between tokens\nmedian, p99 ms"):
        rows.add_column(heading, justify="right", no_wrap=True)
    for each in results:
        rows.add_row(
            printable(each.url.partition("://")[2] or each.url, keep=""), each.load, f"{each.tokens_per_second:,.1f}",
            f"{each.tokens_per_second / first[each.load].tokens_per_second:.2f}",
            f"{each.ttft_median_ms:,.0f}, {each.ttft_p99_ms:,.0f}",
            "" if each.between_p99_ms is None else f"{each.between_median_ms:,.1f}, {each.between_p99_ms:,.1f}",
        )  # fmt: skip
    return rows


def plot(results: list[Result], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "median request, seconds", "ylabel": "output tokens/s"})
    for url, group in itertools.groupby(results, lambda result: result.url):
        points = {each.load: (each.latency_median_ms / 1e3, each.tokens_per_second) for each in group}
        axes.plot(*zip(*points.values(), strict=True), marker="o", label=url.replace("$", r"\$"))
        for load, point in points.items():
            axes.annotate(load, point, xytext=(6, -10), textcoords="offset points", fontsize=8)
    axes.margins(0.15)
    axes.set(xlim=(0, None), ylim=(0, None))
    axes.grid(alpha=0.3)
    axes.legend()
    figure.savefig(path, dpi=130, format="svg" if path.suffix.lower() == ".svg" else "png")
