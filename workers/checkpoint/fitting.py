"""One tokenizer.json that says all that transformers would read, and has no token for which the model has no row.

The ingress, rank 0's grammars and the check of a draft model all read that file, so they agree on every token.
"""

import hashlib
import json
from pathlib import Path
from typing import Any

from latentserve.kernels.folders import cache_folder, creating_folder
from latentserve.workers.checkpoint.files import read_json
from latentserve.workers.protocol.startup import StartupError

OLDER_FILES = ("vocab.json", "tokenizer.model", "tekken.json")  # transformers makes a tokenizer of any of these.


def load_tokenizer(folder: Path) -> Any:
    """Load the folder's tokenizer with transformers, or return None if it has none. The engine can run without one."""
    import transformers

    try:
        if (folder / "tokenizer.json").exists():
            # Not AutoTokenizer: DeepSeek's config names a Llama class, which would rebuild it and lose its spaces.
            tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
        elif any((folder / name).exists() for name in OLDER_FILES):
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        else:
            return None
    except Exception as error:  # tokenizers raises plain Exception.
        raise StartupError(f"The tokenizer in {folder} cannot be read: {' '.join(str(error).split())}") from error
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    if not tokenizer.chat_template and (folder / "chat_template.json").exists():  # A processor saves it there.
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer


def fitted_files(tokenizer: Any, folder: Path, rows: int) -> dict[str, str]:
    """Return the files of the tokenizer as fitted to an embedding of `rows` rows, or none if it fits as it is."""
    if is_fitted(tokenizer, folder, rows):
        return {}
    contents = {
        "tokenizer.json": within(json.loads(tokenizer.backend_tokenizer.to_str()), rows),
        "tokenizer_config.json": config_of(tokenizer, folder, rows),
    }
    if (folder / "config.json").exists():  # The choice of a prompt format reads it.
        contents["config.json"] = read_json(folder / "config.json")
    return {name: json.dumps(content) for name, content in contents.items()}


def fitted_folder(files: dict[str, str]) -> Path:
    target = cache_folder() / f"tokenizer-{hashlib.sha256(''.join(files.values()).encode()).hexdigest()[:16]}"
    if not target.exists():
        with creating_folder(target) as written:
            for name, text in files.items():
                (written / name).write_text(text)
    return target


def is_fitted(tokenizer: Any, folder: Path, rows: int) -> bool:
    if not (folder / "tokenizer.json").exists() or (folder / "chat_template.json").exists():
        return False
    spec = read_json(folder / "tokenizer.json")
    stored = {token["id"]: (token["content"], token["special"]) for token in spec.get("added_tokens", [])}
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    is_complete = stored == {number: (token.content, token.special) for number, token in added.items()}
    has_rows = max([len(spec["model"]["vocab"]) - 1, *added]) < rows
    return is_complete and has_rows and not spec.get("padding") and not spec.get("truncation")


def within(spec: dict[str, Any], rows: int) -> dict[str, Any]:
    """Drop the tokens that have no embedding row, so that their text is spelled with tokens that the model knows."""
    spec["added_tokens"] = [token for token in spec["added_tokens"] if token["id"] < rows]
    model = spec["model"]
    if model["type"] == "BPE" and len(model["vocab"]) > rows:
        model["vocab"] = kept = {text: number for text, number in model["vocab"].items() if number < rows}
        model["merges"] = [pair for pair in model["merges"] if all(text in kept for text in (*pair, "".join(pair)))]
    return spec


def config_of(tokenizer: Any, folder: Path, rows: int) -> dict[str, Any]:
    """Build a tokenizer config without the dropped tokens, which transformers would otherwise add again."""
    named = tokenizer.special_tokens_map
    config = {role: text for role, text in named.items() if tokenizer.convert_tokens_to_ids(text) < rows}
    path = folder / "tokenizer_config.json"
    config["add_bos_token"] = path.exists() and bool(read_json(path).get("add_bos_token"))
    config["chat_template"] = templates = tokenizer.chat_template
    if isinstance(templates, dict):
        config["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    return config
