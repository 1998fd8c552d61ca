"""Gives a step the vision tower's rows for its images. It encodes only what the step needs, and keeps recent rows."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latentserve.workers.engine.scheduler import PREPARED_AT_ONCE
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.models.towers import ENCODER_CACHE_BYTES
from latentserve.workers.protocol.messages import Image, Submit

if TYPE_CHECKING:
    from latentserve.workers.vision.tower import Part, Tower


class EncoderCache:
    """The rows of recently used images, on the host. Like pages, they are shared only under one salt."""

    def __init__(self) -> None:
        self.images: OrderedDict[tuple[str, bytes], dict[range, Tensor]] = OrderedDict()
        self.bytes = 0

    def parts(self, sequence: Sequence, image: Image) -> dict[range, Tensor]:
        """Return the image's encoded parts, by the numbers of their rows."""
        key = sequence.scope.salt, image.digest
        if key in self.images:
            self.images.move_to_end(key)
        return self.images.get(key, {})

    def add(self, sequence: Sequence, image: Image, numbers: range, rows: Tensor) -> None:
        self.images.setdefault((sequence.scope.salt, image.digest), {})[numbers] = rows
        self.bytes += rows.nbytes

    def trim(self) -> None:
        """The latest image stays however large it is, since a prompt may be halfway through it."""
        while self.bytes > ENCODER_CACHE_BYTES and len(self.images) > 1:
            self.bytes -= sum(rows.nbytes for rows in self.images.popitem(last=False)[1].values())


class Encoder:
    """It is the scheduler's `ImageEncoder`. The tower runs on the engine's thread, and preprocessing on others."""

    def __init__(
        self, tower: "Tower", wake: Callable[[], None], outside_step: Callable[[], AbstractContextManager[None]]
    ) -> None:
        self.tower = tower
        self.wake = wake
        self.outside_step = outside_step
        self.threads = ThreadPoolExecutor(PREPARED_AT_ONCE, "images")
        self.cache = EncoderCache()
        # Pixels take far more room than rows, so a sequence keeps only those of its current image and of the next.
        self.pixels: WeakKeyDictionary[Sequence, dict[bytes, Future[list[Part]]]] = WeakKeyDictionary()
        self.encoded = 0  # The rows that were encoded for the current plan.
        self.failures: dict[Sequence, Exception] = {}  # The engine ends these once their plan has been submitted.

    def identify(self, submit: Submit) -> Submit:
        """Make each digest name the tower's weights too, which the model's fingerprint leaves out."""
        weights = self.tower.fingerprint.encode()
        return replace(submit, images=tuple(image._replace(digest=weights + image.digest) for image in submit.images))

    def forget(self) -> None:
        self.cache = EncoderCache()

    def begin_plan(self) -> None:
        self.encoded = 0
        self.cache.trim()

    def encode(self, sequence: Sequence, positions: range, budget: int) -> int:
        for image, first, wanted in runs_of(sequence, positions):
            row = wanted.start
            while row < wanted.stop:
                part = next((numbers for numbers in self.cache.parts(sequence, image) if row in numbers), None)
                if not (part := part or self._try_part(sequence, image, row, budget)):
                    return first + row - wanted.start - positions.start
                row = part.stop
        if positions.stop >= sequence.images[-1].end:
            self.pixels.pop(sequence, None)
        return len(positions)

    def inputs(self, chunks: list[Chunk]) -> tuple[list[int], Tensor | None]:
        """Return the indices of a planned step's image tokens, and their rows: [image tokens, hidden]."""
        tokens: list[int] = []
        pieces = []
        before = 0
        for chunk in chunks:
            for image, first, wanted in runs_of(chunk.sequence, range(chunk.start, chunk.end)):
                start = before + first - chunk.start
                tokens += range(start, start + len(wanted))
                for numbers, rows in sorted(self.cache.parts(chunk.sequence, image).items(), key=lambda p: p[0].start):
                    pieces.append(rows[max(0, wanted.start - numbers.start) : max(0, wanted.stop - numbers.start)])
            before += chunk.length
        return tokens, torch.cat(pieces) if pieces else None

    def _try_part(self, sequence: Sequence, image: Image, row: int, budget: int) -> range | None:
        """Encode the part that has this row, and return its rows' numbers. Return None if it must wait, or fails."""
        if sequence in self.failures:
            return None
        pixels = self._preprocess(sequence, image)
        if self.encoded >= budget or not pixels.done():
            return None
        try:
            numbers, part = next(each for each in numbered(pixels.result(), image) if row in each[0])
            with self.outside_step():
                rows = self.tower.encode(part).cpu()
        except Exception as error:
            del self.pixels[sequence]  # Its error refers to the sequence, which would then never be freed.
            self.failures[sequence] = error
            return None
        self.cache.add(sequence, image, numbers, rows)
        self.encoded += len(numbers)
        return numbers

    def _preprocess(self, sequence: Sequence, image: Image) -> "Future[list[Part]]":
        """Start on this image, and on the next one that has no rows yet."""
        later = (each for each in sequence.images if each.start > image.start and each.digest != image.digest)
        following = next((each for each in later if not self.cache.parts(sequence, each)), None)
        started = self.pixels.get(sequence, {})
        own = {each.digest: started.get(each.digest) or self._start(each) for each in (image, following) if each}
        self.pixels[sequence] = own
        return own[image.digest]

    def _start(self, image: Image) -> "Future[list[Part]]":
        future = self.threads.submit(self.tower.preprocess, image.data)
        future.add_done_callback(lambda _: self.wake())
        return future


def runs_of(sequence: Sequence, positions: range) -> Iterator[tuple[Image, int, range]]:
    """Yield each run of image tokens among these positions: its image, its first position, and its rows' numbers."""
    for image in sequence.images if positions.start < sequence.prompt_length else ():
        row = 0
        for start, length in image.spans:
            first, end = max(start, positions.start), min(start + length, positions.stop)
            if first < end:
                yield image, first, range(row + first - start, row + end - start)
            row += length


def numbered(parts: "list[Part]", image: Image) -> "Iterator[tuple[range, Part]]":
    """Yield each part with the numbers of its rows."""
    made, wanted = sum(part.rows for part in parts), sum(length for _, length in image.spans)
    if made != wanted:
        raise ValueError(f"The tower makes {made} rows of an image for which the prompt has {wanted} tokens.")
    first = 0
    for part in parts:
        yield range(first, first + part.rows), part
        first += part.rows
