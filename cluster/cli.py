"""The `latentserve` command. Each subcommand imports what it needs, so that --help is quick."""

import contextlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from rich.console import Console

from latentserve.cluster import embedded
from latentserve.cluster.settings import Settings
from latentserve.workers.messages import StartupError

cli = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def terminal() -> Console:
    return Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command's `**flags` one flag for each setting. They arrive as text, for `Settings` to judge."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    for name, field in Settings.model_fields.items():
        kinds = get_args(field.annotation) or [field.annotation]
        text = f"{field.description}{'' if field.default in (None, False) else f' [default: {field.default}]'}"
        metavar = "N" if int in kinds or float in kinds else "TEXT"
        flag = typer.Argument(help=text) if name == "model" else typer.Option(help=text, metavar=metavar)
        annotation = Annotated[(bool if bool in kinds else str) | None, flag]  # type: ignore[valid-type]
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return command


@cli.callback()
def about() -> None:
    """Serve multi-head latent attention models on Ray, behind the OpenAI API."""


@cli.command()
@with_settings
def serve(config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None, **flags: Any) -> None:
    """Serve a model until Ctrl-C. Each flag is also a key of --config and a LATENTSERVE_* variable."""
    settings = Settings.gather(flags, config)
    os.environ.update(embedded.ENVIRONMENT)
    with contextlib.suppress(KeyboardInterrupt):
        from latentserve.cluster.launch import launch

        launch(settings, terminal())


def main() -> None:
    try:
        cli()
    except StartupError as error:
        terminal().print("".join(c if c.isprintable() else ascii(c)[1:-1] for c in f"latentserve: {error}"))
        raise SystemExit(1) from None
