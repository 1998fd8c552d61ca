"""Text from tokens as they come, at a cost that does not grow with the reply."""

from tokenizers.decoders import DecodeStream

from latentserve.cluster.text.tokenizer import Tokenizer

CONTEXT = 4  # Tokens of the prompt that are enough to tell whether the reply starts with a space.


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: list[int], skip_special: bool = True) -> None:
        self.tokenizer, self.skip_special = tokenizer, skip_special
        tail = prompt[-CONTEXT:]
        whole = not tokenizer.decode(tail, skip_special).endswith("\ufffd")  # Else the prompt would leak into the text.
        self.stream = DecodeStream(tail if whole else [], skip_special)
        self.held: list[int] = []

    def push(self, token: int) -> str:
        """Empty while a character is incomplete."""
        self.held.append(token)
        text: str | None = self.stream.step(self.tokenizer.backend, token)
        if text:
            self.held.clear()
        return text or ""

    def flush(self) -> str:
        """What was held back when the reply ended inside a character."""
        held, self.held = self.held, []
        return self.tokenizer.decode(held, self.skip_special)
