"""Added tokens that a byte-level decoder misreads, for the ingress's text and for rank 0's grammars alike.

A byte-level vocabulary writes each byte as one character, and its decoder reads an added token in the same way. But
an added token is plain text: `café` would become the bytes `caf\\xe9`, which are not UTF-8.
"""

import json

from tokenizers.pre_tokenizers import ByteLevel

# These characters stand for bytes that UTF-8 never uses. DeepSeek Coder adds them as letters.
UNUSED_BYTES = frozenset(map(chr, [0xC0, 0xC1, *range(0xF5, 0x100)]))


def misread_tokens(tokenizer_json: str) -> dict[int, str]:
    """The text of each such token, by its ID. One that ordinary text is also split into must stay bytes."""
    spec = json.loads(tokenizer_json)
    if '"ByteLevel"' not in json.dumps(spec.get("decoder")):
        return {}
    alphabet = set(ByteLevel.alphabet())
    added = {token["id"]: token["content"] for token in spec.get("added_tokens", [])}
    misread = {number: text for number, text in added.items() if not text.isascii() and set(text) <= alphabet}
    if not misread:
        return {}
    merged = {"".join(pair).replace(" ", "") for pair in spec["model"].get("merges", [])}
    ordinary = (merged | alphabet - UNUSED_BYTES).intersection(spec["model"]["vocab"])
    return {number: text for number, text in misread.items() if text not in ordinary}
