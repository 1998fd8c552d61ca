"""Text from tokens as they come, at a cost that does not grow with the reply."""

import codecs
from collections.abc import Set

from tokenizers.decoders import DecodeStream

from latentserve.cluster.text.tokenizer import Tokenizer

CONTEXT = 4  # Tokens of the prompt that are enough to tell whether the reply starts with a space.
MAX_HELD = 16  # Tokens without a whole character. The stream decodes all that it holds, again for each token.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], hidden: Set[int] = frozenset()) -> None:
        self.tokenizer, self.hidden = tokenizer, hidden
        tail = [token for token in prompt[-CONTEXT:] if token not in hidden]
        while tail and b"\x80" <= tokenizer.bytes_of(tail[0]) < b"\xc0":  # The middle of a character.
            del tail[0]
        spelled, data = tokenizer.decode(tail, False), b"".join(map(tokenizer.bytes_of, tail))
        self.stream = DecodeStream([] if spelled.endswith("\ufffd") else tail, False)  # Or the prompt would leak.
        self.held: list[int] = []
        self.skip = 0  # Characters of the prompt that are still to come out.
        if codecs.utf_8_decode(data, "replace", False)[1] < len(data):  # The reply completes the prompt's last one.
            self.skip = len(spelled.rstrip("\ufffd"))
            for token in tail:
                self.push(token)

    def push(self, token: int) -> str:
        """Empty while a character is incomplete."""
        if token in self.hidden or self.tokenizer.backend.id_to_token(token) is None:
            return ""
        self.held.append(token)
        try:
            text = self.stream.step(self.tokenizer.backend, token)
        except Exception:  # With byte fallback, a stray byte changes how the bytes before it read.
            self.stream = DecodeStream([token], False)
            return self.flush()
        if not text:
            return self._let_go() if len(self.held) > MAX_HELD else ""
        self.held.clear()
        return self._new(text)

    def flush(self) -> str:
        """What was held back when the reply ended inside a character."""
        held, self.held = self.held, []
        return self._new(self.tokenizer.decode(held, False))

    def _new(self, text: str) -> str:
        skipped, self.skip = self.skip, max(0, self.skip - len(text))
        return text[skipped:]

    def _let_go(self) -> str:
        """Send all but the last few tokens, cutting where the text is the same for it."""
        held, decode = self.held, self.tokenizer.decode
        for cut in range(len(held) - CONTEXT, 0, -1):
            if (text := decode(held[:cut], False)) + decode(held[cut:], False) == decode(held, False):
                self.stream, self.held = DecodeStream([], False), []
                return self._new(text) + "".join(map(self.push, held[cut:]))
        return ""
