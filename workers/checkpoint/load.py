"""From what `locate` found to a model and its weights, whichever kind of file holds them."""

from pathlib import Path
from typing import TYPE_CHECKING

from latentserve.workers.checkpoint.files import read_config
from latentserve.workers.model.architecture import Architecture
from latentserve.workers.model.families import parse
from latentserve.workers.protocol.startup import Options

if TYPE_CHECKING:
    from latentserve.workers.model.weights import Source


def read_architecture(path: Path, options: Options) -> Architecture:
    """This needs no torch, and reads no weights."""
    return parse(read_config(path if path.suffix == ".json" else path / "config.json"))


def open_weights(path: Path, options: Options) -> "Source":
    from latentserve.workers.checkpoint.reader import Checkpoint

    return Checkpoint(path)
