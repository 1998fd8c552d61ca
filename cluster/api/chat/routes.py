"""/v1/chat/completions, /v1/completions and /inference/v1/generate."""

from fastapi import APIRouter, Request, Response

from latentserve.cluster.api.chat.chat_completions import complete_chat
from latentserve.cluster.api.chat.requests import CompletionRequest
from latentserve.cluster.api.chat.storing import ChatCompletionRequest
from latentserve.cluster.api.chat.text_completions import complete_text
from latentserve.cluster.api.chat.token_completions import TokensRequest, generate_tokens
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.store.database import Store


def chat_routes(models: Models, store: Store) -> APIRouter:
    routes = APIRouter(route_class=JsonRoute)

    @routes.post("/v1/chat/completions")
    async def chat_completions(body: ChatCompletionRequest, request: Request) -> Response:
        context = request.state.context
        return await complete_chat(models.choose(body.model, context), body, context, store.of(context.caller.name))

    @routes.post("/v1/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        context = request.state.context
        return await complete_text(models.choose(body.model, context), body, context)

    @routes.post("/inference/v1/generate")
    async def generate(body: TokensRequest, request: Request) -> Response:
        context = request.state.context
        return await generate_tokens(models.choose(body.model, context), body, context)

    return routes
