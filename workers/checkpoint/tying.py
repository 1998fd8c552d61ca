"""A config that ties the head to the embedding, and files that may say otherwise. The files win, as in transformers."""

import functools
import json
from collections.abc import Iterator

from latentserve.workers.checkpoint.headers import Header

EMBEDDING = "model.embed_tokens."
HEAD = "lm_head."
CHUNK_BYTES = 1 << 22


def has_own_head(found: dict[str, Header]) -> bool:
    """Whether both matrices are stored, with different values."""
    embedding, head = tensors_under(EMBEDDING, found), tensors_under(HEAD, found)
    if not embedding or not head:
        return False
    return not all(name in head and are_equal(header, head[name]) for name, header in embedding.items())


def with_embedding(found: dict[str, Header]) -> dict[str, Header]:
    """Use the head as the embedding if that is missing, since some savers keep only the head of two tied tensors."""
    if tensors_under(EMBEDDING, found):
        return found
    return found | {EMBEDDING + name: header for name, header in tensors_under(HEAD, found).items()}


def tensors_under(prefix: str, found: dict[str, Header]) -> dict[str, Header]:
    """Return the tensors that hold a module's matrix, by the rest of their names."""
    own = {name.removeprefix(prefix): header for name, header in found.items() if name.startswith(prefix)}
    return {name: header for name, header in own.items() if name.startswith("weight") or name == "qweight"}


def are_equal(first: Header, second: Header) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    stats = [header.path.stat() for header in (first, second)]
    return have_equal_bytes(first, second, tuple((stat.st_ino, stat.st_ctime_ns) for stat in stats))


@functools.lru_cache(maxsize=8)
def have_equal_bytes(first: Header, second: Header, file_versions: object) -> bool:
    """Compare every byte, since a fine-tune may have trained one row. A start asks several times, hence the cache."""
    return all(ours == theirs for ours, theirs in zip(read_chunks(first), read_chunks(second), strict=True))


def read_chunks(header: Header) -> Iterator[bytes]:
    with header.path.open("rb") as file:
        entries = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start, stop = entries[header.name]["data_offsets"]
        file.seek(file.tell() + start)
        for position in range(start, stop, CHUNK_BYTES):
            yield file.read(min(CHUNK_BYTES, stop - position))
