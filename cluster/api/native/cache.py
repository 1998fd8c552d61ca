"""/v1/cache: reading and writing the cache, a piece at a time."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request, Response
from pydantic import Field, StrictInt

from latentserve.cluster.api.transport import JsonRoute, read_bytes
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.handles import edited_tokens, new_handle
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.reply import engine_error
from latentserve.cluster.parameters import MAX_PROMPT_TOKENS, Json, Lenient
from latentserve.workers.protocol.messages import Prefix, Refusal, Scope


class Retrieval(Lenient):
    token_ids = MAX_PROMPT_TOKENS

    tokens: list[StrictInt]
    cache_salt: str = Field("", max_length=1024)
    start: int = Field(0, ge=0, lt=10**9)


def cache_routes(models: Models) -> APIRouter:
    routes = APIRouter(prefix="/v1/cache", route_class=JsonRoute)

    async def edit(generator: Generator, method: str, prefix: Prefix, *arguments: Any) -> Any:
        if not models.settings.cache_api:
            raise ApiError("This server does not offer its cache; start it with --cache-api.", status=404)
        answer = await generator.router.edit(method, prefix, *arguments)
        if answer is None:
            raise ApiError("No group is ready; try again shortly.", status=503, code="not_ready")
        if isinstance(answer, Refusal):
            raise engine_error(*answer.args)
        return answer

    @routes.get("")
    async def layout(request: Request, model: str | None = None) -> Json:
        generator = models.choose(model, request.state.context)
        return dict(await edit(generator, "layout", Prefix(Scope(), [])))

    @routes.post("/retrieve")
    async def retrieve(body: Retrieval, request: Request, model: str | None = None) -> Response:
        context = request.state.context
        generator = models.choose(model, context)
        tokens = body.tokens[: generator.model.context]
        generator.check_tokens(tokens, "tokens")
        prefix = Prefix(generator.scope(body.cache_salt, context.caller.name), tokens)
        found = await edit(generator, "retrieve", prefix, body.start)
        return Response(found, media_type="application/octet-stream")

    @routes.post("/store")
    async def store(
        request: Request,
        length: Annotated[int, Query(ge=1, lt=10**9)],
        start: Annotated[int, Query(ge=0, lt=10**9)] = 0,
        handle: Annotated[str, Header(alias="X-Cache-Handle")] = "",  # A URL would reach logs.
        model: str | None = None,
    ) -> Json:
        """Stores one chunk of a cache. The first chunk returns a handle, which the later chunks send back."""
        context = request.state.context
        generator = models.choose(model, context)
        handle_fits = edited_tokens(handle) == length if start else not handle
        if not handle_fits:
            raise ApiError("Each piece but the first names the handle that the first was given.", "handle")
        handle = handle or new_handle(length)
        prefix = Prefix(generator.scope(handle, context.caller.name), [])
        await edit(generator, "store", prefix, await read_bytes(request), start)
        return {"handle": handle}

    return routes
