"""`latentserve batch`: from a file of requests to a file of results, through a server or a private engine."""

import contextlib
import json
import os
import re
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from latentserve.cluster.cli.parsing import DEFAULT_URL, ApiKey
from latentserve.cluster.client import Client, ClientError
from latentserve.cluster.private_engine import ENGINE_STOPPED, PrivateEngine
from latentserve.cluster.settings import DEMO_NAME
from latentserve.cluster.terminal import plain_console, printable

BATCH_ID = re.compile(r"batch_[0-9a-f]{32}")
ENDED = ("completed", "failed", "expired", "cancelled")
ENDPOINTS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")
SAMPLED_ROWS = 100
SHOWN_ERRORS = 5
POLL_SECONDS = 0.5
PLAIN_SECONDS = 10  # Seconds between progress lines, when there is no terminal to draw a bar on.
INTERRUPTED = 130
STDOUT = Path("-")
Json = dict[str, Any]
T = TypeVar("T")


def batch(
    source: Annotated[str, typer.Argument(help="A JSON Lines file of requests, or the ID of a batch to pick up.")],
    url: Annotated[
        str | None, typer.Option(help=f"The URL of the server. [default: {DEFAULT_URL}, or else no server]")
    ] = None,
    config: Annotated[Path | None, typer.Option(help="Use no server, and load the model with these settings.")] = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Output file, or - for stdout. [default: SOURCE.output.jsonl]")
    ] = None,
    errors: Annotated[Path | None, typer.Option(help="File for failed rows. [default: SOURCE.errors.jsonl]")] = None,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="The model to use instead of each row's own.")] = None,
    endpoint: Annotated[str | None, typer.Option(help="The API path. By default, the url that most rows have.")] = None,
    cancel: Annotated[bool, typer.Option("--cancel", help="Cancel the batch, and write what it has.")] = False,
) -> None:
    """Run a file of requests on a server, at the lowest priority. With no server running, load the model here."""
    console = plain_console(stderr=True)
    is_new = not BATCH_ID.fullmatch(source)
    if is_new and cancel:
        raise ClientError("--cancel takes a batch's ID, and not a file.")
    if config and (url or not is_new):
        raise ClientError("--config runs a file with no server, so it takes neither --url nor a batch's ID.")
    output = output or Path(f"{source.removesuffix('.jsonl')}.output.jsonl")
    errors = errors or errors_path(source, output)
    check_paths(Path(source), output, errors)
    data = read(Path(source)) if is_new else b""
    client = Client(url or DEFAULT_URL, api_key)
    if config or (is_new and not url and is_absent(client)):
        client = start_engine(data, model, config, console)
    name = submit(client, Path(source).name, data, endpoint, model) if is_new else source
    client.json(f"/batches/{name}")  # Fail now on a wrong address or key, since `follow` would retry.
    if cancel:
        client.json(f"/batches/{name}/cancel", method="POST")
    try:
        console.print(f"Following {name}.")
        ended = follow(client, name, console)
        write_results(client, ended, output, errors, console)
    except KeyboardInterrupt:
        if isinstance(client, PrivateEngine):  # Its batch ends with this command.
            client.json(f"/batches/{name}/cancel", method="POST")
            write_results(client, follow(client, name, console), output, errors, console)
        else:
            again = shlex.join(["latentserve", "batch", name, "--url", url or DEFAULT_URL, "--output", str(output)])
            message = f"The batch goes on. Pick it up with this, or add --cancel to stop it:\n  {again}"
            console.print(printable(message))
        raise typer.Exit(INTERRUPTED) from None
    if ended["status"] != "completed" or not ended["request_counts"]["completed"]:
        raise typer.Exit(1)


def is_absent(client: Client) -> bool:
    """Whether nothing listens at the client's address. Any other failure is a server's, and is raised."""
    try:
        client.json("/models")
    except ClientError as error:
        if not isinstance(getattr(error.__cause__, "reason", None), ConnectionRefusedError):
            raise
        return True
    return False


def start_engine(data: bytes, model: str | None, config: Path | None, console: Console) -> PrivateEngine:
    """Loads --model, or else the model of --config, or else the one that most rows name."""
    if not config:
        model = model or commonest_model(data)
        console.print(printable(f"No server is running at {DEFAULT_URL}, so this command loads {model}."))
    return PrivateEngine({"model": None if model == DEMO_NAME else model}, config)


def errors_path(source: str, output: Path) -> Path:
    beside = source if output == STDOUT else str(output)
    return Path(f"{beside.removesuffix('.jsonl').removesuffix('.output')}.errors.jsonl")


def check_paths(source: Path, output: Path, errors: Path) -> None:
    """Checks that the results can be written, before work that may take hours."""
    written = [path for path in (output, errors) if path != STDOUT]
    if len({path.resolve() for path in [source, *written]}) <= len(written):
        raise ClientError("The input, --output and --errors must be different files.")
    for path in written:
        if path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
            raise ClientError(f"{path} cannot be written; choose another --output or --errors.")


def read(source: Path) -> bytes:
    try:
        return source.read_bytes()
    except OSError as error:
        raise ClientError(f"{source} cannot be read: {error.strerror}.") from error


def submit(client: Client, filename: str, data: bytes, endpoint: str | None, model: str | None) -> str:
    client.json("/models")  # A refusal in the middle of a large upload would read as a broken connection.
    file = client.upload(filename, data, "batch")
    request = {"input_file_id": file["id"], "endpoint": endpoint or commonest_endpoint(data), "model": model}
    return str(client.json("/batches", request | {"completion_window": "24h"})["id"])


def sampled(data: bytes, pick: Callable[[Any], str]) -> Iterator[str]:
    """Yields what `pick` finds in each of the first rows that it can read. The server validates the rows."""
    lines = data.decode(json.detect_encoding(data), "replace").replace("\r", "\n").split("\n")
    for line in list(filter(None, lines))[:SAMPLED_ROWS]:
        with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError, RecursionError):
            yield pick(json.loads(line))


def commonest_endpoint(data: bytes) -> str:
    """Guesses the batch's endpoint from how the first rows' urls end."""
    urls = sampled(data, lambda row: "/" + row["url"].strip().lower().strip("/"))
    votes = Counter(next((each for each in ENDPOINTS if url.endswith(each.removeprefix("/v1"))), "") for url in urls)
    return max(ENDPOINTS, key=votes.__getitem__)


def commonest_model(data: bytes) -> str:
    for model, _ in Counter(filter(None, sampled(data, lambda row: row["body"]["model"].strip()))).most_common(1):
        return model
    raise ClientError(f"No server is running at {DEFAULT_URL}, and the rows name no model; give --url or --model.")


def follow(client: Client, name: str, console: Console) -> Json:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    printed_at = time.monotonic()
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as progress:
        bar = progress.add_task("", total=None)
        while True:
            found = with_retries(lambda: client.json(f"/batches/{name}"), console)
            if found["status"] in ENDED:
                return dict(found)
            counts = found["request_counts"]
            done = counts["completed"] + counts["failed"]
            description = f"{found['status']}, {counts['failed']:,} failed"
            progress.update(bar, description=description, completed=done, total=counts["total"] or None)
            if not console.is_terminal and time.monotonic() - printed_at > PLAIN_SECONDS:
                printed_at = time.monotonic()
                console.print(f"{done:,} of {counts['total']:,} rows: {description}")
            time.sleep(POLL_SECONDS)


def with_retries(call: Callable[[], T], console: Console) -> T:
    """Retries a call while the server is down, since the batch survives a restart."""
    has_warned = False
    while True:
        try:
            return call()
        except ClientError as error:
            if error.code == ENGINE_STOPPED or (error.status and error.status < 500):
                raise
            if not has_warned:
                console.print(printable(f"{error} Trying again until Ctrl-C."))
                has_warned = True
        time.sleep(POLL_SECONDS)


def write_results(client: Client, ended: Json, output: Path, errors: Path, console: Console) -> None:
    def content(file: str | None) -> bytes:
        return with_retries(lambda: client.download(file), console) if file else b""

    counts = ended["request_counts"]
    problems = (ended["errors"] or {}).get("data", [])
    console.print(f"The batch {'has' if ended['status'] in ('failed', 'expired') else 'is'} {ended['status']}.")
    if counts["total"]:
        failed = content(ended["error_file_id"])
        write(output, content(ended["output_file_id"]))
        console.print(printable(f"{counts['completed']:,} of {counts['total']:,} rows are in {place(output)}."))
        if failed or errors.exists():  # An earlier run's errors must not pass for this one's.
            write(errors, failed)
        if failed:
            console.print(printable(f"{counts['failed']:,} failed; see {place(errors)}:"))
        problems += [json.loads(line)["error"] for line in failed.splitlines()[: SHOWN_ERRORS + 1]]
    for problem in problems[:SHOWN_ERRORS]:
        line = f"line {problem['line']}: " if problem["line"] else ""
        console.print(printable(f"  {line}{problem['message']}", keep=""))
    if len(problems) > SHOWN_ERRORS:
        console.print("  and more")


def write(path: Path, data: bytes) -> None:
    try:
        if path == STDOUT:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        else:
            path.write_bytes(data)
    except OSError as error:
        raise ClientError(f"{path} cannot be written: {error.strerror}. The batch's ID picks it up again.") from error


def place(path: Path) -> str:
    return "stdout" if path == STDOUT else str(path)
