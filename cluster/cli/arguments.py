"""The words after `serve`, as flags and their values. Typer would stop at the first flag that it does not know."""

import os
import re
from dataclasses import dataclass, field
from typing import Any

from latentserve.cluster.serve.settings.foreign_flags import Alias, Refused
from latentserve.cluster.serve.settings.spellings import Takes, find, negated, shown, spelling_of
from latentserve.cluster.serve.settings.yaml_file import field_name
from latentserve.workers.protocol.startup import StartupError

COMMANDS_OWN = {"config": Takes.ONE, "detach": Takes.NOTHING, "help": Takes.NOTHING, "_h": Takes.NOTHING}
HUB_ID_OR_PATH = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?|(~|\.{1,2})/.*|/[\w./-]+")


@dataclass(slots=True)
class Argument:
    name: str
    values: list[str] = field(default_factory=list)

    @property
    def takes(self) -> Takes | None:
        """None for a flag that will be refused whatever follows it."""
        name, dot, _ = self.name.partition(".")
        if name in COMMANDS_OWN:
            return COMMANDS_OWN[name]
        flag = find(name) or negated(name)
        if flag is None or (isinstance(flag.row, Refused) and flag.takes is Takes.SEVERAL):
            return None
        return Takes.ONE if dot else flag.takes

    @property
    def setting(self) -> str | None:
        flag = find(self.name)
        return flag.row.setting if flag and isinstance(flag.row, Alias) else None

    @property
    def value(self) -> Any:
        if not self.values:
            return True
        return self.values if self.takes is Takes.SEVERAL else self.values[0]

    @property
    def lacks_value(self) -> bool:
        return not self.values and self.takes in (Takes.ONE, Takes.SEVERAL)

    def accepts(self, word: str) -> bool:
        if self.takes is Takes.NOTHING:
            return not self.values and word.lower() in ("true", "false")
        if self.takes is None or not self.values:
            return True
        # After what may be a misspelt flag, its value must not become a key.
        return self.takes is Takes.SEVERAL and not self.values[0].startswith("-")


def read_arguments(words: list[str]) -> list[Argument]:
    """A word that belongs to no flag is the model."""
    arguments: list[Argument] = []
    loose: list[str] = []
    current: Argument | None = None  # The flag that the next word may be a value of.
    for place, word in enumerate(words):
        if word == "--":
            loose += words[place + 1 :]
            break
        if is_flag(word, current):
            arguments.append(flag_in(word))
            current = None if arguments[-1].values else arguments[-1]
        elif current and current.accepts(word):
            current.values.append(word)
        else:
            loose.append(word)
            current = None
    if len(loose) > 1:
        # None is repeated, since any may be a key.
        raise StartupError(f"{len(loose)} words belong to no flag, and only one can be the model; check the quotes.")
    return [Argument("model", [word]) for word in loose or model_after_list(arguments)] + arguments


def is_flag(word: str, current: Argument | None) -> bool:
    """A value may start with a hyphen too: `-1`, or a random key."""
    if not re.match(r"--.|-[A-Za-z]", word):
        return False
    flag = flag_in(word)
    if current is None or flag.takes is not None or find(flag.name):
        return True
    if current.lacks_value:
        return False
    if current.name == "api_key" and not word.startswith("--"):
        raise StartupError("An unknown short flag follows --api-key. If it is a key, write it as --api-key=KEY.")
    return True


def flag_in(word: str) -> Argument:
    if level := re.fullmatch(r"-O([0-9])", word):
        return Argument("_o", [level[1]])
    name, equals, value = word.partition("=")
    return Argument(field_name(name), [value] if equals else [])


def model_after_list(arguments: list[Argument]) -> list[str]:
    """`--api-key KEY MODEL` names a model, and `--api-key KEY OTHER` two keys. Only the last word's form tells."""
    if any(argument.setting == "model" for argument in arguments):
        return []
    for argument in reversed(arguments):
        if argument.takes is Takes.SEVERAL and len(argument.values) > 1 and is_model(argument.values[-1]):
            return [argument.values.pop()]
    return []


def is_model(word: str) -> bool:
    return bool(HUB_ID_OR_PATH.fullmatch(word)) or word.endswith(".gguf") or os.path.exists(word)


def check_values(arguments: list[Argument]) -> None:
    if lacking := [spelling_of(shown(argument.name)) for argument in arguments if argument.lacks_value]:
        raise StartupError(f"A value must follow {' and '.join(lacking)}.")
