"""Incremental detokenization, at a cost per token that does not grow with the reply."""

import codecs
from collections.abc import Mapping, Set

from tokenizers.decoders import DecodeStream

from latentserve.cluster.text.tokenizer import Tokenizer

CONTEXT = 4  # Tokens of the prompt that are enough to tell whether the reply starts with a space.
MAX_HELD = 16  # Tokens without a whole character. The stream decodes all that it holds, again for each token.


class Detokenizer:
    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: list[int],
        hidden: Set[int] = frozenset(),
        stand_ins: Mapping[int, str] | None = None,
    ) -> None:
        """`hidden` tokens have no text, unless they have another in `stand_ins`."""
        self.tokenizer = tokenizer
        self.stand_ins = stand_ins or {}
        self.hidden = hidden
        tail = tokenizer.spelled([token for token in prompt[-CONTEXT:] if token not in hidden])
        while tail and tokenizer.continues_character(tail[0]):
            del tail[0]
        decoded = tokenizer.decode(tail, False)
        data = b"".join(map(tokenizer.bytes_of, tail))
        self.stream = DecodeStream([] if decoded.endswith("\ufffd") else tail, False)  # Keeps the prompt out.
        self.held: list[int] = []
        self.skip = 0  # Characters of the prompt that are still to come out.
        _, whole_bytes = codecs.utf_8_decode(data, "replace", False)
        if whole_bytes < len(data):  # The reply completes the prompt's last character.
            self.skip = len(decoded.rstrip("\ufffd"))
            for token in tail:
                self.push(token)

    def push(self, token: int) -> str:
        """Returns the token's text, or "" while a character is incomplete."""
        if token in self.stand_ins:
            self.stream = DecodeStream([], False)
            return self.flush() + self.stand_ins[token]
        if token in self.hidden or self.tokenizer.backend.id_to_token(token) is None:
            return ""
        if token in self.tokenizer.spellings:
            return "".join(map(self.push, self.tokenizer.spellings[token]))
        self.held.append(token)
        try:
            text = self.stream.step(self.tokenizer.backend, token)
        except Exception:  # With byte fallback, a stray byte changes how the bytes before it read.
            self.stream = DecodeStream([token], False)
            return self.flush()
        if not text:
            return self._release_held() if len(self.held) > MAX_HELD else ""
        if self.tokenizer.ambiguous and "\ufffd" in text:  # The stream took an added letter for a byte.
            return self.flush()
        self.held.clear()
        return self._past_prompt(text)

    def flush(self) -> str:
        """Returns the text that was held back because the reply ended inside a character."""
        text = self.tokenizer.decode(self.held, False)
        self.held = []
        return self._past_prompt(text)

    def _past_prompt(self, text: str) -> str:
        skip = self.skip
        self.skip = max(0, skip - len(text))
        return text[skip:]

    def _release_held(self) -> str:
        """Returns the text of all but the last few held tokens, split where that does not change the decoding."""
        held = self.held
        decode = self.tokenizer.decode
        for cut in range(len(held) - CONTEXT, 0, -1):
            text = decode(held[:cut], False)
            if text + decode(held[cut:], False) == decode(held, False):
                self.stream = DecodeStream([], False)
                self.held = []
                return self._past_prompt(text) + "".join(map(self.push, held[cut:]))
        return ""
