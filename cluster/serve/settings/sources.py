"""From flags, variables and a file to `Settings`, or to one line that says what is wrong with them."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource

from latentserve.cluster.serve.settings import PER_MODEL, Settings
from latentserve.cluster.serve.settings.yaml_file import field_name, read_yaml
from latentserve.workers.protocol.startup import StartupError

SECRETS = {"api-key", "database-url", "hf-token"}


def gather(flags: dict[str, Any], config: Path | None = None) -> Settings:
    """Flags come first, then variables, then the file. A null leaves a setting to the next of them."""
    layers = [read_config(config) if config else {}, EnvSettingsSource(Settings)(), flags]
    values = {name: value for layer in layers for name, value in given_in(layer).items()}
    entries = values.pop("models", None)
    if entries is None:
        return check_groups(validated(values))
    values["models"] = ()  # Or `Settings` would read the variable for itself.
    return validated(values).model_copy(update={"models": listed_models(entries, values)})


def given_in(layer: dict[Any, Any]) -> dict[str, Any]:
    return {field_name(key): value for key, value in layer.items() if value is not None}


def read_config(path: Path) -> dict[str, Any]:
    content = read_yaml(path)
    if not isinstance(content, dict | None):
        raise StartupError(f"{path} must hold settings, one `name: value` to a line.")
    return content or {}


def validated(values: dict[str, Any]) -> Settings:
    try:
        return Settings(**values)
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0]).replace("_", "-")
        if problem["type"] == "extra_forbidden":
            raise StartupError(f"There is no setting {name!r}; `latentserve serve --help` lists them.") from error
        value = "that" if name in SECRETS else repr(problem["input"])
        raise StartupError(f"--{name} cannot be {value}: {problem['msg'].removeprefix('Value error, ')}.") from error


def check_groups(settings: Settings) -> Settings:
    if settings.min_groups is not None and not settings.max_groups:
        raise StartupError("--min-groups needs --max-groups; for a fixed number, give --groups.")
    fewest, most = settings.group_range
    if fewest > most:
        raise StartupError(f"--min-groups {fewest} is over --max-groups {most}.")
    if not fewest <= settings.first_groups <= most:
        raise StartupError(f"--groups {settings.groups} is outside --min-groups {fewest} and --max-groups {most}.")
    return settings


def listed_models(entries: Any, shared: dict[str, Any]) -> tuple[Settings, ...]:
    """What is `shared` holds for every entry that does not say otherwise."""
    if not entries or not isinstance(entries, list):
        raise StartupError("`models` must be a list, with a `- model: NAME` for each.")
    for name in ("model", "served_model_name", "revision"):
        if name in shared:
            raise StartupError(f"With `models`, {name.replace('_', '-')!r} belongs in an entry of that list.")
    models = []
    for number, entry in enumerate(entries, 1):
        try:
            models.append(listed_model(entry, shared))
        except StartupError as error:
            raise StartupError(f"Entry {number} of `models`: {error}") from error
    names = [name for model in models for name in model.names]
    if twice := [name for name in names if names.count(name) > 1]:
        raise StartupError(f"Two entries of `models` are called {twice[0]!r}; give each its own served-model-name.")
    return tuple(models)


def listed_model(entry: Any, shared: dict[str, Any]) -> Settings:
    own = given_in(entry if isinstance(entry, dict) else {"model": entry})
    if not own:
        raise StartupError("It is empty.")
    if misplaced := sorted(own.keys() & Settings.model_fields.keys() - PER_MODEL):
        raise StartupError(f"{misplaced[0].replace('_', '-')!r} is the whole server's; put it outside the list.")
    return check_groups(validated(shared | own))
