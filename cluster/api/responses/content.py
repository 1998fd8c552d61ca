"""What items hold: content parts, and text that a client carries from one request to the next."""

import base64
from typing import Any

from latentserve.cluster.parameters import Json

TEXT_FIELDS = {"refusal": "refusal"} | dict.fromkeys(
    ["text", "input_text", "output_text", "reasoning_text", "summary_text"], "text"
)
MEDIA_FIELDS = ("detail", "file_id", "filename", "image_url")  # No data but an image's is ever read, or stored.
IMAGE_TYPES = ("input_image", "image_url", "computer_screenshot")  # Clients also send chat's form.
PACKED = "latentserve.1."


def as_parts(content: Any) -> list[Json]:
    return [as_part(part) for part in (content if isinstance(content, list) else [content])]


def as_part(part: Any) -> Json:
    if not isinstance(part, dict):
        part = {"text": part}
    kind = str(part.get("type") or "text").lower()
    if kind not in TEXT_FIELDS:
        return media_part(kind, part)
    text = part.get(TEXT_FIELDS[kind])
    if not isinstance(text, str):
        raise ValueError("A content part should be an object with a string as its text")
    return {"type": "input_text", "text": text}


def media_part(kind: str, part: Json) -> Json:
    if isinstance(inner := part.get("image_url"), dict):
        part = inner | part | {"image_url": inner.get("url")}
    head = {"type": "input_image", "detail": "auto"} if kind in IMAGE_TYPES else {"type": kind}
    return head | {name: part[name] for name in MEDIA_FIELDS if isinstance(part.get(name), str)}


def output_text(text: str) -> Json:
    return {"type": "output_text", "text": text, "annotations": []}


def for_chat(content: str | list[Json]) -> str | list[str | Json]:
    if isinstance(content, str):
        return content
    return [part.get("text", part) for part in content]


def pack(text: str) -> str:
    """Encodes text for `encrypted_content`. The text is no secret from the client, so it is not really encrypted."""
    return PACKED + base64.urlsafe_b64encode(text.encode()).decode()


def unpack(packed: object) -> str:
    """Decodes what `pack` wrote. Returns "" for another service's content, or for damaged content."""
    if not isinstance(packed, str) or not packed.startswith(PACKED):
        return ""
    try:
        return base64.urlsafe_b64decode(packed.removeprefix(PACKED)).decode()
    except ValueError:
        return ""
