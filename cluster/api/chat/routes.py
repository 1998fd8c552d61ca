"""/v1/chat/completions and /v1/completions."""

from fastapi import APIRouter, Request, Response

from latentserve.cluster.api.chat.chat_completions import complete_chat
from latentserve.cluster.api.chat.requests import CompletionRequest
from latentserve.cluster.api.chat.storing import ChatCompletionRequest
from latentserve.cluster.api.chat.text_completions import complete_text
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.store.database import Store


def chat_routes(models: Models, store: Store) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    @routes.post("/chat/completions")
    async def chat_completions(body: ChatCompletionRequest, request: Request) -> Response:
        context = request.state.context
        commit = store.of(context.caller.name).patient.write
        return await complete_chat(models.choose(body.model, context), body, context, commit)

    @routes.post("/completions")
    async def completions(body: CompletionRequest, request: Request) -> Response:
        context = request.state.context
        return await complete_text(models.choose(body.model, context), body, context)

    return routes
