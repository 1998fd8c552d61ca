"""Looks up a flag or a key of the settings file, whether it is ours, vLLM's or SGLang's."""

import difflib
import enum
import re
from dataclasses import dataclass
from typing import get_origin

from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.foreign_flags import TABLE, Alias, Row
from latentserve.cluster.settings.yaml_file import field_name

SECRETS = ("api_key", "database_url", "hf_token", "admin_api_key")


class Takes(enum.Enum):
    NOTHING = ""
    ONE = "="
    SEVERAL = "=..."
    ANY = "*"  # For flags that are known only by a prefix.


@dataclass(frozen=True, slots=True)
class Flag:
    spelling: str
    takes: Takes
    row: Row
    is_negated: bool = False  # Whether it is the `--no-` form of a switch.


def spelling_of(name: str) -> str:
    """A short flag's name keeps its hyphen, as `_ep`: vLLM's `-ep` is not SGLang's `--ep`."""
    return (name if name.startswith("_") else f"--{name}").replace("_", "-")


def own_flag(setting: str) -> Flag:
    kind = Settings.model_fields[setting].annotation
    is_switch = kind in (bool, bool | None)
    takes = Takes.NOTHING if is_switch else Takes.SEVERAL if get_origin(kind) is tuple else Takes.ONE
    return Flag(spelling_of(setting), takes, Alias(spelling_of(setting), setting))


def flags_in(row: Row) -> list[Flag]:
    parts = [entry.partition("=") for entry in row.flags.split()]
    return [Flag(spelling, Takes(equals + dots), row) for spelling, equals, dots in parts]


FLAGS = {name: own_flag(name) for name in Settings.model_fields}
FLAGS |= {field_name(flag.spelling): flag for row in TABLE for flag in flags_in(row)}


def find(name: str) -> Flag | None:
    if name in FLAGS:
        return FLAGS[name]
    for pattern, family in FLAGS.items():
        if pattern.endswith("*") and name.startswith(pattern[:-1]):
            return Flag(spelling_of(without_secret(name)), Takes.ANY, family.row)
    switch = FLAGS.get(name.removeprefix("no_"))
    if switch and switch.takes is Takes.NOTHING:
        return Flag(spelling_of(name), Takes.NOTHING, switch.row, is_negated=True)
    return None


def unknown_flag(name: str) -> str:
    offered = [each for each in [*FLAGS, "config", "detach"] if each not in (name, "nccl") and "*" not in each]
    close = difflib.get_close_matches(without_secret(name), offered, 1, 0.8)
    close = close or [each for each in offered if len(name) > 3 and each.startswith(name)]
    way_out = f"did you mean {spelling_of(close[0])}?" if close else "`latentserve serve --help` lists them."
    return f"There is no setting {without_secret(name).replace('_', '-')!r}; {way_out}"


def without_secret(name: str) -> str:
    """Cuts off a value that a missing space or a stray quote may have joined to the flag's name."""
    name = re.split(r"\W", name)[0]
    secret = next((each for each in SECRETS if name.lstrip("_").startswith(each)), None)
    if secret and not difflib.get_close_matches(name, FLAGS, 1, 0.9):
        return f"{secret}..."
    return name
