"""What the command and the ingress ask about a model without running it.

Every process of the server imports this file, so each function imports what it needs.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentserve.kernels.folders import cache_folder
from latentserve.workers.checkpoint.adapter_files import AdapterFiles as AdapterFiles
from latentserve.workers.checkpoint.adapter_files import describe_adapter as describe_adapter
from latentserve.workers.checkpoint.adapter_files import locate_adapter as locate_adapter
from latentserve.workers.checkpoint.adapter_files import saved_template as saved_template
from latentserve.workers.checkpoint.files import AdapterAsModel as AdapterAsModel
from latentserve.workers.checkpoint.files import refuse_adapter
from latentserve.workers.checkpoint.hub import remove_abandoned
from latentserve.workers.checkpoint.locate import commit_of, downloaded_bytes, locate, repository_of
from latentserve.workers.protocol.imports import import_transformers_without_torch
from latentserve.workers.protocol.machine import Machine
from latentserve.workers.protocol.startup import ModelFacts, Options, StartupError, Vision
from latentserve.workers.protocol.text_files import TextFiles

if TYPE_CHECKING:
    from latentserve.workers.models.spec import ModelSpec


def hub_commit(options: Options) -> str | None:
    """Download all of a model but its weights, and return the commit. Return None for a local model."""
    path = locate(options, weights=False)
    refuse_adapter(path)
    return commit_of(path, options)


def remove_partial_downloads(options: Options) -> None:
    """Delete the partial downloads that killed ranks left on this machine."""
    for model in (options.model, options.draft_model or options.model):
        remove_abandoned(repository_of(model))


def prepare(options: Options, weights: bool) -> ModelFacts:
    """Download all of a model but its weights, and check it. With `weights`, check a local folder's weights too."""
    from latentserve.workers.checkpoint.describe import describe
    from latentserve.workers.checkpoint.draft_model import NO_MTP_LAYER, find_draft_model
    from latentserve.workers.checkpoint.load import read_model_spec
    from latentserve.workers.checkpoint.manifest import Manifest
    from latentserve.workers.planning.layout import check_layout
    from latentserve.workers.planning.stages import split_model

    path = locate(options, weights=False)
    facts = describe(path, options)  # This checks all the tensors of a GGUF model, whose headers list them.
    if options.quantization:
        read_model_spec(path, options)  # This refuses a checkpoint that is quantized already.
    if options.pipeline_parallel > 1 or options.data_parallel_attention:
        model = read_model_spec(path, options)
        check_layout(model, options, options.tensor_parallel)
        split_model(model, options, options.tensor_parallel)  # This refuses more stages than layers.
    if weights and not facts.commit and path.is_dir():
        Manifest(path)
    if options.draft_model:
        find_draft_model(options, facts)
    if options.speculate == "mtp" and not read_model_spec(path, options).has_mtp:
        raise StartupError(NO_MTP_LAYER)
    return facts


def check_prefill_split(decode: Options, prefill: Options) -> None:
    """See `stages.check_prefill_split`."""
    from latentserve.workers.planning import stages

    stages.check_prefill_split(planned_model(decode), decode, prefill)


def check_once(check: Callable[[], None], facts: ModelFacts, settings: object) -> None:
    """Run a check of a model's text files, unless the same files have passed it under the same settings."""
    from latentserve.workers.checkpoint.remembered import remembered

    remembered(check, lambda: ("check", settings, TextFiles.read(facts).digest))


def image_text(vision: Vision, width: int, height: int) -> str:
    """Return the text that replaces the placeholder of an image. Raise ValueError if the model takes no such size."""
    import_transformers_without_torch()
    from latentserve.workers.vision.processors import image_processor

    return image_processor(vision).text(width, height)


def quantization_of(options: Options) -> str | None:
    """The name of the format that the weights are served in, unless that is plain floats."""
    quantization = planned_model(options).quantization
    return quantization.name if quantization else None


def bytes_downloaded(options: Options) -> int:
    """Return the bytes of the model's files, whole or partial, in this machine's hub cache."""
    return downloaded_bytes(options.model)


def unpack(text_files: TextFiles) -> ModelFacts:
    """Return the model's facts with a private copy of its files, which later changes to its folder do not affect."""
    return text_files.unpack(cache_folder() / "tokenizers")


def plan(
    options: Options, memory: float, bandwidth: float, host_memory: float, host_bandwidth: float
) -> tuple[dict[str, str], str | None]:
    """See `report.report`."""
    from latentserve.workers.planning.report import report

    return report(planned_model(options), options, memory, bandwidth, host_memory, host_bandwidth)


def survey() -> Machine:
    """Measure this machine. This imports torch, and takes memory on each GPU until the process ends."""
    from latentserve.workers.executor import survey

    return survey.survey()


def compare_splits(options: Options, **hardware: Any) -> tuple[list[tuple[str, ...]], str | None]:
    """See `advice.comparison` and `splits.Hardware`."""
    from latentserve.workers.planning.advice import comparison
    from latentserve.workers.planning.layout import check_layout
    from latentserve.workers.planning.splits import Hardware

    model = planned_model(options)
    check_layout(model, options, hardware["ranks_per_node"])
    return comparison(model, dataclasses.replace(options, device="cuda"), Hardware(**hardware))


def planned_model(options: Options) -> "ModelSpec":
    from latentserve.workers.checkpoint.load import read_model_spec

    given = Path(options.model or "").expanduser()
    return read_model_spec(given if given.suffix == ".json" else locate(options, weights=False), options)


def numa_ranks(options: Options, groups: int, cpus: float) -> int:
    """Return the group size that gives each of this machine's NUMA nodes a rank, or 1 if no size suits.

    `cpus` is what the server may use. A small container on a large machine would gain only processes.
    """
    from latentserve.workers.executor.numa import usable_nodes

    nodes = usable_nodes()
    ranks, left_over = divmod(len(nodes), groups)
    if ranks < 2 or left_over or cpus < len(nodes) or cpus <= len(nodes[0].cores):
        return 1
    from latentserve.workers.planning.layout import repeats_cache, splits_well

    model = planned_model(options)
    if options.cache_tokens and not options.shard_cache and repeats_cache(model, ranks):
        return 1  # Each rank would hold a copy of a cache whose size was chosen for one.
    return ranks if splits_well(model, ranks) else 1
