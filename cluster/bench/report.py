"""Summarizes a benchmark's timings as statistics, a table and a plot."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from rich.table import Table

from latentserve.cluster.bench.load import Timing, Workload
from latentserve.cluster.bench.replay import Replay
from latentserve.cluster.terminal import printable


@dataclass(frozen=True, slots=True)
class Result:
    """The results of one server under one load."""

    url: str
    load: str
    concurrency: int | None
    rate: float | None
    seconds: float
    requests_per_second: float
    tokens_per_second: float
    ttft_median_ms: float
    ttft_p95_ms: float
    ttft_p99_ms: float
    between_median_ms: float | None  # These two are None if no reply had two tokens.
    between_p99_ms: float | None
    latency_median_ms: float
    reusable: float | None  # These two are shares of a replay's prompt tokens.
    reused: float | None  # It is None if the server does not say what it had cached.

    @classmethod
    def of(cls, url: str, load: Workload | Replay, timings: list[Timing]) -> "Result":
        seconds = max(timing.chunks[-1] for timing in timings) - min(timing.sent for timing in timings)
        firsts = [timing.chunks[0] - timing.sent for timing in timings]
        gaps = [later - earlier for timing in timings for earlier, later in itertools.pairwise(timing.chunks)]
        cached = [timing.cached for timing in timings if timing.cached is not None]
        return cls(
            url=url,
            load=label(load),
            concurrency=load.concurrency,
            rate=load.rate if isinstance(load, Workload) else None,
            seconds=seconds,
            requests_per_second=len(timings) / seconds,
            tokens_per_second=sum(timing.tokens for timing in timings) / seconds,
            ttft_median_ms=milliseconds(firsts, 50),
            ttft_p95_ms=milliseconds(firsts, 95),
            ttft_p99_ms=milliseconds(firsts, 99),
            between_median_ms=milliseconds(gaps, 50) if gaps else None,
            between_p99_ms=milliseconds(gaps, 99) if gaps else None,
            latency_median_ms=milliseconds([timing.chunks[-1] - timing.sent for timing in timings], 50),
            reusable=load.reusable if isinstance(load, Replay) else None,
            reused=sum(cached) / load.tree.prompt_tokens if isinstance(load, Replay) and cached else None,
        )

    def cells(self) -> dict[str, str]:
        """The figures that the table shows, by their headings."""
        if self.reusable is None:
            between = self.between_median_ms, self.between_p99_ms
            return {
                "tokens/s": f"{self.tokens_per_second:,.1f}",
                "first token\nmedian, p99 ms": f"{self.ttft_median_ms:,.0f}, {self.ttft_p99_ms:,.0f}",
                "between tokens\nmedian, p99 ms": ", ".join(f"{each:,.1f}" for each in between if each is not None),
            }
        firsts = self.ttft_median_ms, self.ttft_p95_ms, self.ttft_p99_ms
        return {
            "seconds": f"{self.seconds:,.1f}",
            "first token, s\nmedian, p95, p99": ", ".join(f"{each / 1e3:.2f}" for each in firsts),
            "reused of\nreusable, %": f"{'?' if self.reused is None else round(100 * self.reused, 1)}"
            f" of {100 * self.reusable:.1f}",
        }


def label(load: Workload | Replay) -> str:
    if isinstance(load, Workload) and load.rate:
        return f"{load.rate:g}/s"
    return f"{load.concurrency} at once" if load.concurrency else "as timed"


def milliseconds(seconds: list[float], percentile: int) -> float:
    return 1e3 * float(np.percentile(seconds, percentile))


def table(results: list[Result]) -> Table:
    """Each server's throughput is also given as a multiple of the first's under the same load."""
    rows, first = Table(box=None, pad_edge=False), {result.load: result for result in reversed(results)}
    rows.add_column("server", overflow="fold")
    speed, *latencies = results[0].cells()
    for heading in ("load", speed, "ratio", *latencies):
        rows.add_column(heading, justify="right", no_wrap=True)
    for each in results:
        server = printable(each.url.partition("://")[2] or each.url, keep="")
        ratio = each.tokens_per_second / first[each.load].tokens_per_second
        speed, *latencies = each.cells().values()
        rows.add_row(server, each.load, speed, f"{ratio:.2f}", *latencies)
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
