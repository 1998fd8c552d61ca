"""Checks a chat's images, and gives each the tokens and positions that the model's processor would."""

import functools
import hashlib
from array import array
from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from latentserve.cluster.errors import ApiError, TooManyImages
from latentserve.cluster.settings import Settings
from latentserve.cluster.text.departure import check_client
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.inspection import image_text
from latentserve.workers.protocol.messages import Image
from latentserve.workers.protocol.pictures import BadPicture, checked_size
from latentserve.workers.protocol.startup import Vision

MAX_TOTAL_BYTES = 128 << 20  # For a prompt's files, which travel in one message.
MAX_TOTAL_PIXELS = 1 << 31  # This bounds the time that a prompt's files take to decode, however well they compress.
KNOWN_FILES = 1 << 14
KNOWN_SIZES = 256


class Layout(NamedTuple):
    """The tokens that replace an image's placeholder, and the runs of them that take the tower's rows."""

    tokens: Sequence[int]
    spans: tuple[tuple[int, int], ...]
    pixels: int


class Picture(NamedTuple):
    """An image that has passed every check, but has no position yet."""

    digest: bytes
    data: bytes
    layout: Layout


class Prompt(NamedTuple):
    tokens: list[int]
    images: tuple[Image, ...] = ()

    def part(self, start: int, end: int) -> "Prompt":
        """Returns the tokens from `start` to `end`, without what is left of an image that either cuts into."""
        for image in self.images:
            start = image.end if image.start < start < image.end else start
            end = image.start if image.start < end < image.end else end
        kept = (image for image in self.images if start <= image.start < end)
        return Prompt(self.tokens[start:end], tuple(i._replace(spans=moved(i.spans, -start)) for i in kept))


class Images:
    """Reads images for one model. Its methods block, and any thread may call them."""

    def __init__(self, settings: Settings, vision: Vision, tokenizer: Tokenizer) -> None:
        self.vision = vision
        self.tokenizer = tokenizer
        self.max_count = settings.limit_mm_per_prompt["image"]
        self.max_bytes = settings.max_image_bytes
        self.max_pixels = settings.max_image_pixels
        # One thread decodes, which bounds the memory: each thread's allocator keeps what its largest image took.
        self.decoder = ThreadPoolExecutor(1)
        self.layout = functools.lru_cache(KNOWN_SIZES)(self._layout)
        # Each owner and digest has a list, which holds the file's width and height once it has been decoded.
        self.known_size = functools.lru_cache(KNOWN_FILES)(lambda owner, digest: list[int]())
        self.layout(512, 512)  # The first call imports the image processor, which takes seconds.

    def check_amounts(self, sizes: Sequence[int]) -> None:
        """`sizes` has the bytes of each of a prompt's files."""
        if len(sizes) > self.max_count:
            raise TooManyImages(f"{len(sizes)} images", f"{self.max_count} (--limit-mm-per-prompt)")
        if sum(sizes) > MAX_TOTAL_BYTES:
            raise TooManyImages(f"{sum(sizes)} bytes of images", f"{MAX_TOTAL_BYTES >> 20} MiB")

    def read(self, data: bytes, owner: Hashable = None) -> Picture:
        """Raises `BadPicture`. A file is decoded once for each `owner`, since a chat sends it again on every turn."""
        if len(data) > self.max_bytes:
            raise BadPicture(f"has {len(data)} bytes, which is over the limit of {self.max_bytes} (--max-image-bytes)")
        digest = hashlib.sha256(self.vision.digest.encode() + hashlib.sha256(data).digest()).digest()
        size = [] if owner is None else self.known_size(owner, digest)
        if not size:
            check_client()
            size[:] = self.decoder.submit(checked_size, data, self.max_pixels).result()
        return Picture(digest, data, self.layout(*size))

    def expand(self, tokens: list[int], pictures: Iterable[Picture], count: int, stop_after: int) -> Prompt:
        """Replaces each placeholder. Past `stop_after` tokens, no further picture is read and the prompt is partial."""
        if len(tokens) > stop_after:
            return Prompt(tokens)
        places = [place for place, token in enumerate(tokens) if token == self.vision.token]
        if len(places) != count:
            message = f"The model's chat template made a place for {len(places)} images, and the messages have {count}."
            raise ApiError(message, "messages")
        expanded = tokens[: places[0]]
        images = []
        pixels = 0
        for place, end, (digest, data, layout) in zip(places, [*places[1:], len(tokens)], pictures, strict=True):
            images.append(Image(digest, moved(layout.spans, len(expanded)), data))
            expanded += [*layout.tokens, *tokens[place + 1 : end]]
            pixels += layout.pixels
            if len(expanded) > stop_after:
                break
            if pixels > MAX_TOTAL_PIXELS:
                raise TooManyImages(f"at least {pixels} pixels", str(MAX_TOTAL_PIXELS))
        return Prompt(expanded, tuple(images))

    def _layout(self, width: int, height: int) -> Layout:
        refusal = f"has {width} x {height} pixels, which this model's image processor does not take"
        try:
            text = image_text(self.vision, width, height)
        except ValueError as error:
            raise BadPicture(f"{refusal} ({error})") from error
        tokens = self.tokenizer.encode(text, add_special=False)
        if not (spans := spans_of(self.vision.token, tokens)):
            raise BadPicture(refusal)
        return Layout(array("i", tokens), spans, width * height)


def spans_of(wanted: int, tokens: list[int]) -> tuple[tuple[int, int], ...]:
    """Returns the start and length of each run of the token."""
    padded = [None, *tokens, None]
    edges = [at for at in range(len(tokens) + 1) if (padded[at] == wanted) != (padded[at + 1] == wanted)]
    return tuple((start, end - start) for start, end in zip(edges[::2], edges[1::2], strict=True))


def moved(spans: tuple[tuple[int, int], ...], by: int) -> tuple[tuple[int, int], ...]:
    return tuple((start + by, length) for start, length in spans)
