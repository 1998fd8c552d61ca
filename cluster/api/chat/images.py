"""Holds a chat's images to the model's limits. These functions block, so call them in a thread."""

from collections.abc import Hashable, Iterator

from latentserve.cluster.api.chat.image_parts import ImagePart, naming_image
from latentserve.cluster.api.chat.messages import is_new_turn
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.images import Images, Picture
from latentserve.cluster.ingress.language import Language


def check_new_images(language: Language, request: ChatRequest) -> None:
    """Refuses an image that the user has just sent, and that the model would not see. An older one is only noted."""
    parts = list(request.messages[-1].image_parts.values())
    if parts and is_new_turn([message.role for message in request.messages[-2:]]):
        param = f"messages.{len(request.messages) - 1}.content"
        if not language.images:
            raise ApiError(f"Content of the type {parts[0].kind!r} is not supported. {language.model.no_vision}", param)
        if not all(part.has_source for part in parts):
            raise ApiError("An image needs a URL or a file_id, as a string.", param)


def check_images(language: Language, request: ChatRequest) -> None:
    """Checks the number and the bytes of the files, before any is decoded."""
    if language.images and (parts := request.images):
        if request.mm_processor_kwargs:
            message = "mm_processor_kwargs is not supported: images are processed with the checkpoint's own settings."
            raise ApiError(message, "mm_processor_kwargs")
        language.images.check_amounts([len(read_file(part, parts)) for part in parts])


def read_file(part: ImagePart, parts: list[ImagePart]) -> bytes:
    with naming_image(part, parts):
        return part.read()


def read_pictures(images: Images, parts: list[ImagePart], order: list[int], owner: Hashable) -> Iterator[Picture]:
    for number in order:
        with naming_image(parts[number], parts):
            picture = images.read(parts[number].read(), owner)
        yield picture
