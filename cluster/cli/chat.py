"""`latentserve chat`: a conversation with a server, from a terminal or a pipe."""

import contextlib
import io
import re
import sys
from dataclasses import dataclass, field
from typing import Annotated

import typer
from pydantic import ValidationError

from latentserve.cluster.cli.parsing import DEFAULT_URL, ApiKey, Url
from latentserve.cluster.client import Client, ClientError
from latentserve.cluster.parameters import Json, Parameters
from latentserve.cluster.terminal import printable

HELP = """\
/clear        Start a new conversation, with the same system message
/system TEXT  Set the system message. `/system` shows it, and `/system -` removes it
/help         Show this list
/exit         Leave, as Ctrl-D does

Enter sends a message. For a new line, press Alt-Enter or end the line with a backslash.
Up and Down recall earlier messages, and Ctrl-R searches them. Tab completes a command.
Ctrl-C stops a reply, or discards what you have typed."""
COMMANDS = re.findall(r"^/\w+", HELP, re.MULTILINE)


def chat(
    context: typer.Context,
    url: Url = DEFAULT_URL,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    api_key: ApiKey = None,
    model: Annotated[str | None, typer.Option(help="The model to use. By default, the server's first.")] = None,
    history: Annotated[bool, typer.Option(help="Keep what you type in a file, to recall it in later chats.")] = True,
    temperature: Annotated[float | None, typer.Option(help="0 always picks the likeliest token.")] = None,
    top_p: Annotated[float | None, typer.Option(help="Draw from the likeliest tokens that sum to this.")] = None,
    top_k: Annotated[int | None, typer.Option(help="Draw from this many of the likeliest tokens.")] = None,
    min_p: Annotated[float | None, typer.Option(help="Drop tokens below this share of the top probability.")] = None,
    repetition_penalty: Annotated[float | None, typer.Option(help="Above 1, discourages any earlier token.")] = None,
    presence_penalty: Annotated[float | None, typer.Option(help="Discourages a token once the reply has it.")] = None,
    frequency_penalty: Annotated[float | None, typer.Option(help="Discourages a token more with each use.")] = None,
    max_tokens: Annotated[int | None, typer.Option(help="The most tokens in a reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the replies repeatable.")] = None,
    stop: Annotated[list[str] | None, typer.Option(help="Text that ends a reply. It may be repeated.")] = None,
) -> None:
    """Talk to a server. /help lists the commands, Ctrl-C cuts a reply short, and Ctrl-D leaves.

    Each line of piped input is a message. A sampling flag that is not given has the server's default.
    """
    sampling = sampling_of(context.params)
    client = Client(url, api_key)
    model = model or client.json("/models")["data"][0]["id"]
    for stream in (sys.stdin, sys.stdout):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="replace")
    conversation = Conversation(client, {"model": model, **sampling}, system, interactive=sys.stdin.isatty())
    read = conversation.read_plain_line
    if conversation.interactive and sys.stdout.isatty():  # In `chat | tee`, the editor would draw over late text.
        from latentserve.cluster.cli.line_editor import line_editor

        read = line_editor(COMMANDS, history)
        note(f"Talking to {model}. /help lists the commands, and Ctrl-D leaves.")
    with contextlib.suppress(EOFError):
        while True:
            try:
                conversation.take(read())
            except KeyboardInterrupt:
                if not conversation.interactive:
                    return
                note("Ctrl-D leaves.")


def sampling_of(flags: Json) -> Json:
    """The request's fields for the sampling flags that were given, checked as the server would check them."""
    given = {name: value for name, value in flags.items() if name in Parameters.model_fields and value != ()}
    try:
        return Parameters.model_validate(given).model_dump(exclude_unset=True)
    except ValidationError as error:
        first = error.errors()[0]
        raise typer.BadParameter(f"{first['msg']}.", param_hint=f"--{first['loc'][0]}".replace("_", "-")) from None


def note(text: str) -> None:
    typer.secho(printable(text), dim=True, err=True)


@dataclass
class Conversation:
    client: Client
    request: Json  # The fields that every request has.
    system: str | None
    interactive: bool
    turns: list[Json] = field(default_factory=list)

    def read_plain_line(self) -> str:
        return input("> " if self.interactive else "").removeprefix("\ufeff")

    def take(self, entry: str) -> None:
        """Runs the entry if it is a command, and otherwise sends it. Raises EOFError to end the chat."""
        entry = entry.rstrip()
        command = re.fullmatch(r"(/[a-zA-Z?]+)(?:\s+(.*))?", entry, re.DOTALL)
        match (command[1].lower(), command[2]) if command else None:
            case ("/help" | "/?", None):
                typer.echo(HELP, err=True)
            case ("/exit" | "/quit" | "/bye", None):
                raise EOFError
            case ("/clear", None):
                self.turns = []
                note("This is a new conversation.")
            case ("/system", text):
                if text:
                    self.system = None if text == "-" else text
                note(f"The system message is: {self.system}" if self.system else "There is no system message.")
            case (_, _) if self.interactive:
                note("That is not a command; /help lists them. To send it as a message, put a space before it.")
            case _ if entry:
                self.send(entry if "\n" in entry else entry.lstrip())  # Pasted code keeps its indentation.

    def send(self, text: str) -> None:
        """Shows the reply. A turn that fails, or is stopped before its answer begins, is left out of later requests."""
        system = [{"role": "system", "content": self.system}] if self.system else []
        turns = [*self.turns, {"role": "user", "content": text}]
        reply = Reply()
        events = self.client.events("/chat/completions", self.request | {"messages": system + turns})
        try:
            # Closing the stream is what makes the server stop generating.
            with contextlib.suppress(KeyboardInterrupt), contextlib.closing(events):
                for event in events:
                    reply.show(event["choices"][0])
        except ClientError as error:
            typer.secho(("\n" if reply.answer or reply.reasoning else "") + printable(str(error)), fg="red")
            if error.code == "context_length_exceeded" and self.turns:
                note("/clear starts a new conversation.")
            return
        if reply.answer or reply.finish_reason:
            self.turns = [*turns, {"role": "assistant", "content": reply.answer}]
        typer.echo()
        if reply.finish_reason == "length":
            note("The reply was cut short by --max-tokens or the server's limit.")


@dataclass
class Reply:
    """A reply that is printed as it arrives. Rich does not print it, since that would turn tabs into spaces."""

    reasoning: str = ""
    answer: str = ""
    finish_reason: str | None = None

    def show(self, choice: Json) -> None:
        if reasoning := choice["delta"].get("reasoning"):
            self.reasoning += reasoning
            typer.secho(printable(reasoning), dim=True, nl=False)
        if content := choice["delta"].get("content"):
            if self.reasoning and not self.answer and not self.reasoning.endswith("\n"):
                typer.echo()
            self.answer += content
            typer.echo(printable(content), nl=False)
        self.finish_reason = choice.get("finish_reason")
