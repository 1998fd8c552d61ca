"""/v1/models. Anthropic's clients ask for it too, and get their own fields beside OpenAI's."""

import time

from fastapi import APIRouter, Request

from latentserve.cluster.api.anthropic import render as anthropic
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.parameters import Json


def model_routes(generator: Generator) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)
    card = {
        "id": generator.settings.name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "latentserve",
        "max_model_len": generator.model.context,
    }
    anthropic_card = anthropic.model_card(card, generator.settings.max_output_tokens)

    @routes.get("/models")
    async def models(request: Request) -> Json:
        if not anthropic.is_for_anthropic(request):
            return {"object": "list", "data": [card]}
        page = {"has_more": False, "first_id": card["id"], "last_id": card["id"]}
        return {"object": "list", "data": [anthropic_card]} | page

    @routes.get("/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        if not anthropic.is_for_anthropic(request):
            generator.check_model(name)
            return card
        if not anthropic.is_claude(name):
            generator.check_model(name)
        return anthropic_card

    return routes
