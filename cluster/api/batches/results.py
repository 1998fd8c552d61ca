"""What a row leaves in its batch's output file or error file."""

from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from latentserve.cluster.api.batches.endpoints import Answer
from latentserve.cluster.api.batches.rows import Row
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.outputs import Usage
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records

# JSON may hold these as they are, and clients' `splitlines` would end a line at them.
LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}


@dataclass(frozen=True, slots=True)
class Result:
    line: int
    file: str  # "output" or "error".
    data: bytes
    usage: Usage = field(default_factory=Usage)
    save: Callable[[Records], None] | None = None


class WithUsage(msgspec.Struct):
    """The usage of a response body. The rest of the body may be large, so it is not decoded."""

    usage: Json


def request_id(batch: str, row: Row) -> str:
    return f"{batch}-{row.line}"


def answered(batch: str, row: Row, answer: Answer) -> Result:
    response = {"status_code": 200, "request_id": request_id(batch, row), "body": msgspec.Raw(answer.body)}
    return Result(row.line, "output", as_line(batch, row, response, None), usage_of(answer.body), answer.save)


def refused(batch: str, row: Row, error: ApiError) -> Result:
    """Returns the result of a request that its route would have refused."""
    response = {"status_code": error.status, "request_id": request_id(batch, row), "body": render.error_body(error)}
    return Result(row.line, "error", as_line(batch, row, response, line_error(error, row.line)))


def unsent(batch: str, row: Row, error: ApiError) -> Result:
    """Returns the result of a line that is not a request, or that the batch did not reach."""
    return Result(row.line, "error", as_line(batch, row, None, line_error(error, row.line)))


def line_error(error: ApiError, line: int | None = None) -> Json:
    code = error.code or ("server_error" if error.status >= 500 else "invalid_request")
    return {"code": code, "message": str(error), "param": error.param, "line": line}


def as_line(batch: str, row: Row, response: Json | None, error: Json | None) -> bytes:
    name = f"batch_req_{batch.removeprefix('batch_')}_{row.line}"
    data = msgspec.json.encode({"id": name, "custom_id": row.custom_id, "response": response, "error": error})
    for character, escape in LINE_BREAKS.items():
        data = data.replace(character, escape)
    return data + b"\n"


def usage_of(body: bytes) -> Usage:
    usage = msgspec.json.decode(body, type=WithUsage).usage
    read, written = ("input", "output") if "input_tokens" in usage else ("prompt", "completion")
    return Usage(
        prompt=usage[f"{read}_tokens"],
        cached=usage[f"{read}_tokens_details"]["cached_tokens"],
        generated=usage[f"{written}_tokens"],
        reasoning=usage[f"{written}_tokens_details"]["reasoning_tokens"],
    )
