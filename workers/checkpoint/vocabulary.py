"""Kimi's and Moonlight's tokenizers are code around tiktoken. Run it once, and keep the result as a tokenizer.json."""

import functools
import hashlib
from pathlib import Path

from latentserve.kernels.folders import cache_folder, creating_folder
from latentserve.workers.checkpoint.files import read_json
from latentserve.workers.checkpoint.remembered import with_transformers
from latentserve.workers.protocol.startup import StartupError

SOURCES = ("tokenizer_config.json", "tiktoken.model", "chat_template.jinja", "tokenization*.py")


def tokenizer_folder(folder: Path, trusted: bool) -> Path:
    config = folder / "tokenizer_config.json"
    if (folder / "tokenizer.json").exists() or not config.exists() or "auto_map" not in read_json(config):
        return folder
    if not trusted:
        raise StartupError(f"The tokenizer of {folder} is code; read it, and then allow it with --trust-remote-code.")
    files = sorted(path for pattern in SOURCES for path in folder.glob(pattern))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]
    if not (target := cache_folder() / f"tokenizer-{digest}").exists():
        with creating_folder(target) as written:
            with_transformers(functools.partial(try_to_convert, folder, written))
    return target


def try_to_convert(folder: Path, target: Path) -> None:
    try:
        convert(folder, target)
    except Exception as error:  # It is somebody else's code.
        raise StartupError(f"The tokenizer code of {folder} failed: {' '.join(repr(error).split())}") from error


def convert(folder: Path, target: Path) -> None:
    from transformers import AutoTokenizer, PretrainedConfig, PreTrainedTokenizerFast
    from transformers.convert_slow_tokenizer import TikTokenConverter, bytes_to_unicode
    from transformers.models.gpt2 import tokenization_gpt2

    tokenization_gpt2.bytes_to_unicode = bytes_to_unicode  # Code written for transformers 4 looks for it there.
    # With a config given, the checkpoint's other code is not run.
    own = AutoTokenizer.from_pretrained(folder, config=PretrainedConfig(), trust_remote_code=True)
    special = sorted(own.special_tokens, key=own.special_tokens.get)
    backend = TikTokenConverter(str(folder / "tiktoken.model"), own.pat_str, extra_special_tokens=special).converted()
    if any(backend.token_to_id(name) != number for name, number in own.special_tokens.items()):
        raise ValueError("its special tokens do not follow the others")
    named = {name: getattr(own, name) for name in ("bos_token", "eos_token", "chat_template")}
    PreTrainedTokenizerFast(tokenizer_object=backend, **named).save_pretrained(target)
