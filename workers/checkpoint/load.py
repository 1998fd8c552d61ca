"""Opens the model that `locate` found and its weights, whichever kind of file holds them."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from latentserve.workers.checkpoint.gguf.manifest import read_manifest
from latentserve.workers.checkpoint.gguf.overrides import refuse_overrides
from latentserve.workers.checkpoint.manifest import planned_model
from latentserve.workers.checkpoint.quantization import quantized_model
from latentserve.workers.checkpoint.tower_files import tower_spec
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.protocol.startup import Options

if TYPE_CHECKING:
    from latentserve.workers.models.source import Source


def read_model_spec(path: Path, options: Options) -> ModelSpec:
    """Read the model's spec, without importing torch or reading any weights."""
    if is_gguf_model(path):
        model = read_manifest(path, options).model
    else:
        refuse_overrides(options)
        model = planned_model(path / "config.json" if path.is_dir() else path)
        model = dataclasses.replace(model, tower=tower_spec(path, options))
    return quantized_model(model, options)


def open_weights(path: Path, options: Options) -> "Source":
    from latentserve.workers.checkpoint.gguf.reader import GgufCheckpoint
    from latentserve.workers.checkpoint.reader import Checkpoint

    return quantizing(GgufCheckpoint(path, options.override_kv) if is_gguf_model(path) else Checkpoint(path), options)


def quantizing(source: "Source", options: Options) -> "Source":
    """Apply --quantization, if it is set."""
    from latentserve.workers.checkpoint.balanced import BalancedSource
    from latentserve.workers.checkpoint.quantizer import QuantizingSource

    quantized = quantized_model(source.model, options)
    return source if quantized is source.model else QuantizingSource(BalancedSource(source), quantized)


def is_gguf_model(path: Path) -> bool:
    return not path.is_dir() and path.suffix != ".json"
