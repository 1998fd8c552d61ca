"""The one generation path: a prompt's tokens and parameters in, pieces of text out."""

import secrets
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field

from latentserve.cluster.errors import ApiError
from latentserve.cluster.link import Link
from latentserve.cluster.parameters import Parameters
from latentserve.cluster.settings import Settings
from latentserve.cluster.text.detokenizer import Detokenizer
from latentserve.cluster.text.markers import Scanner
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.messages import Key, Mailbox, ModelFacts, Output, Sampling, Submit

KEEP_ALIVE_SECONDS = 5.0


@dataclass(slots=True)
class Delta:
    """What one choice has added."""

    index: int
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    finish: str | None = None

    def add(self, other: "Delta") -> None:
        self.text += other.text
        self.tokens += other.tokens
        self.finish = other.finish


class Choice:
    def __init__(self, submit: Submit, tokenizer: Tokenizer, stops: list[str]) -> None:
        self.submit, self.generated, self.finished = submit, 0, False
        self.detokenizer, self.stops = Detokenizer(tokenizer, submit.prompt), Scanner(stops)

    def read(self, output: Output, delta: Delta) -> None:
        for place, token in enumerate(output.tokens, 1):
            self.generated += 1
            delta.tokens.append(token)
            if output.finish != "stop" or place < len(output.tokens):  # The token that ends a reply is not its text.
                self._write(self.detokenizer.push(token), delta)
            if self.finished:
                return
        if output.finish:
            self._write(self.detokenizer.flush(), delta)
            delta.text += self.stops.flush()
            delta.finish, self.finished = delta.finish or output.finish, True

    def _write(self, text: str, delta: Delta) -> None:
        text, stop, _ = self.stops.push(text)
        delta.text += text
        if stop:
            delta.finish, self.finished = "stop", True


class Reply:
    def __init__(self, link: Link, choices: list[Choice]) -> None:
        self.link, self.choices = link, choices

    @property
    def usage(self) -> dict[str, int]:
        prompt, generated = len(self.choices[0].submit.prompt), sum(choice.generated for choice in self.choices)
        return {"prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated}

    async def steps(self) -> AsyncGenerator[list[Delta]]:
        """Generate for as long as this is read. An empty list means that a while has passed in silence."""
        sink: Mailbox[Output] = Mailbox()
        try:
            for choice in self.choices:
                self.link.submit(choice.submit, sink)
            while not all(choice.finished for choice in self.choices):
                yield self._read(await sink.take(KEEP_ALIVE_SECONDS))
        finally:
            for choice in self.choices:
                self.link.abort(choice.submit.key)

    async def whole(self) -> list[Delta]:
        totals = [Delta(index) for index in range(len(self.choices))]
        async for deltas in self.steps():
            for delta in deltas:
                totals[delta.index].add(delta)
        return totals

    def _read(self, outputs: list[Output]) -> list[Delta]:
        deltas: dict[int, Delta] = {}
        for output in outputs:
            choice = self.choices[index := output.key.choice]
            if output.error:
                raise ApiError(output.error, status=503)
            if not choice.finished:
                choice.read(output, deltas.setdefault(index, Delta(index)))
                if choice.finished:
                    self.link.abort(output.key)
        return list(deltas.values())


class Generator:
    def __init__(self, settings: Settings, model: ModelFacts, tokenizer: Tokenizer, link: Link) -> None:
        self.settings, self.model, self.tokenizer, self.link = settings, model, tokenizer, link

    def check_model(self, name: str | None) -> None:
        if name is not None and name != self.settings.name:
            message = f"The model {name[:200]!r} does not exist; this server has {self.settings.name!r}."
            raise ApiError(message, "model", 404, "model_not_found")

    def reply(self, prompt: list[int], parameters: Parameters, field: str) -> Reply:
        """Refuse now, or return a reply that starts when it is read. `field` is where the prompt came from."""
        if not self.link.hopeful:
            raise ApiError("No group can generate yet; /v1/cluster says why.", status=503)
        self._check_prompt(prompt, field)
        sampling = Sampling(
            seed=secrets.randbits(63) if parameters.seed is None else parameters.seed,
            max_tokens=self._max_tokens(len(prompt), parameters.max_tokens),
            temperature=parameters.temperature,
            top_p=parameters.top_p,
            stop_tokens=frozenset(() if parameters.ignore_eos else self.model.end_tokens),
        )
        submit = Submit(Key(secrets.token_hex(12), 0, 0), prompt, sampling, arrived=time.time())
        return Reply(self.link, [Choice(submit, self.tokenizer, parameters.stop)])

    def _check_prompt(self, prompt: list[int], field: str) -> None:
        if not prompt:
            raise ApiError("The prompt is empty.", field)
        limits = [(self.model.context, "context", "--max-context"), (self.link.cache_tokens, "cache", "--cache-tokens")]
        for limit, name, flag in limits:
            if len(prompt) >= limit:
                message = f"The prompt has {len(prompt):,} tokens; this server's {name} is {limit:,} ({flag})."
                raise ApiError(message, field, code="context_length_exceeded")
        if (worst := next((token for token in prompt if not 0 <= token < self.model.vocabulary), None)) is not None:
            raise ApiError(f"The token ID {worst} is outside the vocabulary of {self.model.vocabulary:,}.", field)

    def _max_tokens(self, prompt: int, wanted: int | None) -> int:
        room, ceiling = self.model.context - prompt, self.settings.max_output_tokens
        if wanted is None:
            return min(room, ceiling or room)
        if ceiling and wanted > ceiling:
            message = f"max_tokens is {wanted:,}; this server allows {ceiling:,} (--max-output-tokens)."
            raise ApiError(message, "max_tokens")
        if wanted > room:
            message = (
                f"The prompt has {prompt:,} tokens and max_tokens is {wanted:,}; "
                f"this server's context is {self.model.context:,} (--max-context)."
            )
            raise ApiError(message, "max_tokens", code="context_length_exceeded")
        return wanted
