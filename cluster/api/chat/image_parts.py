"""An image in a message's content, as the client names it."""

import base64
import binascii
import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from latentserve.cluster.errors import ApiError
from latentserve.workers.protocol.pictures import BadPicture

IMAGE_PARTS = ("image_url", "input_image", "image", "image_file")
FILE_PARTS = ("file", "input_file")  # These may name an upload that is an image.
DATA_URL = re.compile(r"data:[^,]{0,1024}base64 ?,", re.IGNORECASE)


@dataclass(slots=True, eq=False)
class ImagePart:
    url: str = field(default="", repr=False)
    file_id: str = ""
    data: bytes | None = field(default=None, repr=False)  # The file, once it has been fetched or decoded.
    kind: str = "image_url"  # The part's type, as the client's protocol calls it.

    @property
    def is_inline(self) -> bool:
        """Whether the request itself holds the file, as a data URL."""
        return self.url[:5].lower() == "data:"

    @property
    def has_source(self) -> bool:
        """Conversations that were stored by a text model have images without their files."""
        return bool(self.url or self.file_id or self.data)

    def read(self) -> bytes:
        if self.data is None:
            self.data = decode_data_url(self.url)
        return self.data


def is_image(part: Any, kind: str) -> bool:
    return kind in IMAGE_PARTS or (kind in FILE_PARTS and bool(image_part(part, kind).file_id))


def image_part(part: dict[str, Any], kind: str) -> ImagePart:
    """Reads a part in the form of Chat Completions, Responses or Assistants."""
    source = part.get("image_url") or part.get("image_file") or part.get("image") or part.get("file") or part
    fields = source if isinstance(source, dict) else {"url": source}
    url, file_id = fields.get("url"), fields.get("file_id") or part.get("file_id")
    url, file_id = (text.strip() if isinstance(text, str) else "" for text in (url, file_id))
    return ImagePart(url, file_id, kind=kind)


def decode_data_url(url: str) -> bytes:
    """The media type is ignored, since clients often get it wrong. Base64 may be wrapped, unpadded or URL-safe."""
    start = DATA_URL.match(url)
    if not start:
        raise BadPicture("is not a data URL of the form data:image/png;base64,...")
    payload = url[start.end() :].encode(errors="replace")
    digits = payload.translate(bytes.maketrans(b"-_", b"+/"), delete=b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except binascii.Error as error:
        raise BadPicture("is not valid base64") from error


@contextlib.contextmanager
def naming_image(part: ImagePart, parts: Sequence[ImagePart]) -> Iterator[None]:
    """Turns a bad file into a refusal that says which of the conversation's images it is."""
    try:
        yield
    except BadPicture as error:
        name = f"Image {parts.index(part) + 1} of {len(parts)}" if len(parts) > 1 else "The image"
        raise ApiError(f"{name} {error}.", "messages", code="invalid_image") from error
