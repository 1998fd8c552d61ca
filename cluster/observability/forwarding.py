"""The command's stderr, where the lines of every process of the cluster come together."""

import io
import logging
import re
import sys
from collections.abc import Iterable

from latentserve.workers.protocol.logs import FORMATTED, LineFormatter

STATED_LEVEL = re.compile(r".{0,40}?\b(DEBUG|INFO|WARNING|ERROR|CRITICAL)\b")
log = logging.getLogger("latentserve.forwarded")


def show_forwarded(source: str, pid: int | None, lines: Iterable[str]) -> None:
    """Ours are shown as they are. What Ray or a library has printed becomes a record, by default a warning."""
    for line in lines:
        if FORMATTED.match(line):
            sys.stderr.write(f"{line}\n")
        elif line.strip():
            stated = STATED_LEVEL.match(line)
            level = logging.getLevelNamesMapping()[stated[1]] if stated else logging.WARNING
            log.log(level, "%s", line, extra={"fields": {"source": source, "pid": pid}})


class JsonNotices(io.StringIO):
    """A console's file. What the command tells its user is shown at every level, as it is in text."""

    def write(self, text: str) -> int:
        if text.strip():
            record = logging.makeLogRecord({"levelname": "INFO", "msg": text})
            sys.stderr.write(f"{LineFormatter('command', 'json').format(record)}\n")
        return len(text)
