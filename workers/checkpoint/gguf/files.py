"""Which files make up one model: the parts of a split, and the quantization that a name declares."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from latentserve.workers.checkpoint.gguf.header import MAGIC
from latentserve.workers.models.gguf.metadata import shown
from latentserve.workers.protocol.startup import StartupError

PART = re.compile(r"-\d{5}-of-(\d{5})(?=\.gguf(\.header)?$)", re.IGNORECASE)
TAG = re.compile(r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|BF16|FP?16|FP?32|MXFP4|NVFP4)\w*")
# Files that hold no language model: encoders, statistics, drafters, and the attributes that macOS keeps of a file.
COMPANION = re.compile(r"mmproj|^imatrix|imatrix\.gguf$|^(mtp|dflash|dspark|eagle3)-|^\._", re.IGNORECASE)
PIECE = re.compile(r"(.+\.gguf)(\.part\d+of\d+|-split-[a-z])", re.IGNORECASE)  # One file cut by bytes; not a split.


def is_gguf(path: Path) -> bool:
    """Whether the path is a GGUF file, judging by its suffix or its first bytes."""
    if not path.is_file():
        return False
    if path.suffix.lower() == ".gguf":
        return True
    try:
        with path.open("rb") as file:
            return file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error


def part_names(name: str) -> list[str]:
    """Return the names of all the parts of a split, given any one of them."""
    if not (match := PART.search(name)):
        return [name]
    count = max(1, int(match[1]))
    return [PART.sub(f"-{number:05}-of-{match[1]}", name) for number in range(1, count + 1)]


def refuse_pieces(place: object, names: Iterable[str]) -> None:
    """Refuse a file that was cut at arbitrary bytes, as some publishers do to get under the hub's size limit."""
    if piece := next(filter(None, map(PIECE.fullmatch, sorted(names))), None):
        raise StartupError(
            f"{place} has {shown(piece[1])} only in pieces; join them in order with `cat`, and name the joined file."
        )


def models_among(names: Iterable[str]) -> list[str]:
    """The name of each model's first part."""
    files = [name for name in names if name.lower().endswith(".gguf")]
    return sorted({part_names(name)[0] for name in files if not COMPANION.search(PurePosixPath(name).name)})


def model_in(folder: Path) -> Path | None:
    """Find a folder's GGUF model. The weights decide, since publishers often put a config.json beside GGUF files.

    A download keeps a repository's layout, which has a subfolder for each split.
    """
    if any(folder.glob("*.safetensors")):
        return None
    names = [path.name for path in folder.glob("*")]
    models = models_among(names) or models_among(str(path.relative_to(folder)) for path in folder.glob("*/*"))
    if not models:
        refuse_pieces(folder, names)
    if len(models) > 1:
        raise StartupError(f"{folder} holds several GGUF models; name one of these files: {listed(models)}.")
    return folder / models[0] if models else None


def tags_of(names: Iterable[str]) -> dict[str, str]:
    """Map a tag to each model. The tag is its quantization, or its whole name if the quantization is not unique."""
    declared = {name: TAG.findall(PART.sub("", name).upper())[-1:] for name in models_among(names)}
    found = list(declared.values())
    return {tag[0] if tag and found.count(tag) == 1 else name: name for name, tag in declared.items()}


def choose(repository: str, names: list[str], tag: str) -> str:
    """The first part of the model that has this tag or name. As in llama.cpp, `latest` is a usual one, or the first."""
    tags = tags_of(names)
    known = {key.upper(): name for key, name in [*tags.items(), *((name, name) for name in tags.values())]}
    usual = ["Q4_K_M", "UD-Q4_K_M", "Q8_0", *known] if tag.upper() == "LATEST" else []
    for wanted in (tag.upper(), f"UD-{tag.upper()}", *usual):
        if wanted in known:
            return known[wanted]
    refuse_pieces(repository, (name for name in names if tag.upper() in TAG.findall(name.upper())))
    if not tags:
        raise StartupError(f"{repository} has no GGUF files; name it without {':' + tag!r}.")
    raise StartupError(f"{repository} has no single model for the tag {tag!r}; {tag_advice(repository, tags)}")


def tag_advice(repository: str, tags: Iterable[str]) -> str:
    return f"name it as {repository}:TAG, with one of {listed(sorted(tags))}."


def listed(names: list[str]) -> str:
    return ", ".join(name if name.isprintable() else shown(name) for name in names)
