"""From an exception in a route to the HTTP response that tells of it."""

from collections.abc import Mapping
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection

from latentserve.cluster.api.anthropic import render as anthropic
from latentserve.cluster.api.middleware.paths import SENT_PATH
from latentserve.cluster.api.openai import render as openai
from latentserve.cluster.errors import ApiError

# Starlette raises a plain Exception again once it is answered, so the log still has it.
REFUSED = (ApiError, HTTPException, RequestValidationError, Exception)


async def refuse(request: Request, error: Exception) -> Response:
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
    if request.url.path != "/health":
        request.app.state.metrics.errors.inc(tags={"status": str(error.status)})
    return error_response(request, error, headers)


def error_response(request: HTTPConnection, error: ApiError, headers: Mapping[str, str]) -> Response:
    """In the shape of the request's protocol."""
    if not anthropic.is_for_anthropic(request):
        return JSONResponse(openai.error_body(error), error.status, headers)
    request_id = anthropic.request_id(request)
    body = anthropic.error_body(error, request_id)
    return JSONResponse(body, anthropic.error_status(error), {**headers, "request-id": request_id})


def invalid_field(problem: Any, skip: int = 1) -> ApiError:
    """From one of pydantic's errors. FastAPI begins its place with `body` or `query`, which is skipped."""
    param = ".".join(map(str, problem["loc"][skip:]))[:200]
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"{param or 'The request body'}: {reason}", param or None)
