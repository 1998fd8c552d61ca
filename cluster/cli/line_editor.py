"""The prompt of `latentserve chat`. Only a chat on a terminal imports this, since prompt_toolkit is slow to import."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

import typer
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.shortcuts import CompleteStyle

from latentserve.cluster.terminal import printable


def line_editor(commands: list[str], keep_history: bool) -> Callable[[], str]:
    """Returns a function that reads one entry, and raises EOFError for Ctrl-D and KeyboardInterrupt for Ctrl-C."""
    keys = KeyBindings()
    keys.add("enter", filter=~is_searching)(send_or_continue)
    keys.add("escape", "enter", filter=~is_searching)(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        "> ",
        multiline=True,
        prompt_continuation=". ",
        key_bindings=keys,
        history=saved_history() if keep_history else InMemoryHistory(),
        completer=WordCompleter(commands, sentence=True),
        complete_style=CompleteStyle.READLINE_LIKE,
        enable_suspend=True,
    )
    return lambda: session.prompt().encode(errors="surrogateescape").decode(errors="replace")


def send_or_continue(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    if buffer.document.is_cursor_at_the_end_of_line and buffer.document.char_before_cursor == "\\":
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def saved_history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state", "latentserve", "chat_history")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
    except OSError as error:
        typer.echo(printable(f"The history is not saved, since {path} cannot be opened: {error.strerror}."), err=True)
        return InMemoryHistory()
    if not path.stat().st_size:
        typer.secho(printable(f"What you type is kept in {path}, unless you add --no-history."), dim=True, err=True)
    return PrivateHistory(path)


class PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        """A message is still sent if the disk is full."""
        with contextlib.suppress(OSError):
            Path(os.fsdecode(self.filename)).touch(0o600)  # The user may have deleted it since the start.
            super().store_string(string)
