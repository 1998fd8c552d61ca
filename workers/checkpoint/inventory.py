"""Which files a model was loaded from, and whether its name still leads to the same content."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from latentserve.workers.checkpoint.files import INDEX, SIDE_FILES, weight_files
from latentserve.workers.checkpoint.fingerprint import sampled, stamp, whole_digests
from latentserve.workers.checkpoint.gguf.files import part_names
from latentserve.workers.checkpoint.locate import commit_of, locate
from latentserve.workers.checkpoint.tower_files import PROCESSOR_FILES, listed_tower_files
from latentserve.workers.checkpoint.vocabulary import SOURCES
from latentserve.workers.protocol.startup import Options, StartupError
from latentserve.workers.protocol.text_files import TEXT_FILES


class Inventory:
    """Create an inventory before any of the model's files is read, and call `complete` once all have been read."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.path = locate(options, weights=False)
        self.commit = commit_of(self.path, options)
        self.files = {} if self.commit else files_of(self.path, options)  # The files of a commit cannot change.
        self.stamps = {name: stamp(path) for name, path in self.files.items()}
        self.samples: dict[str, str] = {}
        self.digests: dict[str, str] = {}

    @property
    def content(self) -> str:
        return self.commit or " ".join(self.digests.values())

    def complete(self, progress: Callable[[int], object]) -> bool:
        """Record the files' content. False if any has been touched meanwhile, since a mixture may have been read."""
        try:
            self.samples = {name: sampled(path) for name, path in self.files.items()}
            self.digests = dict(zip(self.files, whole_digests(list(self.files.values()), progress), strict=True))
            return bool(self.commit) or Inventory(self.options).stamps == self.stamps
        except (OSError, StartupError):
            return False

    def is_outdated(self) -> bool:
        """Whether the content has changed. Only touched files are read, and in full only if their samples match."""
        if self.commit and self.commit == self.options.revision:
            return False
        try:
            now = Inventory(self.options)
            if (now.commit, now.files.keys()) != (self.commit, self.files.keys()):
                return True
            touched = {name: path for name, path in now.files.items() if now.stamps[name] != self.stamps[name]}
            if any(sampled(path) != self.samples[name] for name, path in touched.items()):
                return True
            return whole_digests(list(touched.values()), bool) != [self.digests[name] for name in touched]
        except (OSError, StartupError):
            return True


def files_of(path: Path, options: Options) -> dict[str, Path]:
    """Return the files of a model that `locate` found, by names that do not depend on where the model is."""
    if not path.is_dir():
        parts = {f"part {number}": path.with_name(name) for number, name in enumerate(part_names(path.name))}
        return {name: part for name, part in parts.items() if part.is_file()}
    small = (*TEXT_FILES, *SOURCES, *SIDE_FILES, *PROCESSOR_FILES, INDEX)
    found = [file for pattern in small for file in path.glob(pattern)]
    with contextlib.suppress(StartupError):  # The loader reports it, after any fault in the config.
        found += [*weight_files(path), *listed_tower_files(path, options)]
    return {str(file).removeprefix(f"{path}/"): file for file in sorted(found) if file.is_file()}
