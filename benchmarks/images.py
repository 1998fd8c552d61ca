"""What an image costs its own conversation, and what a request full of images costs another stream."""

import base64
import io
import random
import statistics
import time
from typing import Any

from PIL import Image
from servers import Server
from streams import Streams

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
VOCABULARY = 49_000
SIZE = (2048, 512)  # Five tiles. A taller image takes longer to encode, which would flatter both ratios.
IMAGES = 8
REPEATS = 3


def asking_about(count: int) -> list[dict[str, Any]]:
    """A user's turn, with images that the server has not seen."""
    parts: list[dict[str, Any]] = []
    for _ in range(count):
        file = io.BytesIO()
        Image.frombytes("RGB", (32, 8), random.randbytes(768)).resize(SIZE).save(file, "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]


def first_token(server: Server, path: str, **body: Any) -> tuple[float, int]:
    """The seconds until a reply of one token, and the length of its prompt."""
    start = time.perf_counter()
    status, reply = server.request(path, body | {"max_tokens": 1}, timeout=1800)
    assert status == 200, reply
    return time.perf_counter() - start, reply["usage"]["prompt_tokens"]


def two_turns(server: Server) -> tuple[float, float, float]:
    """The first token of each turn, and of a text that is as long as the first turn."""
    chat = asking_about(1)
    first, length = first_token(server, "/v1/chat/completions", messages=chat)
    chat += [{"role": "assistant", "content": "A pattern."}, {"role": "user", "content": "Which colours has it?"}]
    second, _ = first_token(server, "/v1/chat/completions", messages=chat)
    text, _ = first_token(server, "/v1/completions", prompt=random.choices(range(10, VOCABULARY), k=length))
    return first, second, text


def reuse_and_gaps() -> dict[str, float]:
    with Server(MODEL, "--cache-tokens", 16384) as server:
        first, second, text = map(statistics.median, zip(*(two_turns(server) for _ in range(REPEATS)), strict=True))
        chat = asking_about(IMAGES)
        with Streams(server, 1, 32, VOCABULARY) as streams:
            gap = streams.pause(lambda: first_token(server, "/v1/chat/completions", messages=chat))
    encoding = first - text
    return {
        "first turn, seconds": first,
        "first turn / second turn (at least 5)": first / second,
        "one image's encoding, seconds": encoding,
        f"longest gap beside {IMAGES} images / one image's encoding (at most 2)": gap / encoding,
    }
