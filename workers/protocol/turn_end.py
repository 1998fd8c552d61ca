"""The token that ends an assistant's turn, under a checkpoint's chat template or the operator's."""

import re
from typing import Any

QUESTION = "The words of the user"
REPLY = "The last words of the reply"
MARKER = re.compile(r"[<\[].+[>\]]")  # Other added tokens are words or whitespace.


def end_of_turn(tokenizer: Any, template: str) -> int | None:
    """The token that a chat template writes after an assistant's text, which is what the model was trained to write."""
    messages = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": REPLY}]
    at_end = markers_after_reply(tokenizer, template, messages)
    before_next_turn = markers_after_reply(tokenizer, template, [*messages, messages[0]])
    # Some templates close the whole conversation with a further token, which no turn ends with.
    markers = [token for token in at_end if token in before_next_turn] or at_end
    # Kimi K3 closes several tags with the same tokens before it ends the turn.
    markers = [token for token in markers if markers.count(token) == 1] or markers
    # A tag such as </answer> may come first. It is part of the reply, and so it is not marked special.
    added = tokenizer.added_tokens_decoder
    return next((token for token in markers if added[token].special), markers[-1] if markers else None)


def markers_after_reply(tokenizer: Any, template: str, messages: list[dict[str, str]]) -> list[int]:
    try:
        text = tokenizer.apply_chat_template(messages, chat_template=template, tokenize=False)
    except Exception:  # A template is a program, and may raise anything.
        return []
    if REPLY not in text:
        return []
    after = text.rpartition(REPLY)[2].partition(QUESTION)[0]
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer.backend_tokenizer.encode(after, add_special_tokens=False).ids
    return [token for token in tokens if token in added and MARKER.fullmatch(added[token].content)]
