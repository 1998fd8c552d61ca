"""Parses an input file into rows. The same file always gives the same rows, with the same errors."""

import asyncio
import codecs
import hashlib
import io
import json
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from latentserve.cluster.api.batches.requests import Envelope
from latentserve.cluster.api.refusals import validated
from latentserve.cluster.api.transport import MAX_BODY_BYTES, SMALL_BODY_BYTES
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import MAX_PROMPT_TOKENS, Json
from latentserve.cluster.text.bounded_json import MAX_VALUES, OverLimit, parse_json

JSON_LINES = "Each line must hold one whole request, with no array around them."
T = TypeVar("T")


class Line(NamedTuple):
    number: int  # From 1, as an editor counts.
    text: str


@dataclass(slots=True)
class Row:
    line: int
    size: int
    custom_id: str | int | None = None
    body: Json = field(default_factory=dict)
    fault: ApiError | None = None  # Set if the line is not a valid request.


async def read_lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[Line]:
    """Yields the lines that are not blank."""
    number = 0
    parts: list[str] = []
    size = 0
    async for text in decoded(chunks):
        for part in io.StringIO(text):
            if size <= MAX_BODY_BYTES:  # This much is enough to refuse the line as too long.
                parts.append(part)
                size += len(part)
            if not part.endswith("\n"):
                continue
            number += 1
            line = "".join(parts).strip().removeprefix("\ufeff")  # Concatenated files have BOMs inside.
            parts.clear()
            size = 0
            if line:
                yield Line(number, line)
            await asyncio.sleep(0)  # Streams share this loop.


async def decoded(chunks: AsyncIterator[bytes]) -> AsyncIterator[str]:
    """Decodes any encoding that `json.loads` takes, and normalizes line ends. A bad byte spoils only its own line."""
    first = await anext(chunks, b"")
    decoder = codecs.getincrementaldecoder(json.detect_encoding(first))("surrogateescape")
    newlines = io.IncrementalNewlineDecoder(decoder, translate=True)
    try:
        yield newlines.decode(first)
        async for chunk in chunks:
            yield newlines.decode(chunk)
        yield newlines.decode(b"", final=True) + "\n"
    except UnicodeError as error:
        raise ApiError("The file is not text; save it as JSON Lines, in UTF-8.", code="invalid_encoding") from error


async def off_loop_if_large(size: int, work: Callable[..., T], *arguments: Any) -> T:
    return work(*arguments) if size <= SMALL_BODY_BYTES else await asyncio.to_thread(work, *arguments)


class RowParser:
    """Parses lines into rows. Give it all of a file's lines in order, since it checks for duplicate IDs."""

    def __init__(self, endpoint: str) -> None:
        self.endpoint = endpoint
        self.first_lines: dict[bytes, int] = {}  # By the digest of a custom_id, which may be long.

    async def parse(self, line: Line) -> Row:
        row = Row(line.number, len(line.text))
        try:
            await off_loop_if_large(row.size, self._fill, row, line.text)
        except ApiError as error:
            row.fault = error
        return row

    def _fill(self, row: Row, text: str) -> None:
        fields = parse_object(text)
        row.custom_id = custom_id_of(fields)
        envelope = validated(Envelope, fields)
        if envelope.url not in (None, self.endpoint):
            message = f"The url {fields['url'][:200]!r} is not the batch's endpoint, {self.endpoint}."
            raise ApiError(message, "url", code="mismatched_url")
        first = self.first_lines.setdefault(hashlib.sha256(str(row.custom_id).encode()).digest(), row.line)
        if first != row.line:
            raise ApiError(f"Line {first} has the same custom_id.", "custom_id", code="duplicate_custom_id")
        row.body = envelope.body


def parse_object(text: str) -> Json:
    try:
        data = text.encode()
        if len(data) > MAX_BODY_BYTES:
            raise OverLimit(f"is over the limit of {MAX_BODY_BYTES >> 20} MiB")
        parsed = parse_json(data, MAX_VALUES + MAX_PROMPT_TOKENS)
    except UnicodeError as error:
        raise ApiError("This line is not UTF-8; save the file in that encoding.", code="invalid_encoding") from error
    except OverLimit as error:
        raise ApiError(f"This line {error}.", code="line_too_large") from error
    except ValueError as error:
        reason = str(error).replace("line 1 column", "column")
        raise ApiError(f"This line is not JSON ({reason}). {JSON_LINES}", code="invalid_json_line") from error
    if not isinstance(parsed, dict):
        raise ApiError(f"This line is not a JSON object. {JSON_LINES}", code="invalid_json_line")
    return parsed


def custom_id_of(fields: Json) -> str | int:
    """Returns the row's custom_id. An integer stays an integer."""
    name = fields.get("custom_id")
    if name in (None, ""):
        message = 'custom_id is missing. A line is {"custom_id": …, "method": "POST", "url": …, "body": {…}}.'
        raise ApiError(message, "custom_id", code="missing_custom_id")
    if not isinstance(name, str | int) or isinstance(name, bool):
        raise ApiError("custom_id must be a string.", "custom_id", code="invalid_custom_id")
    return name
