"""From an exception in a route to the HTTP response that tells of it."""

from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from latentserve.cluster.api.middleware.paths import SENT_PATH
from latentserve.cluster.api.openai import render
from latentserve.cluster.errors import ApiError

REFUSED = (ApiError, HTTPException, RequestValidationError)
RETRY_AFTER = {"Retry-After": "1"}


async def refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(f"{request.method} {request.scope[SENT_PATH]}: {error.detail}.", status=error.status_code)
    elif isinstance(error, RequestValidationError):
        error = invalid_field(error.errors()[0])
    assert isinstance(error, ApiError)
    if error.status in (429, 503):
        headers = RETRY_AFTER
    if request.url.path != "/health":
        request.app.state.metrics.errors.inc(tags={"status": str(error.status)})
    return JSONResponse(render.error_body(error), error.status, headers)


def invalid_field(problem: Any, skip: int = 1) -> ApiError:
    """From one of pydantic's errors. FastAPI begins its place with `body` or `query`, which is skipped."""
    param = ".".join(map(str, problem["loc"][skip:]))[:200]
    reason = problem["msg"].removeprefix("Value error, ")
    return ApiError(f"{param or 'The request body'}: {reason}", param or None)
