"""Writes uploads to the store in chunks, and deletes them."""

import contextlib
import errno
import functools
import secrets
import time

from fastapi import Request
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message

from latentserve.cluster.api.batches.requests import UploadFields
from latentserve.cluster.api.refusals import validated
from latentserve.cluster.api.render.anthropic import is_for_anthropic
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.contents import READ_BYTES, Piece
from latentserve.cluster.store.database import TenantStore
from latentserve.cluster.store.expiry import erase_some, purge
from latentserve.cluster.store.records import Records

MAX_FILE_BYTES = 200 << 20
MAX_FORM_BYTES = MAX_FILE_BYTES + (1 << 20)
MAX_FIELDS = 16
PIECES_AT_ONCE = 8
ABANDONED_SECONDS = 60  # Counted from an upload's last write. An upload is that slow only if its replica has died.


def new_file_id() -> str:
    return f"file-{secrets.token_hex(16)}"


def file_object(name: str, filename: str, purpose: str, size: int, lifetime: int | None) -> Json:
    now = int(time.time())
    return {
        "id": name,
        "object": "file",
        "bytes": size,
        "created_at": now,
        "expires_at": now + lifetime if lifetime else None,
        "filename": filename,
        "purpose": purpose,
        "status": "processed",
        "status_details": None,
    }


async def receive_file(request: Request, store: TenantStore) -> Json:
    try:
        return await spool_and_store(request, store)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise no_room("temporary folder") from error
        raise


async def spool_and_store(request: Request, store: TenantStore) -> Json:
    async with read_form(request) as form:
        upload = form.get("file")
        if not isinstance(upload, UploadFile):
            raise ApiError("Send the file as multipart/form-data, in a field named `file`.", "file")
        size = upload.size or 0
        if size > MAX_FILE_BYTES:
            raise too_large()
        fields = fields_of(form, is_for_anthropic(request))
        lifetime = fields.expires_after.seconds if fields.expires_after else None
        file = file_object(new_file_id(), upload.filename or "", fields.purpose, size, lifetime)
        await store_upload(store, file, upload)
    return file


def read_form(request: Request) -> contextlib.AbstractAsyncContextManager[FormData]:
    """Parses the multipart form within a size limit. Starlette spools the file to disk, and sets no limit itself."""
    size = 0

    async def receive() -> Message:
        nonlocal size
        message = await request.receive()
        size += len(message.get("body", b""))
        if size > MAX_FORM_BYTES:
            raise too_large()
        return message

    return Request(request.scope, receive).form(max_files=1, max_fields=MAX_FIELDS)


def too_large() -> ApiError:
    return ApiError(f"The file is over the limit of {MAX_FILE_BYTES >> 20} MiB; split it.", "file", 413)


def no_room(place: str) -> ApiError:
    return ApiError(f"The server's {place} has no room for this file.", status=503, code="insufficient_storage")


def fields_of(form: FormData, from_anthropic: bool) -> UploadFields:
    if from_anthropic:  # Its files have no purpose.
        seconds = form.get("expires_in_seconds")
        return validated(UploadFields, {"purpose": "user_data", "expires_after": seconds and {"seconds": seconds}})
    expiry = {name: form.get(f"expires_after[{name}]") for name in ("anchor", "seconds")}
    given = {"purpose": form.get("purpose"), "expires_after": expiry if any(expiry.values()) else None}
    return validated(UploadFields, given)


async def store_upload(store: TenantStore, file: Json, upload: UploadFile) -> None:
    """Stores the upload in chunks. It becomes visible as a file only once it is complete."""
    name = file["id"]

    def check_room(stored: int, records: Records) -> None:
        sqlite = store.store.file
        if sqlite and not sqlite.has_room(file["bytes"] - stored, records):
            raise no_room("store")

    def begin(records: Records) -> None:
        check_room(0, records)
        records.add("upload", [file])
        records.expire_in(name, ABANDONED_SECONDS)

    def extend(stored: int, data: bytes, records: Records) -> None:
        records.get("upload", name)
        check_room(stored, records)  # Others write to the disk too.
        records.expire_in(name, ABANDONED_SECONDS)
        starts = range(0, len(data), READ_BYTES)
        records.contents.add(Piece(name, (stored + at) // READ_BYTES, data[at : at + READ_BYTES]) for at in starts)

    def end(records: Records) -> None:
        records.get("upload", name)
        records.change_kind(name, "file")
        records.expire_at(name, file["expires_at"])

    try:
        await store.write(begin)
        await upload.seek(0)
        for stored in range(0, file["bytes"], PIECES_AT_ONCE * READ_BYTES):
            data = await upload.read(PIECES_AT_ONCE * READ_BYTES)
            await store.write(functools.partial(extend, stored, data))
        await store.write(end)
    except BaseException as error:
        store.store.discarded.add(name)  # If this request cannot purge it, the next round of purging does.
        if isinstance(error, ApiError):
            with contextlib.suppress(ApiError):
                await purge(store.store)
        raise


def delete_file(name: str, records: Records) -> None:
    """Deletes a file. Its chunks are freed once no batch reads them: a few at once, and the rest in the background."""
    records.delete("file", name)
    records.expire_at(name, 0)
    erase_some(name, records)
