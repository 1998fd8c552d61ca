"""The routes that only read or change a stored object."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request, Response
from fastapi.responses import JSONResponse

from latentserve.cluster.api.stateful.requests import WithMetadata
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.database import TenantStore
from latentserve.cluster.store.records import Paging, Records, public_fields

Page = Annotated[Paging, Query()]
POLL_AFTER = {"openai-poll-after-ms": "100"}


async def own_store(request: Request) -> TenantStore:
    return TenantStore(request.app.state.runner.store, request.state.context.caller.name)


OwnStore = Annotated[TenantStore, Depends(own_store)]


def object_response(body: Json) -> Response:
    return JSONResponse(public_fields(body), headers=POLL_AFTER)


def deleted_response(name: str, kind: str) -> Response:
    return object_response({"id": name, "object": kind, "deleted": True})


def add_object_routes(routes: APIRouter, kind: str, change: Any = None, deletes: bool = True) -> None:
    """Adds the routes that retrieve an object, update it if `change` gives a request model, and delete it."""
    path = f"/{kind}s/{{name}}"

    @routes.get(path, name=f"retrieve_{kind}")
    async def retrieve(name: str, store: OwnStore) -> Response:
        return object_response(await store.read(lambda records: records.get(kind, name)))

    async def delete(name: str, store: OwnStore) -> Response:
        await store.write(lambda records: records.delete(kind, name))
        return deleted_response(name, f"{kind}.deleted")

    async def update(name: str, body: change, store: OwnStore) -> Response:
        changes = body.given_fields()
        return object_response(await store.write(lambda records: records.patch(kind, name, **changes)))

    if deletes:
        routes.delete(path, name=f"delete_{kind}")(delete)
    if change:
        routes.post(path, name=f"update_{kind}")(update)


def add_child_routes(routes: APIRouter, parent_kind: str, kind: str, updates: bool = False) -> None:
    """Adds the routes that list and retrieve an object's children and, with `updates`, change their metadata."""
    path = f"/{parent_kind}s/{{parent}}/{kind}s"

    @routes.get(path, name=f"list_{kind}s")
    async def page(parent: str, paging: Page, store: OwnStore) -> Response:
        return object_response(
            await store.read(lambda records: within(records, parent_kind, parent).page(kind, parent, paging))
        )

    @routes.get(path + "/{name}", name=f"retrieve_{kind}")
    async def retrieve(parent: str, name: str, store: OwnStore) -> Response:
        return object_response(
            await store.read(lambda records: within(records, parent_kind, parent).get(kind, name, parent))
        )

    async def update(parent: str, name: str, body: WithMetadata, store: OwnStore) -> Response:
        changes = body.given_fields()
        return object_response(
            await store.write(lambda records: within(records, parent_kind, parent).patch(kind, name, parent, **changes))
        )

    if updates:
        routes.post(path + "/{name}", name=f"update_{kind}")(update)


def within(records: Records, kind: str, name: str) -> Records:
    """Returns `records`, or raises a 404 if the parent does not exist. In a write, this locks the parent."""
    records.get(kind, name)
    return records
