"""What `LLM` returns, in vLLM's shapes."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None  # For each token, its own and the likeliest, by their IDs.
    finish_reason: str | None = None
    stop_reason: int | str | None = None  # The stop string or the stop token, if one of the request's ended the reply.
    routed_experts: Any = None  # With `enable_return_routed_experts`, an array [tokens - 1, layers, chosen].
    # `chat` takes these two out of the text, as the server does.
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, Logprob] | None] | None = None
    num_cached_tokens: int = 0
    finished: bool = True
