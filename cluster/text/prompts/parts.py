"""Content as a list of parts, which is how templates take images.

Turns are joined, quoted and moved as strings, in which each image has a stand-in. They become parts last of all.
"""

import secrets
from collections.abc import Collection

from latentserve.cluster.parameters import Json

IMAGE = {"type": "image"}


class StandIns:
    """The stand-ins for the images of one chat. They are random, so that no client can type one."""

    def __init__(self) -> None:
        self.mark = secrets.token_hex(16)
        self.count = 0
        self.order: list[int] = []  # The images' numbers, in the order in which the template was given them.

    def new(self) -> str:
        self.count += 1
        return f"{self.mark}{self.count - 1}{self.mark}"

    def with_images(self, message: Json, roles: Collection[str], image_text: str) -> Json:
        """Puts image parts in place of the stand-ins, or `image_text` if the template takes none in this role."""
        content = message["content"]
        if not isinstance(content, str) or self.mark not in content:
            return message
        pieces = content.split(self.mark)
        self.order += map(int, pieces[1::2])
        texts = pieces[::2]
        if message["role"] not in roles:
            return message | {"content": image_text.join(texts)}
        parts = [part for text in texts for part in ([IMAGE, text_part(text)] if text else [IMAGE])]
        return message | {"content": parts[1:]}


def with_text_part(message: Json) -> Json:
    content = message["content"]
    return message | {"content": [text_part(content)]} if isinstance(content, str) else message


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}
