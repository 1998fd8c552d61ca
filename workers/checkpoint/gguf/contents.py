"""Merges the headers of all of a model's parts. They come from the files, or from the excerpts of `hub_gguf.py`."""

import os
import zipfile
from collections.abc import Iterable
from pathlib import Path

from latentserve.workers.checkpoint.gguf.files import part_names
from latentserve.workers.checkpoint.gguf.header import Header, parse_header
from latentserve.workers.checkpoint.gguf.overrides import parse_overrides
from latentserve.workers.models.gguf.metadata import shown
from latentserve.workers.protocol.startup import StartupError

EXCERPT = ".header"  # The suffix of a zip of some runs of a file's bytes, each named by its offset.


def read_contents(path: Path, override_kv: Iterable[str] = ()) -> Header:
    """Merge the headers of a model, given the `path` of any part. The first part has the metadata."""
    headers = [read_header(path.with_name(name)) for name in part_names(path.name)]
    whole = Header(headers[0].metadata.overridden(parse_overrides(override_kv)), {}, {})
    for number, header in enumerate(headers):
        check_place(header, number, len(headers))
        if repeated := header.tensors.keys() & whole.tensors.keys():
            raise StartupError(f"{header.metadata.file} repeats the tensor {shown(min(repeated))} of an earlier part.")
        whole.tensors.update(header.tensors)
        whole.rotary_factors.update(header.rotary_factors)
    return whole


def check_place(header: Header, number: int, count: int) -> None:
    split = header.metadata.under("split")
    own_number = split.integer("no", 0)
    own_count = split.integer("count", 0) or 1
    if (own_number, own_count) != (number, count):
        raise StartupError(
            f"{split.file} is part {own_number + 1} of {own_count}; put all the parts in one folder, "
            f"with names that end as this one's must: -{own_number + 1:05}-of-{own_count:05}.gguf."
        )


def read_header(path: Path) -> Header:
    try:
        if path.suffix == EXCERPT:
            return read_excerpt(path)
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size
            return parse_header(str(path), size, lambda start, count: os.pread(file.fileno(), count, start))
    except FileNotFoundError as error:
        raise StartupError(f"{path} is missing; download it again.") from error
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def write_excerpt(path: Path, size: int, runs: dict[int, bytes]) -> None:
    with zipfile.ZipFile(path, "w") as archive:
        for start, data in (runs | {size: b""}).items():
            archive.writestr(str(start), data)


def read_excerpt(path: Path) -> Header:
    try:
        with zipfile.ZipFile(path) as archive:
            runs = {int(name): archive.read(name) for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise StartupError(f"{path} is damaged; delete its folder, and it is fetched again.") from error

    def read(start: int, count: int) -> bytes:
        first = max(offset for offset in runs if offset <= start)
        return runs[first][start - first : start - first + count]

    return parse_header(str(path), max(runs), read)
