"""A model's tokenizer, template and defaults as one value, so that an ingress can use the ones that a rank read."""

import dataclasses
import hashlib
from dataclasses import dataclass
from pathlib import Path

from latentserve.kernels.folders import creating_folder
from latentserve.workers.protocol.startup import ModelFacts

TEXT_FILES = (
    "config.json", "generation_config.json", "params.json", "tokenizer.json", "tokenizer_config.json",
    "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt", "tekken.json", "tokenizer.model",
    "chat_template.json", "chat_template.jinja", "additional_chat_templates/*.jinja",
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class TextFiles:
    facts: ModelFacts
    files: dict[str, bytes]  # By their paths in the tokenizer's folder.

    @classmethod
    def read(cls, facts: ModelFacts) -> "TextFiles":
        return cls(facts, read_text_files(Path(facts.folder)))

    @property
    def digest(self) -> str:
        """A digest that is the same on every machine, even if they downloaded different subsets of a commit."""
        content = self.facts.commit or digest_of(self.files)
        return hashlib.sha256(repr(dataclasses.replace(self.facts, folder=content)).encode()).hexdigest()[:32]

    def unpack(self, parent: Path) -> ModelFacts:
        """Write the files to a folder under `parent` that nothing will change, and return facts that name it."""
        folder = parent / digest_of(self.files)
        if not folder.exists():
            with creating_folder(folder) as written:
                for name, data in self.files.items():
                    (written / name).parent.mkdir(exist_ok=True)
                    (written / name).write_bytes(data)
        return dataclasses.replace(self.facts, folder=str(folder))


def read_text_files(folder: Path) -> dict[str, bytes]:
    paths = sorted(path for pattern in TEXT_FILES for path in folder.glob(pattern) if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def digest_of(files: dict[str, bytes]) -> str:
    digests = [(name, hashlib.sha256(data).hexdigest()) for name, data in files.items()]
    return hashlib.sha256(repr(digests).encode()).hexdigest()[:32]
