"""Turns the Pillow images in a conversation into data URLs."""

import base64
import io
from typing import Any

PNG_MODES = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16", "I;16B")


def with_data_urls(message: Any) -> Any:
    content = message.get("content") if isinstance(message, dict) else None
    return message | {"content": list(map(as_sent, content))} if isinstance(content, list) else message


def as_sent(part: Any) -> Any:
    """vLLM's programs give a picture as `image_pil`, and transformers' as `image`."""
    picture: Any = part.get("image_pil", part.get("image")) if isinstance(part, dict) else None
    if not hasattr(picture, "getexif"):
        return part
    file = io.BytesIO()
    writable = picture if picture.mode in PNG_MODES else picture.convert("RGB")
    writable.save(file, "PNG", compress_level=1, exif=picture.getexif())
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
