"""The tokens that end a reply. A fine-tune often states its own in one place alone, so every place counts."""

import re
from pathlib import Path
from typing import Any

from latentserve.workers.checkpoint.files import read_json

REPLY = "The last words of the reply"
MARKER = re.compile(r"[<\[].+[>\]]")  # Other added tokens are words or whitespace.


def configured_ends(*configs: dict[str, Any]) -> set[int]:
    ends = [config.get("eos_token_id") for config in configs]
    return {token for end in ends for token in (end if isinstance(end, list) else [end]) if type(token) is int}


def tokenizer_ends(tokenizer: Any, folder: Path) -> set[int]:
    """`tokenizer` is transformers'. It skips special_tokens_map.json beside a newer config, so that is read here."""
    path = folder / "special_tokens_map.json"
    mapped = read_json(path).get("eos_token") if path.exists() else None
    names = [tokenizer.eos_token, mapped.get("content") if isinstance(mapped, dict) else mapped]
    named = {tokenizer.backend_tokenizer.token_to_id(name) for name in names if isinstance(name, str)}
    templates = tokenizer.chat_template
    templates = templates.values() if isinstance(templates, dict) else [templates]
    ends = named | {end_of_turn(tokenizer, template) for template in templates if template}
    return {token for token in ends if token is not None}


def end_of_turn(tokenizer: Any, template: str) -> int | None:
    """The token that a chat template writes after an assistant's text, which is what the model was trained to write."""
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": REPLY}]
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    except Exception:  # A template is a program, and may raise anything.
        return None
    if REPLY not in text:
        return None
    added = tokenizer.backend_tokenizer.get_added_tokens_decoder()
    after = tokenizer.backend_tokenizer.encode(text.rpartition(REPLY)[2], add_special_tokens=False).ids
    markers = [token for token in after if token in added and MARKER.fullmatch(added[token].content)]
    # A tag such as </answer> may come first. It is part of the reply, and so it is not marked special.
    return next((token for token in markers if added[token].special), markers[-1] if markers else None)
