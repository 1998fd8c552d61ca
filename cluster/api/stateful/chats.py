"""The routes for chats that were created with `store: true`."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel

from latentserve.cluster.api.chat.storing import KIND, labels, with_metadata
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.stateful.stored import OwnStore, deleted_response, within
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import ANY_CASE, Json, Metadata
from latentserve.cluster.store.records import Paging, Records, public_fields

MAX_FILTERS = 16  # No chat has more metadata pairs than this.


class OldestFirst(Paging):
    order: Annotated[Literal["asc", "desc"], ANY_CASE] = "asc"


class ChatPaging(OldestFirst):
    model: str = ""


class ChatChange(BaseModel):
    metadata: Metadata | None


def stored_chat_routes(models: Models) -> APIRouter:
    routes = APIRouter(prefix="/v1/chat/completions", route_class=JsonRoute)

    @routes.get("")
    async def list_chats(paging: Annotated[ChatPaging, Query()], request: Request, store: OwnStore) -> Response:
        """Lists stored chats. `metadata[KEY]=VALUE` keeps only the chats that have that pair."""
        served = models.by_name.get(paging.model)  # A chat is stored under its model's first name.
        wanted = labels(served.settings.name if served else paging.model, metadata_filters(request))
        return await json_response(await store.read(lambda records: records.page(KIND, "", paging, wanted)))

    @routes.get("/{name}")
    async def retrieve_chat(name: str, store: OwnStore) -> Response:
        return await json_response(public_fields(await store.read(lambda records: records.get(KIND, name))))

    @routes.post("/{name}")
    async def update_chat(name: str, body: ChatChange, store: OwnStore) -> Response:
        def update(records: Records) -> Json:
            return records.patch(KIND, name, **with_metadata(records.get(KIND, name)["model"], body.metadata or {}))

        return await json_response(public_fields(await store.write(update)))

    @routes.delete("/{name}")
    async def delete_chat(name: str, store: OwnStore) -> Response:
        await store.write(lambda records: records.delete(KIND, name))
        return deleted_response(name, "chat.completion.deleted")

    @routes.get("/{name}/messages")
    async def list_chat_messages(name: str, paging: Annotated[OldestFirst, Query()], store: OwnStore) -> Response:
        page = await store.read(lambda records: within(records, KIND, name).page("message", name, paging))
        return await json_response(page)

    return routes


def metadata_filters(request: Request) -> dict[str, str]:
    given = request.query_params.items()
    filters = {key.removeprefix("metadata[")[:-1]: value for key, value in given if key.startswith("metadata[")}
    if len(filters) > MAX_FILTERS:
        raise ApiError(f"A list can be filtered by at most {MAX_FILTERS} pairs of metadata.", "metadata")
    return filters
