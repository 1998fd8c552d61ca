"""Text from tokens as they come, at a cost that does not grow with the reply."""

from collections.abc import Set

from tokenizers.decoders import DecodeStream

from latentserve.cluster.text.tokenizer import Tokenizer

CONTEXT = 4  # Tokens of the prompt that are enough to tell whether the reply starts with a space.
MAX_HELD = 16  # Tokens without a whole character. The stream decodes all that it holds, again for each token.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], hidden: Set[int] = frozenset()) -> None:
        self.tokenizer, self.hidden = tokenizer, hidden
        tail = [token for token in prompt[-CONTEXT:] if token not in hidden]
        whole = not tokenizer.decode(tail, False).endswith("\ufffd")  # Else the prompt would leak into the text.
        self.stream = DecodeStream(tail if whole else [], False)
        self.held: list[int] = []

    def push(self, token: int) -> str:
        """Empty while a character is incomplete."""
        if token in self.hidden or self.tokenizer.backend.id_to_token(token) is None:
            return ""
        self.held.append(token)
        if text := self.stream.step(self.tokenizer.backend, token):
            self.held.clear()
        return str(text) if text else self._let_go() if len(self.held) > MAX_HELD else ""

    def flush(self) -> str:
        """What was held back when the reply ended inside a character."""
        held, self.held = self.held, []
        return self.tokenizer.decode(held, False)

    def _let_go(self) -> str:
        """Send all but the last few tokens, cutting where the text is the same for it."""
        held, decode = self.held, self.tokenizer.decode
        for cut in range(len(held) - CONTEXT, 0, -1):
            if (text := decode(held[:cut], False)) + decode(held[cut:], False) == decode(held, False):
                self.stream, self.held = DecodeStream([], False), []
                return text + "".join(map(self.push, held[cut:]))
        return ""
