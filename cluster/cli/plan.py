"""`latentserve plan`: whether a model fits, and how best to split it over several nodes."""

import dataclasses
import shlex
from typing import Annotated, Any

import typer

from latentserve.cluster.cli import hardware
from latentserve.cluster.cli.arguments import as_flags
from latentserve.cluster.settings import MODEL_FORMS, Settings
from latentserve.cluster.settings.sources import gather
from latentserve.cluster.terminal import plain_console, printable
from latentserve.workers import inspection
from latentserve.workers.protocol.startup import StartupError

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
    model: Annotated[
        str | None, typer.Argument(help=f"{MODEL_FORMS}. A config.json is enough. Without one, only the hardware.")
    ] = None,
    address: Annotated[str | None, typer.Option(help="A Ray to plan for, such as `auto`.")] = None,
    device: Annotated[str | None, typer.Option(help=described("device"))] = None,
    gpu_memory: Annotated[float | None, amount("GiB of each rank's GPU, to plan for another machine.")] = None,
    bandwidth: Annotated[float | None, amount("GB/s of each rank's GPU, to plan for another machine.")] = None,
    tensor_parallel: Annotated[
        int | None, count(256, "Ranks in each stage. [default: the GPUs found, or 1]", "--tensor-parallel", "-tp")
    ] = None,
    pipeline_parallel: Annotated[int | None, count(256, "Stages. [default: 1]", "--pipeline-parallel", "-pp")] = None,
    data_parallel_attention: Annotated[bool, typer.Option(help=described("data_parallel_attention"))] = False,
    prefill_groups: Annotated[int | None, count(1024, "Plan for this many prefill groups too.")] = None,
    prefill_tensor_parallel: Annotated[int | None, count(256, "Ranks in each stage of a prefill group.")] = None,
    prefill_pipeline_parallel: Annotated[int | None, count(256, "Stages in a prefill group.")] = None,
    nodes: Annotated[int | None, count(64, "Compare the splits over this many nodes.")] = None,
    gpus_per_node: Annotated[int | None, count(72, "With --nodes: GPUs in each node. [default: 8]")] = None,
    link_gbps: Annotated[float, amount("With --nodes: Gbit/s between one node and the others.")] = 100,
    link_latency_us: Annotated[float, amount("With --nodes: microseconds for a small all-reduce between them.")] = 50,
    cpu_experts: Annotated[str | None, typer.Option(metavar="all|N", help=described("cpu_experts"))] = None,
    host_memory: Annotated[float | None, amount("GiB of the host's memory, for each rank.")] = None,
    host_bandwidth: Annotated[float | None, amount("GB/s of the host's memory, for each rank.")] = None,
    quantization: Annotated[str | None, typer.Option(help=described("quantization"))] = None,
    dtype: str = "auto",
    kv_cache_dtype: Annotated[str, typer.Option(help=described("kv_cache_dtype"))] = "auto",
    host_cache_gb: Annotated[float | None, typer.Option(min=0, help=described("host_cache_gb"))] = None,
    max_context: Annotated[str | None, typer.Option(metavar="N", help=described("max_context"))] = None,
    max_num_seqs: Annotated[int | None, typer.Option(min=1, help=described("max_num_seqs"))] = None,
    enable_lora: Annotated[bool, typer.Option(help="Count the slots for adapters.")] = False,
    max_loras: Annotated[int | None, typer.Option(help=described("max_loras"))] = None,
    max_lora_rank: Annotated[int | None, typer.Option(help=described("max_lora_rank"))] = None,
    lora_target_modules: Annotated[list[str] | None, typer.Option(help=described("lora_target_modules"))] = None,
    language_model_only: Annotated[bool, typer.Option(help=described("language_model_only"))] = False,
    override_kv: Annotated[list[str] | None, typer.Option(help=described("override_kv"))] = None,
    shard_cache: bool = False,
    revision: str | None = None,
) -> None:
    """Say whether a model fits this machine, or another, and how to split it, without its weights."""
    split = {"tensor_parallel": tensor_parallel, "pipeline_parallel": pipeline_parallel}
    split |= {"data_parallel_attention": data_parallel_attention, "prefill_groups": prefill_groups}
    split |= {"prefill_tensor_parallel": prefill_tensor_parallel}
    split |= {"prefill_pipeline_parallel": prefill_pipeline_parallel}
    rest: dict[str, Any] = {"revision": revision, "dtype": dtype, "quantization": quantization}
    rest |= {"cpu_experts": cpu_experts, "kv_cache_dtype": kv_cache_dtype, "shard_cache": shard_cache}
    rest |= {"max_context": max_context, "max_num_seqs": max_num_seqs, "host_cache_gb": host_cache_gb}
    rest |= {"enable_lora": enable_lora, "max_loras": max_loras, "max_lora_rank": max_lora_rank}
    rest |= {"lora_target_modules": lora_target_modules, "override_kv": override_kv}
    rest |= {"language_model_only": language_model_only}
    settings = gather({"model": model, "address": address, "device": device} | split | rest)
    if nodes and (chosen := as_flags(split)):
        raise StartupError(f"--nodes compares all the splits, and {chosen[0]} names one; leave out either.")
    if settings.device == "cpu" and (gpu_memory or bandwidth or nodes):
        raise StartupError("--gpu-memory, --bandwidth and --nodes describe GPUs; leave them out with --device cpu.")
    is_elsewhere = settings.model and (gpu_memory or bandwidth or nodes) and not settings.address
    machines = [] if is_elsewhere else hardware.find_machines(settings.address)
    show_rows(hardware.machine_rows(machines, settings.address))
    if not settings.model:
        return
    given = {"memory": (gpu_memory, hardware.GIB), "bandwidth": (bandwidth, 1e9)}
    given |= {"host_memory": (host_memory, hardware.GIB), "host_bandwidth": (host_bandwidth, 1e9)}
    figures = {name: hardware.Figure(value * unit, "given") for name, (value, unit) in given.items() if value}
    most_gpus = max((len(machine.gpus) for machine in machines), default=0)
    # On a machine without GPUs, these flags are about another machine.
    means_gpus = figures or nodes or as_flags(split) or cpu_experts or settings.device == "cuda"
    if not most_gpus and means_gpus and settings.device != "cpu":
        settings, each = settings.model_copy(update={"device": "cuda"}), hardware.ASSUMED
    else:
        settings = hardware.settled_on(machines, settings)
        each = hardware.measured(machines, ranks_of(settings), settings.device == "cpu")
        if settings.device == "cpu":
            figures |= {name.removeprefix("host_"): figure for name, figure in figures.items()}
    each = dataclasses.replace(each, **figures)
    show_rows(each.rows(settings.device == "cpu"))
    if not nodes:
        return show_plan(settings, each)
    per_node = gpus_per_node or most_gpus or 8
    link = f"{link_gbps:g} Gbit/s and {link_latency_us:g} us"
    show_rows({"nodes": f"{nodes} of {per_node} GPUs, with links of {link} (not measured)"})
    network = {"link": link_gbps * 1e9 / 8, "round_trip": link_latency_us / 1e6}
    options = settings.options
    table, best = inspection.compare_splits(options, nodes=nodes, ranks_per_node=per_node, **network, **each.values)
    show_table(table)
    if not best:
        raise StartupError("No split leaves room for a cache. Add nodes, or try --quantization or --cpu-experts.")
    plain_console().print(f"\n{LIMITS}\n\nRecommended:\n  {printable(command(settings, nodes, best, rest))}")


def ranks_of(settings: Settings) -> int:
    return sum(group.options.ranks for group in settings.each_group(1))


def show_plan(settings: Settings, each: hardware.RankHardware) -> None:
    options = settings.options
    show_rows({"ranks": f"{options.ranks}, on {'the CPU' if options.device == 'cpu' else 'a GPU each'}"})
    show_rows(*inspection.plan(options, **each.values))
    if settings.prefill_groups:
        prefill = settings.for_prefill.options
        inspection.check_prefill_split(options, prefill)
        plain_console().print(f"\nEach prefill group, of {prefill.ranks} ranks:")
        show_rows(*inspection.plan(prefill, **each.values))


def show_rows(rows: dict[str, str], problem: str | None = None) -> None:
    for name, value in rows.items():
        plain_console().print(f"{name:24}{value}")
    if problem:
        raise StartupError(problem)


def show_table(table: list[tuple[str, ...]]) -> None:
    """Prints a table with each row on one line, however narrow the terminal."""
    first, *others = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *figures in table:
        plain_console().print("  ".join([name.ljust(first), *map(str.rjust, figures, others)]).rstrip())


def command(settings: Settings, nodes: int, split: str, rest: dict[str, Any]) -> str:
    cluster = ["--address", settings.address or "auto", "--nodes", str(nodes)] if nodes > 1 else []
    model = (settings.model or "").removesuffix("/config.json")
    return shlex.join(["latentserve", "serve", model, *cluster, *split.split(), *as_flags(rest)])
