"""What a family's file declares."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from latentserve.workers.models.gguf.config import GgufReader
from latentserve.workers.models.names import Renames
from latentserve.workers.models.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    model_types: tuple[str, ...]  # As config.json names them.
    # The name of transformers' class, which validates the config and fills in its defaults. If transformers has none,
    # `spec` gets the config as a dictionary.
    config_class: str | None
    spec: Callable[[Any], ModelSpec]  # Builds the spec from an instance of that class.
    gguf: dict[str, GgufReader] = field(default_factory=dict)  # By the `general.architecture` of a GGUF file.
    renames: Renames = ()  # These turn stored names, in safetensors and in GGUF, into those that the layers declare.
    marks: tuple[str, ...] = ()  # If another family has its model type, a config is this one's if it sets any of these.
    fixed: dict[str, Any] = field(default_factory=dict)  # Settings, with the one value of each that is implemented.
