"""Adapts Typer's parsing to the command lines of vLLM, SGLang and llama.cpp."""

import sys
from collections import deque
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from latentserve.cluster.cli.arguments import COMMAND_FLAGS, FLAG, as_flags, read_arguments, split_flag, take_value
from latentserve.cluster.settings.foreign_values import is_off
from latentserve.cluster.settings.sources import SettingsError, listing, note_line
from latentserve.cluster.settings.spellings import find
from latentserve.cluster.settings.translation import Translation, given_twice
from latentserve.workers.protocol.startup import StartupError

DEFAULT_URL = "http://127.0.0.1:8000"
Url = Annotated[str, typer.Argument(help="The URL of the server.")]
ApiKey = Annotated[str | None, typer.Option(envvar=["LATENTSERVE_API_KEY", "VLLM_API_KEY"], help="The server's key.")]

# Contexts and commands are `Any` here, since Typer keeps their classes private.


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Defaults to `serve`, since SGLang's launcher and vLLM's image take their flags with no command."""
        if args[:1] == ["-h"]:
            args = ["--help"]
        if args and args[0].startswith("-") and args[0] not in ("--help", "--version", "--"):
            args = ["serve", *args]
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not isinstance(command, ServeCommand | PlanCommand):
            check_repeats(command, rest)
        return name, command, rest


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer gets the command's own flags. The settings are left in `ctx.obj`, as they were written."""
        if "--help" in args or "-h" in args:
            return super().parse_args(ctx, ["--help"])
        arguments = read_arguments(args)
        ctx.obj = [each for each in arguments if each.name not in COMMAND_FLAGS]
        own = [
            f"--{name}" if value is True else f"--{name}={value}" for name, value in arguments if name in COMMAND_FLAGS
        ]
        check_repeats(self, own)
        return super().parse_args(ctx, own)


class PlanCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Respells the flags that only `serve` knows, so that Typer gets the command's own."""
        own = options_of(self).keys() - {"--tensor-parallel", "-tp"}  # A data-parallel size may change this one.
        words, theirs, rest = [], [], deque(args)
        while rest and rest[0] != "--":
            name, value = split_flag(word := rest.popleft())
            if FLAG.match(word) and word.partition("=")[0] not in own and find(name):
                theirs.append((name, take_value(name, rest) if value is None else value))
            else:
                words.append(word)
        given = Translation()
        given.add(theirs)
        given.settle_data_parallel()
        given.settle_slots()
        options = {option.name: option for option in self.params}
        for name, value in given.values.items():
            if name not in options:
                given.problems.append(f"{given.spellings[name]} is not a flag of `plan`; leave it out.")
            elif getattr(options[name], "is_flag", False):
                given.values[name] = not is_off(value)
        if given.problems:
            raise SettingsError(listing(given.problems))
        for note in given.notes:
            print(note_line(note, "text"), file=sys.stderr)
        model = [given.values.pop("model")] if "model" in given.values else []
        words = [*as_flags(given.values), *model, *words, *rest]
        check_repeats(self, words)
        return super().parse_args(ctx, words)


def options_of(command: Any) -> dict[str, Any]:
    return {spelling: option for option in command.params for spelling in (*option.opts, *option.secondary_opts)}


def check_repeats(command: Any, args: list[str]) -> None:
    """Refuses a flag with two values, of which Typer would silently keep the last."""
    options = options_of(command)
    seen: dict[str, tuple[str, str]] = {}
    words = iter(args)
    for word in words:
        spelling, equals, value = word.partition("=")
        if not spelling.startswith("-") or not (option := options.get(spelling)):
            continue
        if not equals:
            value = spelling if option.is_flag else next(words, "")
        first_spelling, first_value = seen.setdefault(option.name, (spelling, value))
        if first_value != value and not option.multiple:
            raise StartupError(given_twice(first_spelling, spelling))
