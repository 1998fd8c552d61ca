"""Log-probabilities in the two shapes that OpenAI gives them, and in vLLM's for a prompt."""

from collections.abc import Callable, Iterator, Sequence

from latentserve.cluster.api.chat.requests import GenerationRequest
from latentserve.cluster.ingress.choice import Choice
from latentserve.cluster.parameters import MAX_LOGPROBS, Json
from latentserve.cluster.settings import Settings
from latentserve.cluster.text.detokenizer import Detokenizer
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.protocol.messages import Logprob

TokenName = Callable[[Tokenizer, int], str]


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """Returns the token's text, or its escaped bytes if it is a partial character, since these texts are dict keys."""
    data = tokenizer.bytes_of(token)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def token_number(tokenizer: Tokenizer, token: int) -> str:
    return f"token_id:{token}"


def token_name(request: GenerationRequest, settings: Settings) -> TokenName:
    """Returns the function that names the tokens in this request's logprobs."""
    asked = request.return_tokens_as_token_ids
    return token_number if (settings.return_tokens_as_token_ids if asked is None else asked) else token_text


def chat_logprobs(
    tokenizer: Tokenizer,
    tokens: list[int],
    scores: list[Logprob],
    count: int = MAX_LOGPROBS,
    name: TokenName = token_text,
) -> Iterator[Json]:
    def entry(token: int, logprob: float) -> Json:
        return {"token": name(tokenizer, token), "logprob": logprob, "bytes": list(tokenizer.bytes_of(token))}

    return (
        entry(token, score.logprob) | {"top_logprobs": [entry(*other) for other in score.likeliest[:count]]}
        for token, score in zip(tokens, scores, strict=True)
    )


def prompt_logprobs(tokenizer: Tokenizer, choice: Choice, count: int) -> Iterator[Json | None]:
    """Yields None for the first prompt token, and then the others' logprobs."""
    yield None
    yield from ranked_logprobs(tokenizer, choice.submit.prompt[1:], choice.opening.scores, count)


def ranked_logprobs(
    tokenizer: Tokenizer, tokens: list[int], scores: list[Logprob], count: int, are_named: bool = False
) -> Iterator[Json]:
    """Yields each token's logprob and the top logprobs, keyed by token ID. Tokens that a request named have no rank."""

    def entry(token: int, logprob: float, rank: int | None) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": tokenizer.bytes_of(token).decode(errors="replace")}

    for token, score in zip(tokens, scores, strict=True):
        ranked = enumerate(score.likeliest[:count], 1)
        others = {str(other): entry(other, logprob, None if are_named else rank) for rank, (other, logprob) in ranked}
        own = {str(token): entry(token, score.logprob, score.rank)}
        yield own | others | (own if are_named else {})


class TextLogprobs:
    """Writes the logprobs of one choice of a text completion. Offsets count from the start of its text."""

    def __init__(self, tokenizer: Tokenizer, name: TokenName, context: list[int], count: int, offset: int = 0) -> None:
        self.tokenizer = tokenizer
        self.name = name
        self.count = count  # The number of top logprobs for each token.
        self.offset = offset
        self.detokenizer = Detokenizer(tokenizer, context)

    def write(self, tokens: list[int], scores: Sequence[Logprob | None]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(max(0, self.offset))
            self.offset += len(self.detokenizer.push(token))
        return {
            "tokens": [self.name(self.tokenizer, token) for token in tokens],
            "token_logprobs": [score and score.logprob for score in scores],
            "top_logprobs": [score and self._top(token, score) for token, score in zip(tokens, scores, strict=True)],
            "text_offset": offsets,
        }

    def _top(self, token: int, score: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for other, logprob in [*score.likeliest[: self.count], (token, score.logprob)]:
            top.setdefault(self.name(self.tokenizer, other), logprob)
        return top
