"""The `latentserve` command. Each subcommand imports what it needs, so that --help is quick."""

import contextlib
import importlib.metadata
import inspect
import os
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import psutil
import typer

from latentserve.cluster.cli.batch import batch
from latentserve.cluster.cli.bench import bench
from latentserve.cluster.cli.chat import chat
from latentserve.cluster.cli.check import check
from latentserve.cluster.cli.machine import prepare_machine, settle_user
from latentserve.cluster.cli.parsing import DEFAULT_URL, ApiKey, Commands, PlanCommand, ServeCommand, Url
from latentserve.cluster.cli.plan import plan
from latentserve.cluster.client import Client, ClientError
from latentserve.cluster.loopback import exempt_loopback_from_proxies
from latentserve.cluster.serve import ray_private
from latentserve.cluster.serve.stopping import interrupt_on_signals, leave
from latentserve.cluster.settings import Settings
from latentserve.cluster.settings.sources import SettingsError, gather, note_line
from latentserve.cluster.terminal import plain_console, printable, show_cluster
from latentserve.workers.protocol.imports import importing
from latentserve.workers.protocol.startup import StartupError

cli = typer.Typer(
    cls=Commands, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None
)


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Lists a flag for each setting in a command's --help. `ServeCommand` parses them and `gather` validates them."""
    own = [p for p in inspect.signature(command).parameters.values() if p.kind != p.VAR_KEYWORD]
    for name, field in Settings.model_fields.items():
        if field.exclude:
            continue
        kinds = get_args(field.annotation) or [field.annotation]
        text = f"{field.description}{'' if not field.default else f' [default: {field.default}]'}"
        metavar = "all|N" if name == "cpu_experts" else "N" if int in kinds or float in kinds else "TEXT"
        flag = typer.Argument(help=text) if name == "model" else typer.Option(help=text, metavar=metavar)
        kind = list[str] if get_origin(field.annotation) is tuple else bool if bool in kinds else str
        annotation = Annotated[kind | None, flag]  # type: ignore[valid-type]
        own.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = inspect.Signature(own)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in own}
    return command


def show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"latentserve {importlib.metadata.version('latentserve')}")
        raise typer.Exit


@cli.callback()
def about(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Serve multi-head latent attention models on Ray, behind the OpenAI API."""


@cli.command(cls=ServeCommand)
@with_settings
def serve(
    context: typer.Context,
    config: Annotated[Path | None, typer.Option(help="A YAML file of settings.")] = None,
    detach: Annotated[bool, typer.Option("--detach", help="With --address, return once it is serving.")] = False,
    **_listed_in_help: Any,
) -> None:
    """Serve a model until Ctrl-C. Each flag is also a key of --config and a LATENTSERVE_* variable."""
    settings = gather(context.obj, config)
    for note in prepare_machine(settings):
        print(note_line(note, settings.log_format), file=sys.stderr)
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")  # The startup display shows downloads itself.
    if not settings.address:
        os.environ.update(ray_private.EMBEDDED_ENVIRONMENT)
        os.environ.update(ray_private.start_deadlines(max(60, settings.stall_timeout)))
    inherited = psutil.Process().children()
    status = 1
    try:
        with contextlib.suppress(KeyboardInterrupt):
            interrupt_on_signals()
            with importing():
                from latentserve.cluster.cli.launch import launch

            launch(settings, plain_console(stderr=True), detach)
        status = 0
    except StartupError as error:
        show_error(error)
    except Exception:
        traceback.print_exc()
    finally:
        leave(status, inherited, lambda: clean_up_downloads(settings))


def clean_up_downloads(settings: Settings) -> None:
    from latentserve.workers.inspection import remove_partial_downloads

    for model in settings.served:
        remove_partial_downloads(model.options)


cli.command(cls=PlanCommand)(plan)


@cli.command()
def stop(address: Annotated[str, typer.Option(help="The address of the Ray cluster.")] = "auto") -> None:
    """Drain and remove what `serve --detach` deployed."""
    from latentserve.cluster.cli import launch

    launch.stop(address, plain_console(stderr=True))


@cli.command()
def status(url: Url = DEFAULT_URL, api_key: ApiKey = None) -> None:
    """Show a server's groups and ranks."""
    show_cluster(Client(url, api_key).json("/cluster"))


@cli.command()
def scale(
    groups: int,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="The model, if the server has several.")] = None,
) -> None:
    """Change the number of groups while serving."""
    show_cluster(Client(url, api_key).json("/cluster", {"groups": groups, "model": model}, "PUT"))


cli.command()(chat)
cli.command()(batch)
cli.command()(bench)
cli.command()(check)


def run(arguments: list[str]) -> None:
    settle_user()
    exempt_loopback_from_proxies()
    try:
        cli(arguments)
    except (StartupError, ClientError) as error:
        show_error(error)
        raise SystemExit(1) from None


def show_error(error: Exception) -> None:
    keep = "\n" if isinstance(error, SettingsError) else ""
    plain_console(stderr=True).print(printable(f"latentserve: {error}", keep=keep))
