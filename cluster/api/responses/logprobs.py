"""The log-probabilities of a message's text, picked from those of the whole reply."""

import dataclasses

from latentserve.cluster.api.chat.logprobs import chat_logprobs
from latentserve.cluster.ingress.choice import Choice
from latentserve.cluster.ingress.outputs import CUT_SHORT, Delta
from latentserve.cluster.parameters import MAX_LOGPROBS, Json
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.protocol.messages import Finish, Logprob, Output


class TextScores:
    """Finds the logprobs of a message's text. Deltas do not map text to tokens, so a second parser replays them."""

    def __init__(self, tokenizer: Tokenizer, choice: Choice) -> None:
        self.tokenizer = tokenizer
        # The tokens that a reasoning budget forced are already among those that this parser gets.
        self.parser = Choice(choice.submit, tokenizer, dataclasses.replace(choice.options, reasoning_budget=None))
        self.tokens: list[int] = []  # The tokens for which the parser has produced nothing yet.
        self.scores: list[Logprob] = []
        self.in_text = False

    def take(self, delta: Delta) -> list[Json]:
        entries = []
        for place, (token, score) in enumerate(zip(delta.tokens, delta.scores, strict=True)):
            finish = finish_of(delta) if place + 1 == len(delta.tokens) else None
            entries += self._push(token, score, finish)
        return entries

    def _push(self, token: int, score: Logprob, finish: Finish | None) -> list[Json]:
        parsed = Delta(0)
        self.parser.read(Output(self.parser.submit.key, 0, [token], finish), parsed)
        if finish != "stop" or self.parser.options.keep_stop:
            self.tokens.append(token)
            self.scores.append(score)
        if not (parsed.text or parsed.reasoning or parsed.calls):
            return []
        entries = []
        if parsed.text:
            start = 0 if self.in_text else self._first_of(parsed.text)
            entries = list(chat_logprobs(self.tokenizer, self.tokens[start:], self.scores[start:], MAX_LOGPROBS))
        self.in_text = bool(parsed.text) and not parsed.calls
        self.tokens = []
        self.scores = []
        return entries

    def _first_of(self, text: str) -> int:
        """Returns the index of the token that `text` begins in. Earlier tokens are markers and white space."""
        pieces = [self.tokenizer.bytes_of(token) for token in self.tokens]
        offset = b"".join(pieces).rfind(text.encode())
        for place, piece in enumerate(pieces):
            offset -= len(piece)
            if offset < 0:
                return place
        return 0


def finish_of(delta: Delta) -> Finish | None:
    """Returns the finish reason that the engine gave. The engine knows nothing of stop strings."""
    if delta.finish is None or delta.stop_string:
        return None
    return "length" if delta.finish in CUT_SHORT else "stop"
