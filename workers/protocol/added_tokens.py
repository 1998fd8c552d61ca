"""Added tokens that a byte-level decoder misreads, for the ingress's text and for rank 0's grammars alike.

A byte-level vocabulary writes each byte as one character, and its decoder reads an added token in the same way. But
an added token is plain text: `café` would become the bytes `caf\\xe9`, which are not UTF-8.
"""

import json

from tokenizers.pre_tokenizers import ByteLevel

# These letters stand for bytes that text does not use: those that UTF-8 forbids, and ASCII's controls but for
# tab, newline and return. So a tokenizer that adds one, as DeepSeek Coder's does, means the letter.
FORBIDDEN = [0xC0, 0xC1, *range(0xF5, 0x100)]
CONTROLS = [0x121, *(0x100 + byte for byte in range(0x20) if byte not in b"\t\n\r")]
UNUSED_BYTES = frozenset(map(chr, FORBIDDEN + CONTROLS))


def misread_tokens(tokenizer_json: str) -> dict[int, str]:
    """Return each misread token's text, by ID. A token that ordinary text is also split into must stay bytes."""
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
