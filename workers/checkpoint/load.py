"""From what `locate` found to a model and its weights, whichever kind of file holds them."""

from pathlib import Path
from typing import TYPE_CHECKING

from latentserve.workers.checkpoint.files import read_config
from latentserve.workers.checkpoint.gguf.contents import read_contents
from latentserve.workers.checkpoint.gguf.manifest import Manifest
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.families import parse
from latentserve.workers.protocol.startup import Options

if TYPE_CHECKING:
    from latentserve.workers.model.weights import Source


def read_architecture(path: Path, options: Options) -> Architecture:
    """This needs no torch, and reads no weights."""
    if is_gguf_model(path):
        return Manifest(read_contents(path)).model
    return parse(read_config(path if path.suffix == ".json" else path / "config.json"))


def open_weights(path: Path, options: Options) -> "Source":
    from latentserve.workers.checkpoint.gguf.reader import GgufCheckpoint
    from latentserve.workers.checkpoint.reader import Checkpoint

    return GgufCheckpoint(path) if is_gguf_model(path) else Checkpoint(path)


def is_gguf_model(path: Path) -> bool:
    return not path.is_dir() and path.suffix != ".json"
