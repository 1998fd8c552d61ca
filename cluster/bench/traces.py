"""Reads a trace of real traffic, in Mooncake's format or kv-cache-tester's. It holds no text, only hashes of blocks."""

import codecs
import gzip
import json
import zlib
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from latentserve.cluster.client import ClientError

Length = Annotated[int, Field(ge=0, le=10**7)]
Time = Annotated[float, Field(ge=0, allow_inf_nan=False)]


@dataclass(frozen=True, slots=True)
class TracedRequest:
    seconds: float | None  # When it was sent.
    tokens_in: int
    tokens_out: int
    block_size: int
    blocks: list[Hashable]  # The prompt's leading blocks. Equal ones held equal tokens.


class MooncakeRequest(BaseModel):
    """A line of Mooncake's format. Its hashes hold across the file, and the last may stand for part of a block."""

    timestamp: Time | None = None  # Milliseconds.
    input_length: Length
    output_length: Length
    hash_ids: list[int] | None = None

    def traced(self, block_size: int) -> TracedRequest:
        blocks: list[Hashable] = list(self.hash_ids or [])
        if blocks and abs(len(blocks) * block_size - self.input_length) >= block_size:
            raise ValueError(
                f"{len(blocks)} hash_ids of {block_size} tokens do not make {self.input_length} tokens (--block-size)"
            )
        seconds = None if self.timestamp is None else self.timestamp / 1000
        return TracedRequest(seconds, self.input_length, self.output_length, block_size, blocks)


class AgentRequest(BaseModel):
    t: Time | None = None  # Seconds.
    tokens_in: Length = Field(alias="in")
    tokens_out: Length = Field(alias="out")
    hash_ids: list[int] | None = None


def flattened(entries: Any) -> Any:
    """Puts a sub-agent's requests in the place of its entry."""
    if not isinstance(entries, list):
        return entries
    requests: list[Any] = []
    for entry in entries:
        is_agent = isinstance(entry, dict) and isinstance(entry.get("requests"), list)
        requests += flattened(entry["requests"]) if is_agent else [entry]
    return requests


class AgentConversation(BaseModel):
    """A line of kv-cache-tester's format. Unless their scope is global, its hashes mean nothing on other lines."""

    block_size: Annotated[int, Field(ge=1, le=10**6)]
    hash_id_scope: str | None = None
    requests: Annotated[list[AgentRequest], BeforeValidator(flattened)]

    def traced(self, line: int) -> Iterator[TracedRequest]:
        scope = 0 if self.hash_id_scope == "global" else line
        for request in self.requests:
            blocks: list[Hashable] = [(scope, block) for block in request.hash_ids or []]
            yield TracedRequest(request.t, request.tokens_in, request.tokens_out, self.block_size, blocks)


def read_trace(path: Path, block_size: int = 512, limit: int | None = None) -> list[list[TracedRequest]]:
    """Returns the first `limit` conversations, one from each line. `block_size` is for lines that state none."""
    conversations = []
    for number, line in enumerate(read_lines(path), 1):
        try:
            if line.strip() and (requests := read_conversation(parse(line), number, block_size)):
                conversations.append(requests)
        except ValueError as error:
            raise ClientError(f"{path}, line {number}: {explain(error)}.") from error
        if len(conversations) == limit:
            break
    if not conversations:
        raise ClientError(f"{path} has no requests.")
    return conversations


def read_lines(path: Path) -> list[bytes]:
    try:
        data = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    except (OSError, EOFError, zlib.error) as error:
        raise ClientError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from error
    return [line.removeprefix(codecs.BOM_UTF8) for line in data.splitlines()]  # Joined files have a mark each.


def parse(line: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(line.decode())
    except (ValueError, RecursionError):
        fields = None
    if not isinstance(fields, dict):
        raise ValueError("a trace has one whole JSON object on each line, in UTF-8")
    return fields


def read_conversation(fields: dict[str, Any], line: int, block_size: int) -> list[TracedRequest]:
    if "requests" in fields:
        return list(AgentConversation.model_validate(fields).traced(line))
    return [MooncakeRequest.model_validate(fields).traced(block_size)]


def explain(error: ValueError) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    name = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"{name} is missing"
    return f"{name} is {json.dumps(problem['input'])[:40]}. {problem['msg']}"
