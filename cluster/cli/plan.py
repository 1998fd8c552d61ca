"""`latentserve plan`: whether a model fits, and how best to split it over several nodes."""

import math
import shlex
from typing import Annotated, Any

import typer

from latentserve.cluster.settings import MODEL_FORMS, Settings
from latentserve.cluster.settings.sources import gather
from latentserve.cluster.settings.spellings import spelling_of
from latentserve.cluster.terminal import plain_console, printable
from latentserve.workers.protocol.startup import Options, StartupError

LIMITS = (
    "The last two columns are limits in tokens/s, not forecasts: they count reads of memory and the link, "
    "and nothing else.\nA full batch is as many sequences of 4,096 tokens as fit, up to --max-num-seqs in each group."
)


def described(setting: str) -> str | None:
    return Settings.model_fields[setting].description


def amount(text: str) -> Any:
    return typer.Option(min=0.001, max=1e6, help=text)


def count(most: int, text: str, *flags: str) -> Any:
    return typer.Option(*flags, min=1, max=most, help=text)


def plan(
    model: Annotated[str, typer.Argument(help=f"{MODEL_FORMS}. A config.json is enough.")],
    gpu_memory: Annotated[float, amount("GiB of GPU memory for each rank.")] = 80,
    bandwidth: Annotated[float, amount("GB/s of each rank's memory.")] = 3350,
    tensor_parallel: Annotated[
        int | None, count(256, "Ranks in each stage. [default: 1]", "--tensor-parallel", "-tp")
    ] = None,
    pipeline_parallel: Annotated[int | None, count(256, "Stages. [default: 1]", "--pipeline-parallel", "-pp")] = None,
    data_parallel_attention: Annotated[bool, typer.Option(help=described("data_parallel_attention"))] = False,
    prefill_groups: Annotated[int | None, count(1024, "Plan for this many prefill groups too.")] = None,
    prefill_tensor_parallel: Annotated[int | None, count(256, "Ranks in each stage of a prefill group.")] = None,
    prefill_pipeline_parallel: Annotated[int | None, count(256, "Stages in a prefill group.")] = None,
    nodes: Annotated[int | None, count(64, "Compare the splits over this many nodes.")] = None,
    gpus_per_node: Annotated[int, count(72, "With --nodes: GPUs in each node.")] = 8,
    link_gbps: Annotated[float, amount("With --nodes: Gbit/s between one node and the others.")] = 100,
    link_latency_us: Annotated[float, amount("With --nodes: microseconds for a small all-reduce between them.")] = 50,
    cpu_experts: Annotated[str | None, typer.Option(metavar="all|N", help=described("cpu_experts"))] = None,
    host_memory: Annotated[float | None, amount("GiB for each rank's --cpu-experts. [default: enough]")] = None,
    host_bandwidth: Annotated[float, amount("GB/s of the host's memory, for each rank's --cpu-experts.")] = 200,
    quantization: Annotated[str | None, typer.Option(help=described("quantization"))] = None,
    dtype: str = "auto",
    kv_cache_dtype: Annotated[str, typer.Option(help=described("kv_cache_dtype"))] = "auto",
    host_cache_gb: Annotated[float | None, typer.Option(min=0, help=described("host_cache_gb"))] = None,
    max_context: Annotated[str | None, typer.Option(metavar="N", help=described("max_context"))] = None,
    max_num_seqs: Annotated[int | None, typer.Option(min=1, help=described("max_num_seqs"))] = None,
    shard_cache: bool = False,
    revision: str | None = None,
) -> None:
    """Say whether a model fits and how to split it, without its weights."""
    from latentserve.workers import inspection

    split = {"tensor_parallel": tensor_parallel, "pipeline_parallel": pipeline_parallel}
    split |= {"data_parallel_attention": data_parallel_attention, "prefill_groups": prefill_groups}
    split |= {"prefill_tensor_parallel": prefill_tensor_parallel}
    split |= {"prefill_pipeline_parallel": prefill_pipeline_parallel}
    rest: dict[str, Any] = {"revision": revision, "dtype": dtype, "quantization": quantization}
    rest |= {"cpu_experts": cpu_experts, "kv_cache_dtype": kv_cache_dtype, "shard_cache": shard_cache}
    rest |= {"max_context": max_context, "max_num_seqs": max_num_seqs, "host_cache_gb": host_cache_gb}
    settings = gather({"model": model} | split | rest)
    options = settings.options
    memories = {
        "memory": gpu_memory * 2**30,
        "bandwidth": bandwidth * 1e9,
        "host_memory": host_memory * 2**30 if host_memory else math.inf,
        "host_bandwidth": host_bandwidth * 1e9,
    }
    if not nodes:
        show_rows(*inspection.plan(options, **memories))
        if prefill_groups:
            prefill = settings.for_prefill.options
            inspection.check_prefill_split(options, prefill)
            plain_console().print(f"\nEach prefill group, of {prefill.ranks} ranks:")
            show_rows(*inspection.plan(prefill, **memories))
        return
    if chosen := as_flags(split):
        raise StartupError(f"--nodes compares all the splits, and {chosen[0]} names one; leave out either.")
    network = {"link": link_gbps * 1e9 / 8, "round_trip": link_latency_us / 1e6}
    table, best = inspection.compare_splits(options, nodes=nodes, ranks_per_node=gpus_per_node, **network, **memories)
    show_table(table)
    if not best:
        raise StartupError("No split leaves room for a cache. Add nodes, or try --quantization or --cpu-experts.")
    plain_console().print(f"\n{LIMITS}\n\nRecommended:\n  {printable(command(options, nodes, best, rest))}")


def show_rows(rows: dict[str, str], problem: str | None) -> None:
    plain_console().print("\n".join(f"{name:24}{value}" for name, value in rows.items()))
    if problem:
        raise StartupError(problem)


def show_table(table: list[tuple[str, ...]]) -> None:
    """Prints a table with each row on one line, however narrow the terminal."""
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *figures in table:
        plain_console().print("  ".join([name.ljust(first), *map(str.rjust, figures, others)]).rstrip())


def command(options: Options, nodes: int, split: str, rest: dict[str, Any]) -> str:
    cluster = ["--address", "auto", "--nodes", str(nodes)] if nodes > 1 else []
    model = (options.model or "").removesuffix("/config.json")
    return shlex.join(["latentserve", "serve", model, *cluster, *split.split(), *as_flags(rest)])


def as_flags(values: dict[str, Any]) -> list[str]:
    """Returns the command-line flags for the values that are set."""
    words = []
    for name, value in values.items():
        if value is not False and value not in (None, "auto"):
            words += [spelling_of(name)] if value is True else [spelling_of(name), str(value)]
    return words
