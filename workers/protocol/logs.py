"""The form of a log line, which the command, the ingress, the router and the ranks share."""

import json
import logging
import re
import time
import traceback
from typing import Any

# Ray hands an actor's variables down to the actors that it creates, so these reach the ranks.
LEVEL_VARIABLE = "LATENTSERVE_LOG_LEVEL"
FORMAT_VARIABLE = "LATENTSERVE_LOG_FORMAT"
CONTINUATION = "  | "  # Before each further line of a text record, so that no message can pass for another record.
JSON_START = '{"time": "'
FORMATTED = re.compile(rf"{re.escape(JSON_START)}|\d{{4}}-\d\d-\d\dT[\d:.]+Z [A-Z]+ |{re.escape(CONTINUATION)}")
CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")
MAX_MESSAGE = 8192  # Characters.
LIBRARY_LOGGERS = ("ray", "ray.serve", "huggingface_hub")  # They come with handlers of their own.


def start_logging(source: str, level: str, style: str, quote_errors: bool = True) -> None:
    """Send this process's records to stderr. Other libraries log only warnings and above."""
    threshold = logging.getLevelNamesMapping()[level.upper()]
    handler = logging.StreamHandler()
    handler.setLevel(threshold)
    handler.setFormatter(LineFormatter(source, style, quote_errors))
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.captureWarnings(True)
    logging.getLogger("latentserve").setLevel(threshold)
    for logger in map(logging.getLogger, LIBRARY_LOGGERS):
        logger.handlers.clear()
        logger.propagate = True
        logger.setLevel(logging.WARNING)


def log_variables(level: str, style: str) -> dict[str, str]:
    return {LEVEL_VARIABLE: level, FORMAT_VARIABLE: style}


class LineFormatter(logging.Formatter):
    """A record's message is for people. Its `fields`, if it has any, are for programs, and appear in JSON alone."""

    def __init__(self, source: str, style: str, quote_errors: bool = True) -> None:
        """Without `quote_errors`, a traceback leaves out its exceptions' messages."""
        super().__init__()
        self.source = source
        self.is_json = style == "json"
        self.quote_errors = quote_errors

    def format(self, record: logging.LogRecord) -> str:
        seconds = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(record.created))
        line: dict[str, Any] = {
            "time": f"{seconds}.{int(record.msecs):03d}Z",
            "level": record.levelname.lower(),
            "source": self.source,
            "pid": record.process,
            "message": record.getMessage()[:MAX_MESSAGE].rstrip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info and (error := record.exc_info[1]):
            line["traceback"] = self._traceback(error).rstrip()
        return json.dumps(line, default=str) if self.is_json else as_text(line)

    def _traceback(self, error: BaseException) -> str:
        return "".join(traceback.format_exception(error)) if self.quote_errors else frames_of(error)


def as_text(line: dict[str, Any]) -> str:
    text = f"{line['time']} {line['level'].upper()} [{line['source']}] {line['message']}"
    if "traceback" in line:
        text += f"\n{line['traceback']}"
    return CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text).replace("\n", f"\n{CONTINUATION}")


def frames_of(error: BaseException, depth: int = 4) -> str:
    """Format an error's type and traceback without its message, after those of the errors that caused it."""
    causes = error.exceptions[:1] if isinstance(error, BaseExceptionGroup) else [error.__cause__ or error.__context__]
    earlier = "".join(frames_of(cause, depth - 1) for cause in causes if cause and depth)
    frames = "".join(traceback.format_tb(error.__traceback__))
    return f"{earlier}Traceback (most recent call last):\n{frames}{type(error).__name__}\n"
