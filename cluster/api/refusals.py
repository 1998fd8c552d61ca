"""Turns an exception in a route into an HTTP error response."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection

from latentserve.cluster.api.paths import SENT_PATH
from latentserve.cluster.api.render import anthropic, openai
from latentserve.cluster.errors import ApiError
from latentserve.cluster.observability.records import CLIENT_LEFT, REASONS, RECORD, Failure

# Starlette raises a plain Exception again once it is answered, so the log still has it.
REFUSED = (ApiError, HTTPException, RequestValidationError, Exception)
M = TypeVar("M", bound=BaseModel)


async def refuse(request: Request, error: Exception) -> Response:
    request.scope[RECORD].fail(failure_of(request, error))
    headers: Mapping[str, str] = {}
    if isinstance(error, HTTPException):
        headers = error.headers or {}
        error = ApiError(f"{request.method} {request.scope[SENT_PATH]}: {error.detail}.", status=error.status_code)
    elif isinstance(error, RequestValidationError):
        error = invalid_field(error.errors()[0])
    elif not isinstance(error, ApiError):
        error = ApiError("The server failed; its log says why.", status=500)
    if error.status in (429, 503):
        headers = {"Retry-After": str(error.retry_after)}
    return error_response(request, error, headers)


def failure_of(request: Request, error: Exception) -> Failure:
    """Describes an error for the log, which gets less detail than the client does."""
    if isinstance(error, ClientDisconnect):
        return CLIENT_LEFT
    if isinstance(error, HTTPException):
        return Failure(REASONS.get(error.status_code, "failed"))
    if isinstance(error, RequestValidationError):
        problem = error.errors()[0]
        return Failure("invalid_field", f"{declared_field(request, problem['loc'])}: {problem['type']}")
    return Failure.of(error)


def declared_field(request: Request, place: Sequence[object]) -> str:
    """Returns the top-level field of an error's location if the route declares it. Other names may be a user's text."""
    body = getattr(request.scope.get("route"), "body_field", None)
    declared = getattr(body and body.field_info.annotation, "model_fields", {})
    return str(place[1] if len(place) > 1 and place[1] in declared else place[0])


def error_response(request: HTTPConnection, error: ApiError, headers: Mapping[str, str]) -> Response:
    """Returns the error in the format of the request's protocol."""
    if not anthropic.is_for_anthropic(request):
        return JSONResponse(openai.error_body(error), error.status, headers)
    request_id = anthropic.request_id(request)
    body = anthropic.error_body(error, request_id)
    return JSONResponse(body, anthropic.error_status(error), {**headers, "request-id": request_id})


def validated(model: type[M], fields: Any) -> M:
    """Validates fields that FastAPI has not seen, and refuses them as it would a request's body."""
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        raise invalid_field(error.errors()[0], skip=0) from error


def invalid_field(problem: Any, skip: int = 1) -> ApiError:
    """Converts one of pydantic's errors. FastAPI begins its location with `body` or `query`, which is skipped."""
    param = ".".join(map(str, problem["loc"][skip:]))[:200]
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"{param or 'The request body'}: {reason}", param or None)
