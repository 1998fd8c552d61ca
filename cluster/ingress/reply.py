"""A request's choices while they are generated, and what it cost."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncGenerator

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.choice import Choice
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.metrics import count
from latentserve.cluster.ingress.outputs import Delta, Usage
from latentserve.cluster.ingress.router_client import RouterClient
from latentserve.cluster.observability.records import Failure, Generation
from latentserve.cluster.observability.request_lines import report_generation
from latentserve.workers.protocol.messages import SHUTTING_DOWN, Drafts, Output
from latentserve.workers.protocol.tasks import Mailbox

KEEP_ALIVE_SECONDS = 5.0
GAPS_AT_ONCE = 32  # Recording one gap costs far more after a step has emptied the caches than after another gap.
# The status and code for each way in which the engine fails a request.
FAILURES = {"error": (503, None), "failed": (500, None), "invalid": (400, None), "missing": (409, "cache_missing")}


class Reply:
    """A request's choices. They are generated from `submit` until `close`, whether or not anybody reads them."""

    def __init__(self, router: RouterClient, choices: list[Choice], context: RequestContext) -> None:
        self.router = router
        self.metrics = router.metrics
        self.choices = choices
        self.context = context
        self.indexes = {choice.submit.key[:2]: index for index, choice in enumerate(choices)}
        self.outputs: Mailbox[Output] = Mailbox()
        self.last_outputs: list[Output] = []  # The outputs that the latest step was read from.
        self.amended: set[int] = set()  # The choices whose reasoning that step closed by force.
        self.submitted_at = self.first_token_at = self.last_token_at = time.monotonic()
        self.drafts = Usage()  # Only the counts of draft tokens are used.
        self.has_tokens = False
        self.gaps: list[float] = []  # The times between tokens that the metrics do not have yet.
        self.groups: dict[str, None] = {}  # The groups that have worked on the reply, in order.
        self.finishes: list[str] = []  # The reasons of the choices that have ended.
        self.failure: Failure | None = None
        self.closed = False

    @property
    def finished(self) -> bool:
        return all(choice.finished for choice in self.choices)

    @property
    def usage(self) -> Usage:
        usage = dataclasses.replace(self.drafts)
        for choice in self.choices:
            usage.generated += choice.generated_tokens
            usage.reasoning += choice.reasoning_tokens
            if choice.submit.key.choice == 0:
                usage.prompt += len(choice.submit.prompt)
                usage.cached += choice.opening.cached
        return usage

    def submit(self) -> None:
        self.context.cleanup.callback(self.close)
        for choice in self.choices:
            self.router.submit(choice.submit, self.outputs)

    async def steps(self, until: asyncio.Event | None = None) -> AsyncGenerator[list[Delta]]:
        """Yields each step's deltas, or an empty list after a silence. A reader that stops early closes the reply."""
        until = until or asyncio.Event()
        waker = asyncio.create_task(until.wait())
        waker.add_done_callback(lambda _: self.outputs.put())
        try:
            while not (until.is_set() or self.finished):
                deltas = self.read(await self.outputs.take(KEEP_ALIVE_SECONDS))
                for index in self.amended:
                    self._submit_again(index)
                if deltas:
                    self._time_tokens()
                yield deltas
        finally:
            waker.cancel()
            self.close()

    async def whole(self) -> list[Delta]:
        """Waits for the reply to end, and returns one complete delta for each choice."""
        totals = [Delta(index) for index in range(len(self.choices))]
        async for deltas in self.steps():
            for delta in deltas:
                totals[delta.index].add(delta)
        return totals

    def close(self) -> None:
        """Abort what is still being generated, and record the request. A second call does nothing."""
        if self.closed:
            return
        self.closed = True
        for choice in self.choices:
            self.router.abort(choice.submit.key)
        self._record()

    def read(self, outputs: list[Output]) -> list[Delta]:
        """Parses engine outputs into deltas. `steps` calls this, and a resumed reply first replays its old outputs."""
        deltas: dict[int, Delta] = {}
        self.last_outputs = []
        self.amended = set()
        for output in outputs:
            index = self.indexes.get(output.key[:2])
            if index is None or index in self.amended:
                continue
            if output.group:
                self.groups[output.group] = None
            if output.error:
                error = engine_error(output.error, output.finish or "error")
                is_handed_over = self.context.in_batch and output.error == SHUTTING_DOWN
                self.failure = None if is_handed_over else Failure.of(error)
                raise error
            choice = self.choices[index]
            if choice.finished:
                continue
            if index not in deltas:
                deltas[index] = Delta(index)
            if output.drafts:
                self._count(output.drafts)
            counted = choice.read(output, deltas[index])
            self.last_outputs.append(counted)
            if choice.finished:
                self.router.abort(output.key)  # The engine knows nothing of stop strings.
                self.finishes.append(finish_of(deltas[index]))
            elif counted is not output:
                self.amended.add(index)
        return list(deltas.values())

    def _count(self, drafts: Drafts) -> None:
        self.drafts.drafted += drafts.drafted
        self.drafts.accepted += drafts.accepted
        if drafts.predicted:
            self.drafts.predicted += drafts.drafted
            self.drafts.predicted_accepted += drafts.accepted

    def _submit_again(self, index: int) -> None:
        """Resubmits a choice under a new request name, since outputs for the old name may still be in flight."""
        choice = self.choices[index]
        old = choice.submit.key
        self.router.abort(old)
        key = old._replace(request=f"{old.request}+")
        self.indexes[key[:2]] = self.indexes.pop(old[:2])
        generated = choice.generated.copy()
        choice.submit = dataclasses.replace(choice.submit, key=key, generated=generated, weights=choice.opening.weights)
        self.router.submit(choice.submit, self.outputs)

    def _time_tokens(self) -> None:
        now = time.monotonic()
        if self.has_tokens:
            self.gaps.append(now - self.last_token_at)
            if len(self.gaps) == GAPS_AT_ONCE:
                self._record_gaps()
        else:
            self.first_token_at = now
            self.has_tokens = True
            if not self.context.in_batch:
                self.metrics.first_token.observe(now - self.context.arrived)
        self.last_token_at = now

    def _record_gaps(self) -> None:
        for gap in self.gaps:
            self.metrics.between_tokens.observe(gap)
        self.gaps.clear()

    def _record(self) -> None:
        self._record_gaps()
        generation = self._summary()
        count(self.metrics, generation, self.context.in_batch)
        report_generation(generation, self.context.id, self.context.caller.name, self.context.record)

    def _summary(self) -> Generation:
        usage = self.usage
        now = time.monotonic()
        # A request with no token is counted as never having left the queue.
        waited = (self.first_token_at if self.has_tokens else now) - self.submitted_at
        prefill = min(waited, self.choices[0].opening.prefill) if self.has_tokens else 0.0
        unfinished = ["error" if self.failure else "abort"] * (len(self.choices) - len(self.finishes))
        return Generation(
            outcome=self._outcome(),
            model=self.metrics.model,
            groups=list(self.groups),
            finish_reasons=self.finishes + unfinished,
            tokenise=self.submitted_at - self.context.arrived,
            queue=waited - prefill,  # This covers the router, a group's start, and the engine's queue.
            prefill=prefill,
            decode=self.last_token_at - self.first_token_at,
            whole=now - self.context.arrived,
            prompt_tokens=usage.prompt,
            cached_tokens=usage.cached,
            generated_tokens=usage.generated,
            drafted_tokens=usage.drafted,
            accepted_tokens=usage.accepted,
            failure=self.failure,
        )

    def _outcome(self) -> str:
        if self.finished:
            return "finished"
        return "failed" if self.failure else "aborted"


def finish_of(delta: Delta) -> str:
    assert delta.finish
    return delta.finish.name.lower()


def engine_error(message: str, finish: str) -> ApiError:
    status, code = FAILURES[finish]
    return ApiError(message, status=status, code=code)
