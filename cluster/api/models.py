"""/v1/models. Anthropic's clients ask for it too, and get their own fields beside OpenAI's."""

import time

from fastapi import APIRouter, Request

from latentserve.cluster.api.paths import segments
from latentserve.cluster.api.render import anthropic
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json


def model_routes(models: Models) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)
    created = int(time.time())

    def card_of(name: str, request: Request) -> Json:
        generator = models.versions_of(name)[0]
        card = {
            "id": name,
            "object": "model",
            "created": created,
            "owned_by": "latentserve",
            "max_model_len": generator.model.context,
        }
        if generator.adapter and generator.adapter.name:
            card["parent"] = generator.base_name
        if anthropic.is_for_anthropic(request):
            return anthropic.model_card(card, generator.settings.max_output_tokens, bool(generator.language.images))
        return card

    @routes.get("/models", name="models")
    async def list_models(request: Request) -> Json:
        cards = [card_of(name, request) for name in models.by_name]
        page = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return {"object": "list", "data": cards} | (page if anthropic.is_for_anthropic(request) else {})

    @routes.get("/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        """Describes one model. A folder's name matches without the doubled and outer slashes that a path loses."""
        name = next((each for each in models.by_name if segments(each) == segments(name)), name)
        if anthropic.is_for_anthropic(request) and anthropic.is_stand_in(name, models.by_name):
            name = models.defaults[0].settings.name
        return card_of(name, request)

    return routes
