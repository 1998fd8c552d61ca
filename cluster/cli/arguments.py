"""Splits a command's words into flags and values. Typer would stop at the first flag that it does not know."""

import os
import re
from collections import deque
from typing import Any, NamedTuple

from latentserve.cluster.settings.foreign_flags import Ignored
from latentserve.cluster.settings.spellings import Takes, find, spelling_of, without_secret
from latentserve.cluster.settings.yaml_file import field_name
from latentserve.workers.protocol.startup import StartupError

COMMAND_FLAGS = {"config": Takes.ONE, "detach": Takes.NOTHING}  # These are not settings, so Typer reads them.
FLAG = re.compile(r"--|-[A-Za-z]")
MODEL = re.compile(r"[\w.-]+/[\w.-]+(:[\w.-]+)?|(~|\.{1,2})/.*|/[\w./-]+|.*\.gguf")


class Argument(NamedTuple):
    name: str
    value: Any


def read_arguments(words: list[str]) -> list[Argument]:
    """A word that belongs to no flag is the model."""
    arguments = []
    loose = []
    rest = deque(words)
    while rest and (word := rest.popleft()) != "--":
        if FLAG.match(word):
            name, value = split_flag(word)
            arguments.append(Argument(name, take_value(name, rest) if value is None else value))
        else:
            loose.append(word)
    loose += rest
    if len(loose) > 1:
        # The message quotes none of them, since any may be a key.
        raise StartupError(f"{len(loose)} words belong to no flag, and only one can be the model; check the quotes.")
    return [Argument("model", word) for word in loose or model_after_list(arguments)] + arguments


def split_flag(word: str) -> Argument:
    name, equals, value = re.sub(r"^-O(?=[0-9]$)", "-O=", word).partition("=")
    name = "--cpu-mask" if name == "-C" else name  # Names have no letter case, but llama.cpp's -C is not its -c.
    return Argument(field_name(name), value if equals else None)


def take_value(name: str, rest: deque[str]) -> Any:
    """Removes the flag's values from `rest`. The first value may start with a hyphen, as a random key can."""
    takes = arity(name)
    if takes is Takes.NOTHING:
        return rest.popleft() if rest and rest[0].lower() in ("true", "false") else True
    if takes is Takes.ANY and (flag := find(name)) and isinstance(flag.row, Ignored):  # The model may follow -fa.
        return rest.popleft() if rest and not FLAG.match(rest[0]) and not looks_like_model(rest[0]) else True
    if takes in (None, Takes.ANY):
        return next(iter(take_plain_words(rest)), True)
    if not rest or is_known_flag(rest[0]):
        raise StartupError(f"A value must follow {spelling_of(without_secret(name))}.")
    first = rest.popleft()
    # A first value with a hyphen may be a misspelt flag, whose own value must not become a key.
    value = first if takes is Takes.ONE or first.startswith("-") else [first, *take_plain_words(rest)]
    if name == "api_key" and rest and re.match(r"-[A-Za-z]", rest[0]) and not is_known_flag(rest[0]):
        raise StartupError("An unknown short flag follows --api-key. If it is a key, write it as --api-key=KEY.")
    return value


def take_plain_words(rest: deque[str]) -> list[str]:
    words = []
    while rest and not FLAG.match(rest[0]):
        words.append(rest.popleft())
    return words


def arity(name: str) -> Takes | None:
    """Returns None for an unknown flag."""
    name, dot, _ = name.partition(".")
    if flag := find(name):
        return Takes.ONE if dot else flag.takes
    return COMMAND_FLAGS.get(name)


def is_known_flag(word: str) -> bool:
    return word == "--" or bool(FLAG.match(word) and arity(split_flag(word).name))


def model_after_list(arguments: list[Argument]) -> list[str]:
    """Takes the model from the end of a list flag, as in `--api-key KEY MODEL`, if that word looks like a model."""
    if any(name in ("model", "model_path", "_m", "hf_repo", "_hf", "_hfr") for name, _ in arguments):
        return []
    for _, values in reversed(arguments):
        if isinstance(values, list) and len(values) > 1 and looks_like_model(values[-1]):
            return [values.pop()]
    return []


def looks_like_model(word: str) -> bool:
    return bool(MODEL.fullmatch(word)) or os.path.exists(word)


def as_flags(values: dict[str, Any]) -> list[str]:
    """Returns the command-line flags for the values that are set."""
    words = []
    for name, value in values.items():
        if isinstance(value, list):
            words += [word for each in value for word in (spelling_of(name), each)]
        elif value is not False and value not in (None, "auto"):
            words += [spelling_of(name)] if value is True else [spelling_of(name), str(value)]
    return words
