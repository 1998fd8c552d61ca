"""Settling which files are served, before any rank or ingress looks for itself."""

import dataclasses
from pathlib import Path
from typing import Any

import huggingface_hub
from pydantic import SecretStr

from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.adapters import OWN, LoraModule
from latentserve.workers.inspection import (
    AdapterAsModel,
    AdapterFiles,
    describe_adapter,
    hub_commit,
    locate_adapter,
    saved_template,
)
from latentserve.workers.protocol.startup import StartupError


def pinned(settings: Settings) -> Settings:
    """Pins a hub model's commit and token, so that other machines and later rebuilds load the same files."""
    try:
        commit = hub_commit(settings.options)
    except AdapterAsModel:
        settings = on_its_base(settings)
        commit = commit_of_base(settings)
    settings = with_adapters_pinned(settings)
    if commit or any(module.revision for module in settings.lora_modules):
        token = settings.hf_token or ((own := huggingface_hub.get_token()) and SecretStr(own))
        return settings.model_copy(update={"revision": commit or settings.revision, "hf_token": token})
    return settings


def on_its_base(settings: Settings) -> Settings:
    """Turns an adapter that was given as the model into its base model, with the adapter applied to every request."""
    module = LoraModule(OWN, str(settings.model), settings.revision)
    folder = folder_of(module, settings)[0]
    facts = describe_adapter(folder)
    if not facts.base:
        raise StartupError(
            f"{settings.model} is an adapter that names no base model; serve the base, with --lora-modules NAME=PATH."
        )
    changes = {"model": facts.base, "revision": facts.revision, "served_model_name": settings.names}
    changes |= {"chat_template": settings.chat_template or saved_template(folder)}
    return settings.model_copy(update={**changes, "lora_modules": (module, *settings.lora_modules)})


def commit_of_base(settings: Settings) -> str | None:
    """The user never typed the base's name, so an error says where it came from."""
    try:
        return hub_commit(settings.options)
    except StartupError as error:
        raise StartupError(
            f"The adapter's base is {settings.model}. {error} "
            "To use another copy of the base, serve that, with --lora-modules NAME=PATH."
        ) from error


def with_adapters_pinned(settings: Settings) -> Settings:
    """Gives each adapter its digest. Limits that were not given are made to fit the adapters."""
    if not settings.lora_modules:
        return settings
    if taken := [module.name for module in settings.lora_modules if module.name in settings.names]:
        raise StartupError(f"{taken[0]!r} is the model's own name; give its adapter another in --lora-modules.")
    modules = tuple(read_adapter(module, settings)[0] for module in settings.lora_modules)
    rank = max(describe_adapter(folder_of(module, settings)[0]).rank for module in modules)
    fitting: dict[str, Any] = {"max_lora_rank": max(rank, settings.max_lora_rank)}
    if not settings.training_api:  # No others can come.
        fitting = {"max_lora_rank": rank, "max_loras": min(len(modules), settings.max_loras)}
    fitting = {name: value for name, value in fitting.items() if name not in settings.model_fields_set}
    return settings.model_copy(update=fitting | {"lora_modules": modules, "enable_lora": True})


def read_adapter(module: LoraModule, settings: Settings) -> tuple[LoraModule, AdapterFiles]:
    """Returns the module with its digest, and with its absolute path or its commit."""
    folder, commit = folder_of(module, settings)
    files = AdapterFiles.read(folder)
    path = module.path if commit else str(folder)
    return dataclasses.replace(module, path=path, revision=commit, digest=files.digest), files


def folder_of(module: LoraModule, settings: Settings) -> tuple[Path, str | None]:
    return locate_adapter(module.path, module.revision, settings.options.hf_token)
