"""`latentserve bench`: its flags, and the loads that they describe."""

import functools
from pathlib import Path
from typing import Annotated

import typer

from latentserve.cluster.client import ClientError

RANDOM_FLAGS = ("rate", "requests", "tokens_in", "tokens_out", "shared_prefix")
TRACE_FLAGS = ("conversations", "shrink", "speed", "block_size")


def bench(
    context: typer.Context,
    urls: Annotated[list[str], typer.Argument(help="OpenAI-compatible servers. Several are compared.")],
    concurrency: Annotated[
        list[int] | None,
        typer.Option(min=1, max=10_000, help="Concurrent requests. Repeatable. [default: 1, 4, 16; 4 for a trace]"),
    ] = None,
    rate: Annotated[list[float] | None, typer.Option(min=0.001, help="Poisson arrivals a second. Repeatable.")] = None,
    requests: Annotated[
        int | None, typer.Option(min=1, max=10**6, help="Requests for each load. [default: 4 rounds, or 32 arrivals]")
    ] = None,
    tokens_in: Annotated[int, typer.Option(min=1, max=10**7)] = 128,
    tokens_out: Annotated[int, typer.Option(min=1)] = 64,
    shared_prefix: Annotated[int, typer.Option(min=0, help="Input tokens that all prompts share.")] = 0,
    trace: Annotated[Path | None, typer.Option(help="Replay this trace: Mooncake's or kv-cache-tester's.")] = None,
    conversations: Annotated[int | None, typer.Option(min=1, help="Replay only this many of its lines.")] = None,
    shrink: Annotated[int, typer.Option(min=1, help="Divide every length in the trace by this.")] = 1,
    speed: Annotated[float | None, typer.Option(min=0.001, help="Keep the trace's times, this much faster.")] = None,
    block_size: Annotated[int, typer.Option(min=1, max=10**6, help="Tokens for a hash in Mooncake's format.")] = 512,
    vocabulary: Annotated[int, typer.Option(min=1, max=2**31, help="Prompts are random IDs under this.")] = 30000,
    model: Annotated[str | None, typer.Option(help="The model to use. By default, each server's first.")] = None,
    api_key: Annotated[str | None, typer.Option(help="The API key, which is sent to every URL.")] = None,
    json: Path = Path("bench.json"),
    plot: Annotated[Path, typer.Option(help="The file for the plot, a PNG or an SVG.")] = Path("bench.png"),
) -> None:
    """Measure throughput and latency, on random prompts or a trace of real traffic."""
    from latentserve.cluster.bench.load import Target, Workload
    from latentserve.cluster.bench.replay import Replay
    from latentserve.cluster.bench.sweep import sweep
    from latentserve.cluster.bench.traces import read_trace

    loads: list[Workload | Replay]
    settings: dict[str, object]
    if trace:
        refuse(context, RANDOM_FLAGS, "cannot be used with --trace")
        traced = read_trace(trace, block_size, conversations)
        replay = functools.partial(Replay, traced, shrink=shrink, speed=speed, vocabulary=vocabulary)
        loads = list(map(replay, concurrency)) if concurrency else [replay(None if speed else 4)]
        settings = {"trace": str(trace), "conversations": len(traced), "shrink": shrink, "speed": speed}
    else:
        refuse(context, TRACE_FLAGS, "needs --trace")
        if shared_prefix > tokens_in:
            raise ClientError("--shared-prefix is part of --tokens-in, and cannot be longer.")
        shape = functools.partial(
            Workload, tokens_in=tokens_in, tokens_out=tokens_out, shared_prefix=shared_prefix, vocabulary=vocabulary
        )
        counts = concurrency or ([] if rate else [1, 4, 16])
        loads = [shape(requests or 4 * count, concurrency=count) for count in counts]
        loads += [shape(requests or 32, rate=each) for each in rate or []]
        settings = {"tokens_in": tokens_in, "tokens_out": tokens_out, "shared_prefix": shared_prefix}
    sweep([Target(url, api_key, model) for url in urls], loads, settings, json, plot)


def refuse(context: typer.Context, flags: tuple[str, ...], reason: str) -> None:
    for flag in flags:
        if (source := context.get_parameter_source(flag)) and source.name == "COMMANDLINE":
            raise ClientError(f"--{flag.replace('_', '-')} {reason}.")
