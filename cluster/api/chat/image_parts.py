"""An image in a message's content, as the client names it."""

from dataclasses import dataclass, field
from typing import Any

IMAGE_PARTS = ("image_url", "input_image", "image")


@dataclass(slots=True, eq=False)
class ImagePart:
    url: str = field(default="", repr=False)
    file_id: str = ""
    data: bytes | None = field(default=None, repr=False)  # The file, once it has been fetched or decoded.

    @property
    def is_inline(self) -> bool:
        """Whether the request itself holds the file, as a data URL."""
        return self.url[:5].lower() == "data:"


def image_part(part: dict[str, Any]) -> ImagePart:
    """Reads a part in the form of Chat Completions or of Responses. One that names no image is refused on use."""
    source = part.get("image_url") or part.get("image") or part
    fields = source if isinstance(source, dict) else {"url": source}
    url, file_id = fields.get("url"), fields.get("file_id") or part.get("file_id")
    return ImagePart(url.strip() if isinstance(url, str) else "", file_id if isinstance(file_id, str) else "")
