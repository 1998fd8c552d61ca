"""Where the command line is read differently from Typer's way."""

from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from latentserve.cluster.cli.arguments import COMMANDS_OWN, check_values, read_arguments
from latentserve.cluster.serve.settings.translation import twice
from latentserve.workers.protocol.startup import StartupError

ApiKey = Annotated[str | None, typer.Option(envvar=["LATENTSERVE_API_KEY", "VLLM_API_KEY"], help="The server's key.")]

# Contexts and commands are `Any` here, since Typer keeps their classes private.


class Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """SGLang's launcher and vLLM's image take their flags with no command before them."""
        if args[:1] == ["-h"]:
            args = ["--help"]
        if args and args[0].startswith("-") and args[0] not in ("--help", "--version", "--"):
            args = ["serve", *args]
        return super().parse_args(ctx, args)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command and not isinstance(command, ServeCommand):
            check_repeats(command, rest)
        return name, command, rest


class ServeCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Typer gets the command's own flags. The settings are left in `ctx.obj`, as they were written."""
        arguments = read_arguments(args)
        if any(argument.name in ("help", "_h") for argument in arguments):
            return super().parse_args(ctx, ["--help"])
        check_values(arguments)
        ctx.obj = [(each.name, each.value) for each in arguments if each.name not in COMMANDS_OWN]
        own = ["=".join([f"--{each.name}", *each.values]) for each in arguments if each.name in COMMANDS_OWN]
        check_repeats(self, own)
        return super().parse_args(ctx, own)


def check_repeats(command: Any, args: list[str]) -> None:
    """Typer would keep the last value, and say nothing."""
    options = {spelling: option for option in command.params for spelling in (*option.opts, *option.secondary_opts)}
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
            raise StartupError(twice(first_spelling, spelling))
