"""Builds `Settings` from flags, variables and a file, or reports all their problems at once."""

import logging
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import EnvSettingsSource

from latentserve.cluster.settings import PER_MODEL, Settings
from latentserve.cluster.settings.profiler import config_in_variables
from latentserve.cluster.settings.spellings import SECRETS, spelling_of
from latentserve.cluster.settings.translation import Given, Translation
from latentserve.cluster.settings.yaml_file import field_name, read_yaml
from latentserve.workers.protocol.features import NO_HOST_CACHE, SEVERAL_INGRESSES, features_of, resolve
from latentserve.workers.protocol.logs import LineFormatter
from latentserve.workers.protocol.startup import StartupError


class SettingsError(StartupError):
    """The message has one line for each problem."""


def gather(flags: Mapping[str, Any] | Given, config: Path | None = None) -> Settings:
    """Flags override variables, which override the file. A null value counts as not given."""
    given = Translation()
    given.add(read_config(config).items() if config else ())
    given.add(EnvSettingsSource(Settings)().items())
    given.add(flags.items() if isinstance(flags, Mapping) else flags)
    if not (given.values.get("api_key") or given.values.get("api_key_file")):  # As in vLLM, other keys override it.
        given.add([("api_key", os.environ.get("VLLM_API_KEY") or None)])
    if not given.values.get("profiler_config"):
        given.add([("profiler_config", config_in_variables(dict(os.environ)))])
    settings = several_models(given) if "models" in given.values else checked_together(validated(given))
    for note in dict.fromkeys(given.notes):
        print(note_line(note, settings.log_format), file=sys.stderr)
    return settings


def note_line(note: str, style: str) -> str:
    """Logging has not started yet, but a JSON log must stay JSON."""
    if style == "text":
        return f"latentserve: {note}"
    return LineFormatter("command", style).format(logging.makeLogRecord({"msg": note, "levelname": "WARNING"}))


def given_in(layer: dict[Any, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in layer.items() if value is not None}


def read_config(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict | None):
        raise StartupError(f"{path} must hold settings, one `name: value` to a line.")
    return content or {}


def validated(given: Translation) -> Settings:
    given.settle_data_parallel()
    given.settle_slots()
    try:
        settings = Settings(**given.values)
    except ValidationError as error:
        first_of_each = {problem["loc"][0]: problem for problem in reversed(error.errors())}
        given.problems += [bad_value(problem, given) for problem in reversed(first_of_each.values())]
    if given.problems:
        raise SettingsError(listing(given.problems))
    return settings


def bad_value(problem: ErrorDetails, given: Translation) -> str:
    name = str(problem["loc"][0])
    value = repr(given.values.get(name, problem["input"]))
    if name in SECRETS or re.search("://.*@", value):  # A URL may hold a password.
        value = "that"
    keys = [key for key in problem["loc"][1:] if isinstance(key, str)]
    reason = ": ".join([*keys, problem["msg"].removeprefix("Value error, ")])
    return f"{given.spellings.get(name, spelling_of(name))} cannot be {value}: {reason}."


def listing(problems: list[str]) -> str:
    distinct = list(dict.fromkeys(problems))
    if len(distinct) == 1:
        return distinct[0]
    return "\n  ".join([f"There are {len(distinct)} things to change:", *distinct])


def checked_together(settings: Settings) -> Settings:
    asked = {"--cache-api": settings.cache_api, "--seed": settings.seed is not None}
    asked |= {"--prefill-groups": settings.prefill_groups > 0, NO_HOST_CACHE: settings.host_cache_gb == 0}
    asked[SEVERAL_INGRESSES] = settings.ingress_replicas > 1
    resolve(features_of(settings.options) | {feature for feature, is_asked in asked.items() if is_asked})
    for name in ("prefill_tensor_parallel", "prefill_pipeline_parallel", "prefill_threshold"):
        if getattr(settings, name) and "prefill_groups" not in settings.model_fields_set:
            raise StartupError(f"{spelling_of(name)} needs --prefill-groups.")
    if settings.min_groups is not None and not settings.max_groups:
        raise StartupError("--min-groups needs --max-groups; for a fixed number, give --groups.")
    fewest, most = settings.group_range
    if fewest > most:
        raise StartupError(f"--min-groups {fewest} is over --max-groups {most}.")
    if not fewest <= settings.first_groups <= most:
        raise StartupError(f"--groups {settings.groups} is outside --min-groups {fewest} and --max-groups {most}.")
    return settings


def several_models(shared: Translation) -> Settings:
    entries = shared.values["models"]
    shared.values["models"] = ()  # Or `Settings` would read the variable for itself.
    return validated(shared).model_copy(update={"models": listed_models(entries, shared)})


def listed_models(entries: Any, shared: Translation) -> tuple[Settings, ...]:
    """The `shared` settings apply to every entry that does not override them."""
    if not entries or not isinstance(entries, list):
        raise StartupError("`models` must be a list, with a `- model: NAME` for each.")
    for name in ("model", "served_model_name", "revision"):
        if name in shared.values:
            raise StartupError(f"With `models`, {name.replace('_', '-')!r} belongs in an entry of that list.")
    models = []
    problems = []
    for number, entry in enumerate(entries, 1):
        try:
            models.append(listed_model(entry, shared))
        except StartupError as error:
            problems.append(f"Entry {number} of `models`: {error}")
    if problems:
        raise SettingsError("\n".join(problems))
    names = [name for model in models for name in model.names]
    adapters = [module.name for model in models for module in model.lora_modules]
    if twice := [name for name in adapters if adapters.count(name) + names.count(name) > 1]:
        raise StartupError(f"{twice[0]!r} names two things in `models`; give each entry its own lora-modules.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"Two entries of `models` are called {twice[0]!r}; give each its own served-model-name.")
    return tuple(models)


def listed_model(entry: Any, shared: Translation) -> Settings:
    written = entry if isinstance(entry, dict) else {"model": entry}
    if not given_in(written):
        raise StartupError("It is empty.")
    given = shared.for_entry()
    for name in sorted(given.add(written.items()) - PER_MODEL):
        given.problems.append(f"{given.spellings[name].lstrip('-')!r} is the whole server's; put it outside the list.")
    return checked_together(validated(given))
