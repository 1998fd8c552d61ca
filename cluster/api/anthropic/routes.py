"""/v1/messages and /v1/messages/count_tokens."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from latentserve.cluster.api.anthropic.messages import create_message
from latentserve.cluster.api.anthropic.prompting import count_tokens
from latentserve.cluster.api.anthropic.requests import MessagesRequest
from latentserve.cluster.api.render import anthropic as render
from latentserve.cluster.api.stateful.stored import OwnStore
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.models import Models


def message_routes(models: Models) -> APIRouter:
    routes = APIRouter(prefix="/v1/messages", route_class=JsonRoute)

    def choose(name: str | None, request: Request) -> Generator:
        return models.choose(None if render.is_stand_in(name, models.by_name) else name, request.state.context)

    @routes.post("")
    async def messages(body: MessagesRequest, request: Request, store: OwnStore) -> Response:
        generator = choose(body.model, request)
        request_id = render.request_id(request)
        response = await create_message(generator, body, request.state.context, store, request_id)
        response.headers["request-id"] = request_id
        return response

    @routes.post("/count_tokens")
    async def message_tokens(body: MessagesRequest, request: Request, store: OwnStore) -> Response:
        generator = choose(body.model, request)
        count = await count_tokens(generator, body, store)
        return JSONResponse(count, headers={"request-id": render.request_id(request)})

    return routes
