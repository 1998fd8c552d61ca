"""Loads the images that a chat names by file ID or by URL. Every protocol does so before it prepares its prompt."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from latentserve.cluster.api.chat.downloads import download, too_large
from latentserve.cluster.api.chat.image_parts import FILE_PARTS, ImagePart, naming_image
from latentserve.cluster.api.chat.messages import is_new_turn
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.errors import ApiError, TooManyImages
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.images import MAX_TOTAL_PIXELS, Images
from latentserve.cluster.ingress.language import cache_owner
from latentserve.cluster.store.database import TenantStore
from latentserve.cluster.store.files import read_file
from latentserve.workers.protocol.pictures import BadPicture
from latentserve.workers.protocol.tasks import together

AT_ONCE = 8  # Files that one request loads at a time.
ALL_SECONDS = 30  # For all of a request's downloads. A long conversation may name a dead host hundreds of times.


class Source(NamedTuple):
    url: str
    file_id: str

    @classmethod
    def of(cls, part: ImagePart) -> "Source":
        return cls(part.url, part.file_id)


async def load_images(
    generator: Generator, request: ChatRequest, store: TenantStore, stored: int = 0, truncate: bool = False
) -> None:
    """Gives the request's image parts their files. A model that takes no images makes the server fetch none.

    The first `stored` messages come from the store. A bad image among them is left out, or it would end its
    conversation. With `truncate`, the caller drops old messages until the images are within the limits.
    """
    images = generator.language.images
    if not (images and (parts := request.images)):
        return
    optional = optional_parts(request, stored)
    loader = Loader(images, store, generator.settings.allowed_media_domains)
    remote = [part for part in parts if not part.is_inline]
    try:
        if not truncate:
            images.check_amounts([0] * len(remote))  # Too many are refused before any is fetched.
        async for part, problem in loader.newest_first(remote):
            if part not in optional:
                with naming_image(part, parts):
                    raise problem
            part.url = part.file_id = ""
    except TooManyImages:
        if not truncate:
            raise
        for part in remote:
            part.data = part.data or b""  # Those that were not loaded are older than any prompt within the limits.
    if optional:
        await asyncio.to_thread(leave_out_bad, images, [part for part in parts if part in optional], request.cache_salt)


def optional_parts(request: ChatRequest, stored: int) -> set[ImagePart]:
    """Returns the stored images, and the files in the history, which may be documents and not images."""
    is_new = is_new_turn([message.role for message in request.messages[-2:]])
    history = request.messages[:-1] if is_new else request.messages
    files = {part for message in history for part in message.images if part.kind in FILE_PARTS}
    return files | {part for message in request.messages[:stored] for part in message.images}


def leave_out_bad(images: Images, parts: list[ImagePart], salt: str) -> None:
    """Checks the newest parts first. Once they pass a limit, no prompt can hold older ones, so none is decoded."""
    count = pixels = 0
    for part in reversed(parts):
        if count > images.max_count or pixels > MAX_TOTAL_PIXELS:
            return
        try:
            pixels += images.read(part.read(), cache_owner(salt)).layout.pixels
            count += 1
        except BadPicture:
            part.url, part.file_id, part.data = "", "", None


def share_files(loaded: ChatRequest, request: ChatRequest) -> None:
    """Gives `request` the files of another version of the same conversation."""
    files = {Source.of(part): part.data for part in loaded.images}
    for part in request.images:
        part.data = files[Source.of(part)]


class Loader:
    def __init__(self, images: Images, store: TenantStore, domains: Sequence[str]) -> None:
        self.images = images
        self.store = store
        self.domains = domains
        self.files: dict[Source, bytes | BadPicture] = {}
        self.deadline = asyncio.get_running_loop().time() + ALL_SECONDS

    async def newest_first(self, parts: list[ImagePart]) -> AsyncIterator[tuple[ImagePart, BadPicture]]:
        """Loads the parts, and yields those that fail. It stops with `TooManyImages` as soon as they pass a limit."""
        sizes = []
        for end in range(len(parts), 0, -AT_ONCE):
            some = parts[max(0, end - AT_ONCE) : end]
            if missing := {source for source in map(Source.of, some) if source not in self.files}:
                await together(*map(self._load, missing))
            for part in some:
                file = self.files[Source.of(part)]
                if isinstance(file, BadPicture):
                    yield part, file
                else:
                    part.data = file
                    sizes.append(len(file))
            self.images.check_amounts(sizes)

    async def _load(self, source: Source) -> None:
        try:
            if source.url:
                self.files[source] = await self._download(source.url)
            else:
                self.files[source] = await self._read_upload(source.file_id)
        except BadPicture as problem:
            self.files[source] = problem

    async def _download(self, url: str) -> bytes:
        try:
            async with asyncio.timeout_at(self.deadline):
                return await download(url, self.domains, self.images.max_bytes)
        except TimeoutError as error:
            raise BadPicture(f"did not arrive within the {ALL_SECONDS} seconds that a request's images have") from error

    async def _read_upload(self, name: str) -> bytes:
        try:
            file = await self.store.read(lambda records: records.get("file", name))
        except ApiError as error:
            if error.status != 404:
                raise
            raise BadPicture(f"names the file {name[:100]!r}, which does not exist") from error
        if file["bytes"] > self.images.max_bytes:
            raise too_large(self.images.max_bytes)
        return b"".join([piece async for piece in read_file(self.store, name)])
