"""`latentserve bench`: each load on each server, one at a time."""

import asyncio
import dataclasses
import functools
import json
from pathlib import Path

from rich.progress import Progress

from latentserve.cluster.bench.load import Target, Workload
from latentserve.cluster.bench.report import Result, plot, table
from latentserve.cluster.client import ClientError
from latentserve.cluster.terminal import plain_console


def sweep(targets: list[Target], workloads: list[Workload], json_path: Path, plot_path: Path) -> None:
    if absent := [path.parent for path in (json_path, plot_path) if not path.parent.is_dir()]:
        raise ClientError(f"There is no folder {absent[0]}.")
    results = measure(targets, workloads)
    plain_console().print(table(results))
    lengths = {name: getattr(workloads[0], name) for name in ("tokens_in", "tokens_out", "shared_prefix")}
    try:
        json_path.write_text(json.dumps(lengths | {"results": list(map(dataclasses.asdict, results))}, indent=1))
        plot(results, plot_path)
    except OSError as error:
        raise ClientError(f"Cannot write {error.filename}: {error.strerror}.") from error
    plain_console(stderr=True).print(f"Wrote {json_path} and {plot_path}.")


def measure(targets: list[Target], workloads: list[Workload]) -> list[Result]:
    results, console = [], plain_console(stderr=True)
    for target in targets:  # This warms each one up, and finds a wrong address before the long part.
        asyncio.run(target.run(Workload(1, 8, 2, vocabulary=workloads[0].vocabulary)))
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("Requests", total=len(targets) * sum(workload.requests for workload in workloads))
        for target in targets:
            for workload in workloads:
                traces = asyncio.run(target.run(workload, functools.partial(progress.advance, bar)))
                results.append(Result.of(target.url, workload, traces))
                console.print(f"{len(results)} of {len(targets) * len(workloads)} loads done.")
    return results
