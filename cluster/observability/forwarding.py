"""The command's stderr, where the lines of every process of the cluster come together."""

import io
import json
import logging
import re
import sys
from collections.abc import Iterable

from latentserve.workers.protocol.logs import FORMATTED, JSON_START, LineFormatter

STATED_LEVEL = re.compile(r".{0,40}?\b(DEBUG|INFO|WARNING|ERROR|CRITICAL)\b")
log = logging.getLogger("latentserve.forwarded")


class Forwarder:
    """Prints forwarded log lines. Ray reads a log as it is written, so a line sometimes arrives in two parts."""

    def __init__(self) -> None:
        self.unfinished: dict[tuple[str, int | None], str] = {}  # Each process's partial line.

    def show(self, source: str, pid: int | None, lines: Iterable[str]) -> None:
        """Prints this server's own lines as they are, and logs any others as records."""
        for line in lines:
            start = self.unfinished.pop((source, pid), "")
            if line.startswith(JSON_START):
                log_foreign(source, pid, start)  # The rest of the partial line never came.
            else:
                line = start + line
            if is_unfinished(line):
                self.unfinished[source, pid] = line
            elif FORMATTED.match(line):
                sys.stderr.write(f"{line}\n")
            else:
                log_foreign(source, pid, line)


def is_unfinished(line: str) -> bool:
    """Whether the line is an incomplete JSON record. A text line does not show whether it is complete."""
    if not line or not JSON_START.startswith(line[: len(JSON_START)]):
        return False
    try:
        json.loads(line)
    except ValueError:
        return True
    return False


def log_foreign(source: str, pid: int | None, line: str) -> None:
    """Logs a line that Ray or a library printed, as a warning unless it states its level."""
    if line.strip():
        stated = STATED_LEVEL.match(line)
        level = logging.getLevelNamesMapping()[stated[1]] if stated else logging.WARNING
        log.log(level, "%s", line, extra={"fields": {"source": source, "pid": pid}})


class JsonNotices(io.StringIO):
    """A console's file that writes the command's notices as JSON records, at every log level, as in text mode."""

    def write(self, text: str) -> int:
        if text.strip():
            record = logging.makeLogRecord({"levelname": "INFO", "msg": text})
            sys.stderr.write(f"{LineFormatter('command', 'json').format(record)}\n")
        return len(text)
