"""The token that ends an assistant's turn, under a checkpoint's chat template or the operator's."""

import re
from typing import Any

REPLY = "The last words of the reply"
MARKER = re.compile(r"[<\[].+[>\]]")  # Other added tokens are words or whitespace.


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
