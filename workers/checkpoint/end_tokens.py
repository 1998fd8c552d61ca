"""Finds the tokens that end a reply. A fine-tune often declares its own in only one file, so every file is read."""

from pathlib import Path
from typing import Any

from latentserve.workers.checkpoint.files import read_json
from latentserve.workers.protocol.turn_end import end_of_turn


def configured_ends(*configs: dict[str, Any]) -> set[int]:
    ends = [config.get("eos_token_id") for config in configs]
    return {token for end in ends for token in (end if isinstance(end, list) else [end]) if type(token) is int}


def tokenizer_ends(tokenizer: Any, folder: Path) -> set[int]:
    """Return a tokenizer's end tokens. transformers skips special_tokens_map.json beside a newer config, so read it."""
    path = folder / "special_tokens_map.json"
    mapped = read_json(path).get("eos_token") if path.exists() else None
    names = [tokenizer.eos_token, mapped.get("content") if isinstance(mapped, dict) else mapped]
    named = {tokenizer.backend_tokenizer.token_to_id(name) for name in names if isinstance(name, str)}
    templates = tokenizer.chat_template
    templates = templates.values() if isinstance(templates, dict) else [templates]
    ends = named | {end_of_turn(tokenizer, template) for template in templates if template}
    return {token for token in ends if token is not None}
