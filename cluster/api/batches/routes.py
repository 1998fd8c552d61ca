"""/v1/files and /v1/batches."""

from functools import partial
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import StreamingResponse

from latentserve.cluster.api.batches.files import delete_file, receive_file
from latentserve.cluster.api.batches.job import run_batch
from latentserve.cluster.api.batches.requests import BatchRequest, FilePaging
from latentserve.cluster.api.batches.states import add_batch, cancel_batch, new_batch
from latentserve.cluster.api.batches.window import Admission
from latentserve.cluster.api.large_json import json_response
from latentserve.cluster.api.render import anthropic
from latentserve.cluster.api.stateful.stored import OwnStore, Page, deleted_response, object_response
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.files import read_file
from latentserve.cluster.store.records import Records
from latentserve.cluster.store.tasks import LeasedTask, TaskRunner


def file_routes() -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    @routes.post("/files")
    async def create_file(request: Request, store: OwnStore) -> Response:
        """A multipart form, with `file`, `purpose` and perhaps `expires_after[seconds]`."""
        return object_response(shown(await receive_file(request, store), request))

    @routes.get("/files")
    async def list_files(paging: Annotated[FilePaging, Query()], request: Request, store: OwnStore) -> Response:
        paging.run_id = paging.purpose
        paging.after = paging.after or paging.page
        page = await store.read(lambda records: records.page("file", "", paging))
        if anthropic.is_for_anthropic(request):
            page["next_page"] = page["last_id"] if page["has_more"] else None
        return await json_response(page | {"data": (shown(file, request) for file in page["data"])})

    @routes.get("/files/{name}")
    async def retrieve_file(name: str, request: Request, store: OwnStore) -> Response:
        return object_response(shown(await store.read(lambda records: records.get("file", name)), request))

    @routes.get("/files/{name}/content")
    async def file_content(name: str, store: OwnStore) -> Response:
        file = await store.read(lambda records: records.get("file", name))
        headers = {
            "Content-Length": str(file["bytes"]),  # So a client can tell a download that broke off.
            "Content-Disposition": f"attachment; filename*=UTF-8''{quote(file['filename'][:255], safe='')}",
        }
        return StreamingResponse(read_file(store.patient, name), media_type="application/octet-stream", headers=headers)

    @routes.delete("/files/{name}", name="delete_file")
    async def delete(name: str, request: Request, store: OwnStore) -> Response:
        await store.write(partial(delete_file, name))
        if anthropic.is_for_anthropic(request):
            return object_response({"id": name, "type": "file_deleted"})
        return deleted_response(name, "file")

    return routes


def shown(file: Json, request: Request) -> Json:
    return anthropic.file_metadata(file) if anthropic.is_for_anthropic(request) else file


def batch_routes(admission: Admission, runner: TaskRunner) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    @routes.post("/batches")
    async def create_batch(body: BatchRequest, store: OwnStore) -> Response:
        admission.models.versions_of(body.model)  # A 404 now is kinder than one for every row.
        batch = new_batch(body)
        task = LeasedTask(runner, "batch", batch["id"], batch["id"], store.tenant)

        def begin(records: Records) -> None:
            add_batch(batch, records)
            task.claim(records, checkpoint={})  # Its results are all that a successor needs.

        await runner.start(task, begin, lambda _: run_batch(admission, task))
        return object_response(batch)

    @routes.get("/batches")
    async def list_batches(paging: Page, store: OwnStore) -> Response:
        return object_response(await store.read(lambda records: records.page("batch", "", paging)))

    @routes.get("/batches/{name}")
    async def retrieve_batch(name: str, store: OwnStore) -> Response:
        return object_response(await store.read(lambda records: records.get("batch", name)))

    @routes.post("/batches/{name}/cancel", name="cancel_batch")
    async def cancel(name: str, store: OwnStore) -> Response:
        return object_response(await store.write(partial(cancel_batch, name)))

    return routes
