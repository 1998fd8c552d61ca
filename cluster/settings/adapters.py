"""The value of --lora-modules, in the forms that vLLM takes."""

import json
from dataclasses import dataclass
from typing import Any

from latentserve.cluster.settings.values import one_or_many

OWN = ""  # The name of an adapter that was given as the model. It answers to the model's names.
MAX_NAME = 256
FORMS = 'it must be NAME=PATH, or {"name": NAME, "path": PATH}'


@dataclass(frozen=True, slots=True)
class LoraModule:
    name: str
    path: str  # A folder, or a hub ID.
    revision: str | None = None
    digest: str = ""  # The digest of its files, once they have been read.
    loaded_later: bool = False  # Whether it was loaded while serving.


def module_list(value: Any) -> tuple[LoraModule, ...]:
    modules = tuple(module for entry in one_or_many(value) for module in modules_in(entry))
    names = [module.name for module in modules]
    if twice := [name for name in names if names.count(name) > 1]:
        raise ValueError(f"two adapters are called {twice[0]!r}")
    return modules


def modules_in(entry: Any) -> list[LoraModule]:
    if isinstance(entry, LoraModule):
        return [entry]
    if isinstance(entry, str) and entry.lstrip().startswith(("{", "[")):
        entry = json.loads(entry)
    if isinstance(entry, list):
        return list(module_list(entry))
    if entry in (None, ""):  # As a script's empty variable gives.
        return []
    if isinstance(entry, str):
        entry = dict(zip(("name", "path"), entry.split("=", 1), strict=False))
    name, path = (str(entry.get(key) or "").strip() if isinstance(entry, dict) else "" for key in ("name", "path"))
    if not (name and path):
        raise ValueError(FORMS)
    if len(name) > MAX_NAME:
        raise ValueError(f"an adapter's name may have {MAX_NAME} characters")
    return [LoraModule(name, path)]
