"""Reads a LoRA adapter's files from a folder or the hub. Ranks are sent these bytes, and never open that folder."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from latentserve.workers.checkpoint.adapter_config import CONFIG, read_config
from latentserve.workers.checkpoint.files import read_json
from latentserve.workers.checkpoint.hub import refusal
from latentserve.workers.checkpoint.hub_outages import retried
from latentserve.workers.protocol.startup import AdapterError

WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATE, TOKENIZER_CONFIG = "chat_template.jinja", "tokenizer_config.json"
FUSED_EXPERTS = r".*\.gate_up_proj"  # peft doubles the rank for this pattern, and a slot has room for that.
PEFT_RANK = 8  # peft's default.


class AdapterFacts(NamedTuple):
    base: str | None  # The model that it was trained on, and that model's revision.
    revision: str | None
    rank: int  # The --max-lora-rank that it needs.


@dataclass(frozen=True)
class AdapterFiles:
    contents: dict[str, bytes]  # By the file's name.

    @classmethod
    def read(cls, folder: Path) -> "AdapterFiles":
        if not (folder / CONFIG).is_file():
            raise AdapterError(f"{folder} has no {CONFIG}; name the folder that peft's save_pretrained() wrote.")
        read_config(folder)
        weights = next((name for name in WEIGHTS if (folder / name).is_file()), None)
        if not weights:
            raise AdapterError(f"{folder} has no {WEIGHTS[0]}.")
        try:
            return cls({name: (folder / name).read_bytes() for name in (CONFIG, weights)})
        except OSError as error:
            raise AdapterError(f"{error.filename} cannot be read ({error.strerror}).") from error

    @cached_property
    def digest(self) -> str:
        parts = b"".join(hashlib.sha256(content).digest() for _, content in sorted(self.contents.items()))
        return hashlib.sha256(parts).hexdigest()

    def write(self, folder: Path) -> None:
        for name, content in self.contents.items():
            (folder / name).write_bytes(content)


def locate_adapter(path: str, revision: str | None, token: str | None) -> tuple[Path, str | None]:
    """Return the adapter's folder, and its commit if it came from the hub."""
    try:
        folder = Path(path).expanduser()
        if folder.is_dir():
            return folder.absolute(), None
        if folder.exists():
            raise AdapterError(f"{path} is a file; name the folder of {CONFIG} and {WEIGHTS[0]}.")
    except (OSError, RuntimeError) as error:  # The second is for an unknown user's home.
        raise AdapterError(f"The adapter's folder cannot be opened ({str(error)[:300]}).") from error
    if path.startswith(("/", ".", "~")) or path.count("/") != 1:
        raise AdapterError(f"There is no folder {path}, and a hub ID has the form owner/name.")
    folder = download(path, revision, token)
    return folder, folder.name


def download(repository: str, revision: str | None, token: str | None) -> Path:
    def fetch(name: str, revision: str | None, is_optional: bool = True) -> Path | None:
        try:
            return Path(retried(lambda: hf_hub_download(repository, name, revision=revision, token=token)))
        except Exception as error:  # The hub client passes on the errors of its HTTP library, too.
            if is_optional and isinstance(error, EntryNotFoundError):
                return None
            raise AdapterError(str(refusal(repository, error))) from error

    config = fetch(CONFIG, revision, is_optional=False)
    assert config
    folder = config.parent
    any(fetch(name, folder.name) for name in WEIGHTS)
    any(fetch(name, folder.name) for name in (TEMPLATE, TOKENIZER_CONFIG))
    return folder


def describe_adapter(folder: Path) -> AdapterFacts:
    config = read_config(folder)
    patterns = config.get("rank_pattern")
    by_pattern = dict(patterns) if isinstance(patterns, dict) else {}
    if config.get("target_parameters") and isinstance(doubled := by_pattern.get(FUSED_EXPERTS), int):
        by_pattern[FUSED_EXPERTS] = -(-doubled // 2)
    ranks = [config.get("r"), *by_pattern.values()]
    rank = max((rank for rank in ranks if isinstance(rank, int) and rank > 0), default=PEFT_RANK)
    base, revision = (str(config.get(key) or "") or None for key in ("base_model_name_or_path", "revision"))
    return AdapterFacts(base, revision, rank)


def saved_template(folder: Path) -> str | None:
    """The chat template that was saved beside an adapter. transformers used to put it in the tokenizer's config."""
    if (folder / TEMPLATE).is_file():
        return (folder / TEMPLATE).read_text(encoding="utf-8-sig", errors="replace")
    saved = read_json(folder / TOKENIZER_CONFIG).get("chat_template") if (folder / TOKENIZER_CONFIG).is_file() else None
    return saved if isinstance(saved, str) else None  # A list of named templates is the base's own.
