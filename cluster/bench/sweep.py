"""`latentserve bench`: each load on each server, one at a time."""

import asyncio
import dataclasses
import functools
import json
from collections.abc import Sequence
from pathlib import Path

from rich.progress import Progress

from latentserve.cluster.bench.load import Target, Workload
from latentserve.cluster.bench.replay import Replay
from latentserve.cluster.bench.report import Result, plot, table
from latentserve.cluster.client import ClientError
from latentserve.cluster.terminal import plain_console


def sweep(
    targets: list[Target],
    loads: Sequence[Workload | Replay],
    settings: dict[str, object],
    json_path: Path,
    plot_path: Path,
) -> None:
    """`settings` is what the loads have in common, which is saved beside the results."""
    if absent := [path.parent for path in (json_path, plot_path) if not path.parent.is_dir()]:
        raise ClientError(f"There is no folder {absent[0]}.")
    results = measure(targets, loads)
    plain_console().print(table(results))
    try:
        json_path.write_text(json.dumps(settings | {"results": list(map(dataclasses.asdict, results))}, indent=1))
        plot(results, plot_path)
    except OSError as error:
        raise ClientError(f"Cannot write {error.filename}: {error.strerror}.") from error
    plain_console(stderr=True).print(f"Wrote {json_path} and {plot_path}.")


def measure(targets: list[Target], loads: Sequence[Workload | Replay]) -> list[Result]:
    results, console = [], plain_console(stderr=True)
    for target in targets:  # This warms each one up, and finds a wrong address before the long part.
        asyncio.run(target.run(Workload(1, 8, 2, vocabulary=loads[0].vocabulary)))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Requests", total=len(targets) * sum(load.requests for load in loads))
        for target in targets:
            for load in loads:
                timings = asyncio.run(target.run(load, functools.partial(progress.advance, bar)))
                results.append(Result.of(target.url, load, timings))
                console.print(f"{len(results)} of {len(targets) * len(loads)} loads done.")
    return results
