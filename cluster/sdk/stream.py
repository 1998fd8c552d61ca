"""One logical request over several passes. It keeps its last edit, because the server cannot recompute that."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from torch import Tensor

from latentserve.cluster.client import ClientError
from latentserve.cluster.sdk.tensors import Tensors, integers

RESTORES = 3  # How often one pass may upload a lost edit again.
FORMS = (
    "response_format", "structured_outputs", "guided_json", "guided_regex", "guided_choice", "guided_grammar",
    "json_schema", "regex", "ebnf", "grammar", "format",
)  # fmt: skip
COUNTS = (
    "max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "min_tokens", "min_new_tokens",
)  # fmt: skip


class TokenEvent(NamedTuple):
    token_id: int
    text: str


@dataclass(frozen=True, slots=True)
class StreamPerfMetrics:
    """The timings of one pass, in seconds and in tokens per second."""

    duration: float
    input_tokens: int
    output_tokens: int
    input_tput: float
    output_tput: float
    ttft: float
    tpot: list[float]


PostCompletion = Callable[[list[int], dict[str, Any], str], Iterable[TokenEvent]]
Edit = Callable[[Tensor, list[int]], tuple[Tensor, Iterable[int]]]


class Stream:
    def __init__(self, cache: Tensors, prompt: Iterable[int], salt: str, post: PostCompletion | None) -> None:
        self._cache, self._salt, self._post = cache, salt, post or self._post_over_http
        self._id, self._tokens = secrets.token_hex(12), integers(prompt, "prompt_token_ids")
        self._suffix: list[int] = []
        self._seen = len(self._tokens)  # The number of tokens that there would be with no edit.
        self._output: list[TokenEvent] = []
        self._edit: Tensor | None = None
        self._done = False

    def generate(self, sampling_params: Mapping[str, Any], suffix_tokens: Iterable[int] = ()) -> StreamPerfMetrics:
        """Runs one pass of generation. `sampling_params` holds fields of /v1/completions."""
        fields = {name: value for name, value in sampling_params.items() if value is not None}
        if fields.get("n", 1) != 1 or fields.get("echo"):
            raise ClientError("A stream has one choice, and no echo.")
        added, before = integers(suffix_tokens, "suffix_tokens"), (self._tokens, self._suffix, self._seen)
        self._tokens, self._suffix, self._done = self._tokens + self._suffix + added, [], False
        self._seen += len(added)
        if isinstance(seed := fields.get("seed"), int) and (dropped := self._seen - len(self._tokens)):
            fields["seed"] = (seed + dropped) % 2**63  # Draws depend on positions, and an edit reuses those.
        given, start, times = len(self._tokens), time.perf_counter(), list[float]()
        try:
            for event in self._events(fields):
                if not times and not added and self._output and self._post == self._post_over_http:
                    # The last pass may have ended inside a character, which this one spells whole.
                    self._output[-1] = self._output[-1]._replace(text=self._output[-1].text.removesuffix("\ufffd"))
                self._tokens.append(event.token_id)
                self._output.append(event)
                self._seen += 1
                times.append(time.perf_counter())
        except BaseException:
            if not times:
                self._tokens, self._suffix, self._seen = before
            raise
        if self._post != self._post_over_http:  # A custom poster's events have no finish reason.
            self._done = len(times) != fields.get("max_completion_tokens", fields.get("max_tokens"))
        duration, gaps = time.perf_counter() - start, [later - earlier for earlier, later in pairwise(times)]
        ttft = times[0] - start if times else duration
        rate = len(gaps) / sum(gaps) if gaps else 0.0
        return StreamPerfMetrics(duration, given, len(times), given / ttft, rate, ttft, gaps)

    def retrieve_kv(self, timeout: float = 30.0, poll_interval: float = 0.2) -> Tensor:
        """Returns the KV cache of the stream's cached prefix. It waits only while nothing is cached."""
        deadline = time.monotonic() + timeout
        while True:
            kv, edited = self._cache.retrieve(self._tokens, self._salt), self._edit
            if edited is not None and (kv is None or kv.shape[2] < edited.shape[2]):
                return edited.clone()
            if kv is not None:
                return kv
            if time.monotonic() + poll_interval > deadline:
                raise ClientError("Nothing of this stream is cached, or its start is no longer.", "cache_missing")
            time.sleep(poll_interval)

    def update_kv(self, kv: Tensor, tokens: Iterable[int]) -> None:
        """Replace the stream's tokens and their cache."""
        tokens = integers(tokens, "tokens")
        self._salt = self._cache.store(kv, tokens)
        self._edit, self._tokens, self._suffix, self._done = kv.detach().to("cpu", copy=True), tokens, [], False

    def modify_kv(self, fn: Edit, timeout: float = 30.0, poll_interval: float = 0.2) -> None:
        """Edits the cached tokens. The uncached tokens after them are prefilled in the next pass."""
        kv = self.retrieve_kv(timeout, poll_interval)
        tail = self._tokens[kv.shape[2] :] + self._suffix
        self.update_kv(*fn(kv, self._tokens[: kv.shape[2]]))
        self._suffix = tail

    def output_text(self) -> str:
        return "".join(event.text for event in self._output)

    def output_tokens(self) -> list[int]:
        return [event.token_id for event in self._output]

    def decoded_tokens(self) -> int:
        return len(self._output)

    def suffix_tokens(self) -> list[int]:
        return list(self._suffix)

    def stream_id(self) -> str:
        return self._id

    def is_done(self) -> bool:
        return self._done

    def _events(self, fields: dict[str, Any]) -> Iterator[TokenEvent]:
        """Yields a pass's tokens. If the server has lost the edited cache, this uploads it again and continues."""
        given = len(self._tokens)
        for restores in range(RESTORES + 1):
            made = len(self._tokens) - given
            left = {name: max(0, fields[name] - made) for name in COUNTS if made and name in fields}
            try:
                yield from self._post(list(self._tokens), fields | left, self._salt)
                return
            except Exception as error:
                code = getattr(error, "code", None)
                inside_form = len(self._tokens) > given and any(name in fields for name in FORMS)
                if code != "cache_missing" or self._edit is None or inside_form or restores == RESTORES:
                    raise ClientError(str(error), code) from error
            self._salt = self._cache.store(self._edit, self._tokens[: self._edit.shape[2]])

    def _post_over_http(self, tokens: list[int], fields: dict[str, Any], salt: str) -> Iterator[TokenEvent]:
        body = self._cache.chosen | fields | {"prompt": tokens, "cache_salt": salt, "return_token_ids": True}
        for event in self._cache.client.events("/completions", body):
            for choice in event["choices"]:
                ids, self._done = choice["token_ids"], choice["finish_reason"] == "stop"
                yield from map(TokenEvent, ids, [""] * (len(ids) - 1) + [choice["text"]])
