"""Reads the named keys of --api-key-file."""

import contextlib
import time
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, SecretStr, ValidationError

from latentserve.cluster.settings import Tokens
from latentserve.cluster.settings.sources import given_in
from latentserve.cluster.settings.yaml_file import read_yaml
from latentserve.workers.protocol.startup import StartupError

FORM = "a list with a `- name: NAME` and a `key: KEY` for each key, or `[]` for none"


class NamedKey(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True, frozen=True)

    name: str = Field(min_length=1, max_length=128, pattern=r"^[^\x00-\x1f\x7f]*$")
    key: SecretStr = Field(min_length=1)
    admin: bool = False
    max_requests: int | None = Field(None, ge=1)
    tokens_per_minute: Tokens = Field(None, ge=1)


def read_keys(path: Path, plain: Collection[SecretStr] = ()) -> list[NamedKey]:
    """An empty file is refused, since an editor leaves one for a moment as it saves."""
    entries = read_yaml(path)
    if not isinstance(entries, list):
        raise StartupError(f"{path} must hold {FORM}.")
    keys: dict[str, NamedKey] = {}
    for number, entry in enumerate(entries, 1):
        place = f"Entry {number} of {path}"
        key = named_key(entry, place)
        if other := keys.get(key.key.get_secret_value()):
            raise StartupError(f"{place} has the same key as {other.name!r}.")
        if key.key in plain:
            raise StartupError(f"{place} is also an --api-key, which has every right and no limit; keep one of them.")
        keys[key.key.get_secret_value()] = key
    return list(keys.values())


def is_stable(path: Path, seconds: float, wait: bool) -> bool:
    """Whether the file has been unchanged for that long. One that is half written may end in a part of a key.

    A replica with no keys yet cannot put the file off, so it may `wait`. It need not if the last line is whole.
    """
    with contextlib.suppress(OSError):  # Reading the file will say what is wrong.
        changed = path.stat().st_ctime
        # A file server's clock may be ahead of this one.
        if abs(time.time() - changed) >= seconds or (wait and path.read_bytes().endswith(b"\n")):
            return True
        if wait:
            time.sleep(seconds)
        return wait and path.stat().st_ctime == changed
    return True


def named_key(entry: Any, place: str) -> NamedKey:
    """No message repeats a value or an unknown field's name: either may be a key."""
    if not isinstance(entry, dict):
        raise StartupError(f"{place} needs a `name` and a `key`.")
    try:
        return NamedKey(**given_in(entry))
    except ValidationError as error:
        problem = error.errors()[-1]
    if problem["type"] == "extra_forbidden":
        fields = ", ".join(NamedKey.model_fields).replace("_", "-")
        raise StartupError(f"{place} has a field that is not one of {fields}.")
    name = str(problem["loc"][0]).replace("_", "-")
    reason = "it must hold no control characters" if problem["type"] == "string_pattern_mismatch" else problem["msg"]
    raise StartupError(f"{place}, {name}: {reason}.")
