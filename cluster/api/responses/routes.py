"""/v1/responses and /v1/conversations."""

import asyncio
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response

from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.responses.compaction import compact
from latentserve.cluster.api.responses.items import as_stored, resolve
from latentserve.cluster.api.responses.joining import JoinedStream
from latentserve.cluster.api.responses.prompting import blaming_input, load_chat
from latentserve.cluster.api.responses.requests import ConversationRequest, Items, NewItems, ResponseRequest
from latentserve.cluster.api.responses.starting import NewResponse
from latentserve.cluster.api.responses.states import ACTIVE, abandon_response, require_events, require_idle
from latentserve.cluster.api.stateful.prompting import count_turn
from latentserve.cluster.api.stateful.requests import WithMetadata
from latentserve.cluster.api.stateful.stored import (
    OwnStore,
    Page,
    add_child_routes,
    add_object_routes,
    deleted_response,
    object_response,
    within,
)
from latentserve.cluster.api.transport import EventStream, JsonRoute
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records, listing, new_object, public_fields
from latentserve.cluster.store.tasks import TICK, TaskRunner

SequenceNumber = Annotated[int, Query(ge=-1, lt=2**31 - 1)]


def response_routes(models: Models, runner: TaskRunner) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    @routes.post("/responses")
    async def create_response(body: ResponseRequest, request: Request) -> Response:
        context = request.state.context
        new = await NewResponse.load(models, runner, body, context)
        turn = await new.start(context)
        if body.stream:
            return turn.events.stream(context)
        if body.background:
            return object_response(new.response)
        return await large_response(await turn.result())

    @routes.post("/responses/input_tokens")
    async def count_input_tokens(body: ResponseRequest, request: Request, store: OwnStore) -> Response:
        generator = models.choose(body.model, request.state.context)
        chat = await load_chat(store, body)
        with blaming_input():
            count = await count_turn(generator, chat.turn, store)
        return object_response({"object": "response.input_tokens", "input_tokens": count})

    @routes.post("/responses/compact")
    async def compact_response(body: ResponseRequest, request: Request) -> Response:
        return await json_response(await compact(models, runner, body, request.state.context))

    @routes.get("/responses/{name}")
    async def retrieve_response(
        name: str, request: Request, store: OwnStore, stream: bool = False, starting_after: SequenceNumber = -1
    ) -> Response:
        if not stream:
            return await large_response(await store.read(lambda records: records.get("response", name)))
        await store.read(lambda records: require_events(records, name))
        joined = JoinedStream(runner, store, models, name, starting_after + 1)
        return EventStream(joined.events(request.state.context.record))

    @routes.delete("/responses/{name}")
    async def delete_response(name: str, store: OwnStore) -> Response:
        def delete(records: Records) -> None:
            records.delete("response", name)
            records.leases.cancel(name)
            records.events.erase(name)

        await store.write(delete)
        return deleted_response(name, "response")

    @routes.post("/responses/{name}/cancel")
    async def cancel_response(name: str, store: OwnStore) -> Response:
        """Cancels a response, and answers once its replica or a successor has ended it."""
        await store.write(lambda records: within(records, "response", name).leases.cancel(name))
        while True:
            response = await store.read(lambda records: records.get("response", name))
            if response["status"] not in ACTIVE:
                return object_response(response)
            await asyncio.sleep(TICK / 2)

    @routes.get("/responses/{name}/input_items")
    async def list_input_items(name: str, paging: Page, store: OwnStore) -> Response:
        return object_response(
            await store.read(lambda records: within(records, "response", name).page("item", name, paging))
        )

    @routes.post("/conversations")
    async def create_conversation(body: ConversationRequest, store: OwnStore) -> Response:
        conversation: Json = new_object("conv", "conversation") | {"metadata": body.metadata}

        def create(records: Records) -> None:
            records.add("conversation", [conversation])
            add_items(records, conversation["id"], body.items)

        await store.write(create)
        return object_response(conversation)

    @routes.delete("/conversations/{name}")
    async def delete_conversation(name: str, store: OwnStore) -> Response:
        def delete(records: Records) -> None:
            if lease := within(records, "conversation", name).leases.on(name):
                records.lock(lease.id)
                records.leases.cancel(lease.id)
                abandon_response(records, records.leases.on(name))
            records.delete("conversation", name)

        await store.write(delete)
        return deleted_response(name, "conversation.deleted")

    @routes.post("/conversations/{name}/items")
    async def create_items(name: str, body: NewItems, store: OwnStore) -> Response:
        items = await store.write(lambda records: add_items(records, name, body.items))
        return object_response(listing(items))

    @routes.delete("/conversations/{parent}/items/{name}")
    async def delete_item(parent: str, name: str, store: OwnStore) -> Response:
        def delete(records: Records) -> Json:
            within(records, "conversation", parent).delete("item", name, parent)
            return records.get("conversation", parent)

        return object_response(await store.write(delete))

    add_object_routes(routes, "conversation", WithMetadata, deletes=False)
    add_child_routes(routes, "conversation", "item")
    return routes


async def large_response(response: Json) -> Response:
    """Sends a response's items in pieces, since logprobs can make them large."""
    output = (item | {"content": iter(item["content"])} if "content" in item else item for item in response["output"])
    return await json_response(public_fields(response) | {"output": output})


def add_items(records: Records, conversation: str, items: Items) -> list[Json]:
    require_idle(records, conversation)
    stored = [resolve(records, as_stored(item)) for item in items]
    records.add("item", stored, conversation)
    return stored
