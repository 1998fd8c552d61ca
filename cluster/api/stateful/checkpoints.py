"""What a successor needs of a reply: how it began, and the tokens of each step.

The same steps through the same parsers give the same deltas, so no parser's state is stored.
"""

import asyncio
import contextlib
import dataclasses
import hashlib
from collections.abc import AsyncGenerator
from dataclasses import dataclass

import msgspec

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.choice import ParseOptions
from latentserve.cluster.ingress.context import Caller, RequestContext
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.ingress.reply import Reply
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.tasks import LeasedTask
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.protocol.messages import OTHER_MODEL, Finish, Logprob, Opening, Output, Submit


@dataclass(frozen=True, slots=True)
class Start:
    model: str  # The stored tokens mean nothing to another model.
    submit: Submit
    options: ParseOptions


@dataclass(frozen=True, slots=True)
class Step:
    """The engine's outputs that made one delta."""

    tokens: list[int]
    finish: Finish | None
    cached: int
    weights: str
    scores: list[Logprob] | None = None


class ResumableReply:
    """A single-choice reply that another replica can resume. Store each step's checkpoint before sending its delta."""

    def __init__(self, reply: Reply, tokenizer: Tokenizer, start: Start, earlier: list[Step] | None = None) -> None:
        self.reply = reply
        self.tokenizer = tokenizer
        self.start = start
        self.earlier = earlier  # None unless the reply is resumed.

    @classmethod
    def begin(cls, generator: Generator, reply: Reply) -> "ResumableReply":
        [choice] = reply.choices
        return cls(reply, generator.tokenizer, Start(model_of(generator), choice.submit, choice.options))

    @classmethod
    def resume(cls, models: Models, name: str, checkpoints: list[Json], context: RequestContext) -> "ResumableReply":
        """`name` tells apart two models with the same weights. The model may have been renamed since."""
        start = msgspec.convert(checkpoints[0], Start)
        same_weights = [each for each in models.generators if model_of(each) == start.model]
        generator = max(same_weights, key=lambda each: name in each.settings.names, default=None)
        if not generator:
            raise ApiError(OTHER_MODEL, status=503)
        generator.hold(context)
        earlier = msgspec.convert(checkpoints[1:], list[Step])
        return cls(generator.resume(start.submit, start.options, context), generator.tokenizer, start, earlier)

    @property
    def first_checkpoint(self) -> Json:
        return dict(msgspec.to_builtins(self.start))

    @property
    def has_scores(self) -> bool:
        return self.start.submit.sampling.logprobs is not None

    def stable_id(self, prefix: str, place: object) -> str:
        """Returns an ID that is the same on every replica that works on this reply."""
        digest = hashlib.sha256(f"{self.start.submit.key.request} {prefix} {place}".encode()).hexdigest()
        return f"{prefix}_{digest[: 24 if prefix == 'call' else 32]}"

    async def replay(self) -> AsyncGenerator[Delta]:
        """The deltas that earlier replicas stored."""
        key = self.reply.choices[0].submit.key
        for step in self.earlier or []:
            opening = Opening(0.0, step.cached, [], step.weights)
            for delta in self.reply.read(
                [Output(key, 0, step.tokens, step.finish, scores=step.scores, opening=opening)]
            ):
                yield self._with_stable_ids(delta)
            await asyncio.sleep(0)  # A long reply must not hold up other streams.

    async def steps(self, until: asyncio.Event) -> AsyncGenerator[tuple[Delta, Json]]:
        """The new deltas, each with its checkpoint. Steps merge while the reader is storing one."""
        if self.earlier is not None and not (until.is_set() or self.reply.finished):
            self._submit_again(self.earlier)
        async with contextlib.aclosing(self.reply.steps(until)) as steps:
            async for deltas in steps:
                for delta in deltas:
                    yield self._with_stable_ids(delta), self._checkpoint()

    def _submit_again(self, earlier: list[Step]) -> None:
        [choice] = self.reply.choices
        generated = [token for step in earlier for token in step.tokens]
        choice.submit = dataclasses.replace(choice.submit, generated=generated, weights=choice.opening.weights)
        self.reply.submit()

    def _checkpoint(self) -> Json:
        outputs = self.reply.last_outputs
        tokens = [token for output in outputs for token in output.tokens]
        scores = [score for output in outputs for score in output.scores or []]
        opening = self.reply.choices[0].opening
        step = Step(tokens, outputs[-1].finish, opening.cached, opening.weights, scores or None)
        return dict(msgspec.to_builtins(step))

    def _with_stable_ids(self, delta: Delta) -> Delta:
        for call in delta.calls:
            if call.id:
                call.id = self.stable_id("call", call.index)
        return delta


def context_of(task: LeasedTask) -> RequestContext:
    """Returns the context for work that is taken over. It was already admitted, so its key's limits do not apply."""
    return RequestContext(task.name, task.cleanup, Caller(task.store.tenant, admin=False))


def model_of(generator: Generator) -> str:
    return f"{generator.settings.model} {generator.settings.revision}"
