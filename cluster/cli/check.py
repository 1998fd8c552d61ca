"""`latentserve check`: its flags. The work is done in child processes, so this one imports no torch."""

import signal
from pathlib import Path
from typing import Annotated, Literal

import typer

from latentserve.workers.check import command
from latentserve.workers.protocol.startup import StartupError

PARTS = command.names_in([each for rounds in command.ROUNDS.values() for each in rounds])


def check(
    parts: Annotated[list[str] | None, typer.Argument(help=f"Run only these, of: {', '.join(PARTS)}.")] = None,
    device: Annotated[
        Literal["auto", "cuda", "cpu"], typer.Option(case_sensitive=False, help="`auto` takes a GPU if one works.")
    ] = "auto",
    json: Annotated[Path, typer.Option(help="The file for the report.")] = Path("latentserve-check.json"),
    seconds: Annotated[int, typer.Option(min=1, max=10**6, help="The limit on its whole time.")] = command.SECONDS,
) -> None:
    """Test and time the kernels on this machine, and write a report."""
    if unknown := [name for name in parts or [] if name not in PARTS]:
        raise StartupError(f"There is no part {unknown[0]!r}. The parts are {', '.join(PARTS)}.")
    try:
        report = command.Report(json)
    except OSError as error:
        raise StartupError(f"The report cannot be written to {json} ({error.strerror}); change --json.") from error
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)  # So that the child processes are stopped too.
    raise typer.Exit(command.check(report, device, parts or [], seconds))
