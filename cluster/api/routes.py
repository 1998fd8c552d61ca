"""The HTTP routes."""

import time
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from latentserve.cluster.api.chat import chat
from latentserve.cluster.api.completions import CompletionRequest, complete
from latentserve.cluster.api.prompting import ChatRequest
from latentserve.cluster.api.tokens import DetokenizeRequest, TokenizeRequest, detokenize, tokenize
from latentserve.cluster.api.wire import JsonRoute, refusal
from latentserve.cluster.errors import ApiError
from latentserve.cluster.generation import Generator


def create_api(generator: Generator) -> FastAPI:
    # The interactive pages would load scripts from elsewhere.
    api = FastAPI(title="latentserve", docs_url=None, redoc_url=None)
    api.router.route_class = JsonRoute
    for kind in (ApiError, HTTPException, RequestValidationError):
        api.add_exception_handler(kind, refuse)
    card = {"id": generator.settings.name, "object": "model", "created": int(time.time()), "owned_by": "latentserve"}
    card["max_model_len"] = generator.model.context

    @api.post("/v1/chat/completions")
    async def chat_completions(body: ChatRequest, request: Request) -> Response:
        return await chat(generator, body, request.state.ticket)

    @api.post("/v1/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        return await complete(generator, body, request.state.ticket)

    @api.post("/tokenize")
    def to_tokens(body: TokenizeRequest) -> Response:
        return JSONResponse(tokenize(generator, body))

    @api.post("/detokenize")
    def to_text(body: DetokenizeRequest) -> Response:
        return JSONResponse(detokenize(generator, body))

    @api.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @api.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        generator.check_model(name)
        return card

    @api.get("/health")
    async def health() -> dict[str, str]:
        if not generator.link.ready:
            raise ApiError("No group can generate now.", status=503)
        return {"status": "ok"}

    @api.get("/v1/cluster")
    async def cluster() -> dict[str, Any]:
        try:
            return dict(await generator.link.call("describe"))
        except Exception as error:
            raise ApiError("The router is being replaced; try again shortly.", status=503) from error

    return api


async def refuse(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, HTTPException):
        headers = error.headers
        error = ApiError(f"{request.method} {request.url.path}: {error.detail}.", status=error.status_code)
    elif isinstance(error, RequestValidationError):
        error = refusal(error.errors()[0])
    assert isinstance(error, ApiError)
    return JSONResponse(error.body, error.status, headers)
