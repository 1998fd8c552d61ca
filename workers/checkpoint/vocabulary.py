"""Kimi's and Moonlight's tokenizers are code around tiktoken. Convert them once, and keep a tokenizer.json."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from latentserve.kernels.folders import cache_folder, creating_folder
from latentserve.workers.checkpoint.files import read_json
from latentserve.workers.checkpoint.gguf.splitting import KIMI_PATTERN
from latentserve.workers.checkpoint.remembered import with_transformers
from latentserve.workers.protocol.startup import StartupError

SOURCES = ("tokenizer_config.json", "tiktoken.model", "chat_template.jinja", "tokenization*.py")
KIMI_CLASS = "tokenization_kimi.TikTokenTokenizer"
KIMI_SPECIAL_TOKENS = 256


def tokenizer_folder(folder: Path, trusted: bool) -> Path:
    config = folder / "tokenizer_config.json"
    if (folder / "tokenizer.json").exists() or not config.exists() or "auto_map" not in read_json(config):
        return folder
    is_kimi = KIMI_CLASS in str(read_json(config)["auto_map"])
    if not (is_kimi or trusted):
        raise StartupError(f"The tokenizer of {folder} is code; read it, and then allow it with --trust-remote-code.")
    files = sorted(path for pattern in SOURCES for path in folder.glob(pattern))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    if not (target := cache_folder() / f"tokenizer-{digest}").exists():
        with creating_folder(target) as written:
            with_transformers(functools.partial(convert, read_kimi if is_kimi else run_code, folder, written))
    return target


def convert(load: Callable[[Path], Any], folder: Path, target: Path) -> None:
    os.environ["TIKTOKEN_CACHE_DIR"] = ""  # Otherwise tiktoken goes on reading the first file that had this path.
    try:
        load(folder).save_pretrained(target)
    except Exception as error:  # It may be somebody else's code.
        raise StartupError(f"The tokenizer of {folder} failed to load: {' '.join(repr(error).split())}") from error


def read_kimi(folder: Path) -> Any:
    """Build Kimi's tokenizer from its data files. Its code adds only the pattern and the reserved tokens' names."""
    config = read_json(folder / "tokenizer_config.json")
    names = {int(number): token["content"] for number, token in config.get("added_tokens_decoder", {}).items()}
    first = len((folder / "tiktoken.model").read_bytes().strip().splitlines())
    numbers = range(first, max(first + KIMI_SPECIAL_TOKENS, max(names, default=0) + 1))
    special = {names.get(number, f"<|reserved_token_{number}|>"): number for number in numbers}
    template = folder / "chat_template.jinja"
    return from_tiktoken(
        folder,
        KIMI_PATTERN,
        special,
        bos_token="[BOS]",
        eos_token=token_text(config.get("eos_token", "[EOS]")),
        chat_template=template.read_text(encoding="utf-8") if template.exists() else config.get("chat_template"),
    )


def token_text(token: str | dict[str, Any]) -> str:
    return token if isinstance(token, str) else str(token["content"])


def run_code(folder: Path) -> Any:
    from transformers import AutoTokenizer, PretrainedConfig
    from transformers.convert_slow_tokenizer import bytes_to_unicode
    from transformers.models.gpt2 import tokenization_gpt2

    tokenization_gpt2.bytes_to_unicode = bytes_to_unicode  # Code written for transformers 4 looks for it there.
    # With a config given, the checkpoint's other code is not run.
    own = AutoTokenizer.from_pretrained(folder, config=PretrainedConfig(), trust_remote_code=True)
    named = {name: getattr(own, name) for name in ("bos_token", "eos_token", "chat_template")}
    return from_tiktoken(folder, own.pat_str, own.special_tokens, **named)


def from_tiktoken(folder: Path, pattern: str, special: dict[str, int], **named: Any) -> Any:
    from transformers import PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter

    in_order = sorted(special, key=special.__getitem__)
    backend = TikTokenConverter(str(folder / "tiktoken.model"), pattern, extra_special_tokens=in_order).converted()
    if any(backend.token_to_id(name) != number for name, number in special.items()):
        raise ValueError("its special tokens do not follow the others")
    return PreTrainedTokenizerFast(tokenizer_object=backend, **named)
