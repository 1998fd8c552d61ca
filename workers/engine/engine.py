"""Rank 0's loop: take commands, plan a step, launch it on every rank, and report what it sampled."""

import contextlib
import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from latentserve.kernels.transfer import Download, Fence
from latentserve.workers.engine.encoder import Encoder
from latentserve.workers.engine.intake import Intake
from latentserve.workers.engine.logprobs import Logprobs, wants_logprobs
from latentserve.workers.engine.meter import Meter
from latentserve.workers.engine.request_state import RequestState
from latentserve.workers.engine.routed_experts import StepExperts, why_not_reported, with_experts
from latentserve.workers.engine.scheduler import Plan, Scheduler
from latentserve.workers.engine.sequence import Chunk, Sequence
from latentserve.workers.engine.speculation.speculator import Speculator
from latentserve.workers.engine.speculation.verify import verify_in_turn
from latentserve.workers.engine.step import PersistentBatch, SampledStep, Step, copies_of, drawn_rows, input_ids
from latentserve.workers.engine.tiers import Tiers
from latentserve.workers.engine.transfers import Transfers
from latentserve.workers.executor.executor import Executor
from latentserve.workers.kv_cache.connector import KvConnector
from latentserve.workers.protocol.messages import Abort, Command, Key, Load, Output, Report, Submit
from latentserve.workers.sampling.grammars import GrammarError, Grammars
from latentserve.workers.sampling.processors import LogitProcessor, process_logits

if TYPE_CHECKING:
    from latentserve.workers.vision.tower import Tower

NO_TOWER = "The model that this server runs takes no images."
OTHER_WEIGHTS = "The model's weights changed while this reply was being written."
FETCH_CHECK_SECONDS = 0.05  # While it has only fetches to wait for, the engine looks this often for an overdue one.


class Engine:
    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        grammars: Grammars | None,
        connector: KvConnector | None,
        weights: str,
        overlap: bool,
        speculator: Speculator | None = None,
        tower: "Tower | None" = None,
    ) -> None:
        """With `overlap`, a step is launched before the last one's tokens are read, so a GPU never waits for Python."""
        self.scheduler = scheduler
        self.executor = executor
        self.kernels = executor.runner.kernels
        self.picks = executor.runner.decoder.picks
        self.weights = weights
        self.resumable = {"", weights}  # The fingerprints under which a request may have begun.
        self.overlap = overlap
        self.speculator = speculator
        self.inbox: SimpleQueue[list[Command]] = SimpleQueue()
        self.meter = Meter()
        self.transfers = Transfers(scheduler, executor, wake=lambda: self.inbox.put([]))
        self.tiers = scheduler.tier = Tiers(connector, self.transfers, self.meter) if connector else None
        self.intake = Intake(grammars, self.transfers.wake)
        self.encoder = scheduler.encoder = Encoder(tower, self.transfers.wake, self._outside_step) if tower else None
        self.is_blocked = False  # Whether the latest plan was empty, as every request waits for a fetch or for pixels.
        self.states: WeakKeyDictionary[Sequence, RequestState] = WeakKeyDictionary()
        self.batch = PersistentBatch(self.kernels)
        self.submitted: deque[tuple[Step, Any]] = deque()  # Steps that await logits, with the speculator's time marks.
        self.in_flight: SampledStep | None = None  # The step that awaits its tokens.
        self.turn_began: float | None = None  # This is None while the engine waits for commands.
        self.no_tokens = torch.empty(0, dtype=torch.int64, device=self.kernels.device)
        self.no_ids = torch.empty(0, dtype=torch.int64, device=executor.ids_device)

    def serve(self, send: Callable[[Report], None]) -> NoReturn:
        while True:
            send(Report(self.turn(), self.load()))

    def load(self) -> Load:
        drafted, accepted = (self.speculator.drafted, self.speculator.accepted) if self.speculator else (0, 0)
        return self.scheduler.load(drafted_tokens=drafted, accepted_tokens=accepted, **vars(self.meter))

    def turn(self) -> list[Output]:
        self.move_pages()  # This runs after the last report is sent, so that no token waits for it.
        commands = self._take_commands()
        self.turn_began = time.monotonic()
        prefill_tokens = self.meter.prefill_tokens
        outputs = self.handle(commands) + self.step()
        self.meter.add_turn(time.monotonic() - self.turn_began, self.meter.prefill_tokens > prefill_tokens)
        return outputs

    def move_pages(self) -> None:
        """Write new pages through, before any import can evict them, and then run other threads' transfers."""
        if self.tiers:
            self.tiers.between_steps(bool(self.scheduler.running))
        self.transfers.run_pending()

    @torch.inference_mode()
    def step(self) -> list[Output]:
        """Fill the executor with steps, and finish the oldest."""
        outputs = self.collect() if self._must_collect_first() else []
        self.is_blocked = False
        while len(self.submitted) < self.scheduler.depth:
            plan = self.scheduler.plan()
            outputs += plan.refused
            if not plan.chunks:
                self.is_blocked = bool(self.scheduler.fetching or plan.encoding) and not (
                    self.submitted or self.in_flight
                )
                break
            self.submit(plan)
        while self.encoder and self.encoder.failures:
            sequence, error = self.encoder.failures.popitem()
            self.scheduler.abort(sequence.key)
            outputs.append(failed_preparation(sequence.key, sequence.generated, error))
        if self.submitted:
            outputs += self.finish(*self.submitted.popleft())
        else:
            self.executor.finish_transfers()
            outputs += self.collect()
        if not self.scheduler.sequences:
            self.batch = PersistentBatch(self.kernels)  # An idle engine keeps no request alive.
        return outputs

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.sequences or self.in_flight or self.executor.busy)

    def handle(self, commands: list[Command]) -> list[Output]:
        """Apply the commands, and return the outputs of requests that end before they run."""
        outputs = []
        for command in commands:
            if isinstance(command, Submit):
                outputs += self._take_in(command)
            elif isinstance(command, Abort):
                self._abort(command.key)
            else:
                for key in [
                    *self.scheduler.sequences,
                    *self.intake.pending,
                    *(self.tiers.prefetches if self.tiers else ()),
                ]:
                    self._abort(key)
        for submit, prepared in self.intake.ready():
            if output := self._add_request(submit, prepared):
                outputs.append(output)
        return outputs + self.tiers.prefetched() if self.tiers else outputs

    def submit(self, plan: Plan) -> None:
        chunks, speculator = plan.chunks, self.speculator
        drafts = None
        if speculator and not self.in_flight:  # Drafts follow tokens that the host has seen.
            drafts = speculator.add_drafts(chunks, self.overlap)
        if self.tiers:
            self.tiers.before_step(chunks)
        chunks.sort(key=attrgetter("length"))  # The runner wants long chunks last.
        step = Step.of(chunks)
        for chunk in [] if step.only_decodes else chunks:
            if not chunk.is_decode:
                state = self.states[chunk.sequence]
                state.started = state.started or time.monotonic()
        self.submitted.append((step, speculator and speculator.timer.mark()))
        ids = input_ids(step, self.in_flight, self.no_ids if drafts is None else drafts)
        images = self.encoder.inputs(chunks) if self.encoder and not step.only_decodes else ()
        self.executor.submit(self.batch.metadata(step, copies_of(plan), *images), ids)

    def finish(self, step: Step, began: Any) -> list[Output]:
        """Get a step's logits and sample them. With overlap, the next call collects its tokens."""
        speculator = self.speculator
        if speculator:
            speculator.before_step()
        logits = self.executor.finish_step()
        if speculator:
            speculator.after_step(step.chunks)
        outputs = self.collect()  # Penalties and grammars need the last step's tokens; the model did not.
        self.in_flight = sampled = self.sample(step, logits)
        if speculator and step.only_decodes and logits is not None:
            speculator.time_step(len(step.chunks), len(logits), began)
        if not self.overlap:
            return outputs + self.collect()
        if speculator:
            speculator.look_ahead(sampled.sampling, sampled.sampled)
        return outputs

    def sample(self, step: Step, logits: Tensor | None) -> SampledStep:
        chunks = step.chunks
        special = [chunk for chunk in chunks if not chunk.sequence.is_plain]
        experts = None
        if self.picks is not None and any(chunk.sequence.next_routed is not None for chunk in special):
            experts = StepExperts(chunks, self.picks)
        if logits is None:
            return SampledStep(step, [], self.no_tokens, Download(self.no_tokens), None, experts=experts)
        if self.speculator and any(chunk.drafts and self._processor(chunk) for chunk in special):
            self.speculator.read_drafts(chunks)
            processors = {n: own for n, chunk in enumerate(chunks) if chunk.drafts and (own := self._processor(chunk))}
            logits = verify_in_turn(self.kernels, chunks, logits, processors)
        logprobs = Logprobs(chunks, logits) if any(map(wants_logprobs, special)) else None
        sampled = self.no_tokens
        if sampling := chunks if step.only_decodes else [chunk for chunk in chunks if chunk.samples]:
            logits = logits if step.is_uniform else drawn_rows(chunks, logits)
            process_logits(logits, self._processors(sampling) if special else {})
            sampled = self.batch.sample(step, sampling, logits)
            if logprobs:
                logprobs.read_draws(logits, self.batch.sampler)
        if logprobs:
            logprobs.start_download(sampled)
        return SampledStep(
            step, sampling, sampled, Download(sampled), logprobs, step.only_decodes and not special, experts
        )

    def collect(self) -> list[Output]:
        """Wait for the step in flight, if there is one, and commit its tokens."""
        sampled = self.in_flight
        if not sampled:
            return []
        self.in_flight = None
        if self.speculator:
            self.speculator.read_drafts(sampled.sampling)
        tokens = sampled.new_tokens()
        if not sampled.step.only_decodes:
            self.meter.prefill_tokens += sum(chunk.length for chunk in sampled.step.chunks if not chunk.is_decode)
        if sampled.logprobs:
            for chunk, scores in sampled.logprobs.wait():
                self.states[chunk.sequence].add_scores(chunk, scores)
        if sampled.experts:
            sampled.experts.commit()
        has_guesses = bool(self.speculator and self.speculator.guesses)
        to_complete = sampled.sampling if has_guesses or not sampled.is_plain else []
        live = [chunk.sequence for chunk in to_complete if not chunk.sequence.finished]
        outputs = self.scheduler.commit(sampled.step.chunks, tokens)
        for number, sequence in enumerate(live):
            if has_guesses or not (sequence.is_plain and outputs[number].position):
                outputs[number] = self._complete(outputs[number], sequence)
        return outputs

    def _must_collect_first(self) -> bool:
        """Whether the next plan needs the tokens of the step in flight: for its positions, or to draft after them."""
        if not (self.in_flight and self.speculator):
            return False
        return self.in_flight.step.has_drafts or self.speculator.is_promising()

    def _take_commands(self) -> list[Command]:
        """Take the queued commands. Block for more only if there is nothing to compute."""
        self.turn_began = None
        commands: list[Command] = []
        if not self.busy:
            commands = self.inbox.get()
        elif self.is_blocked and not self.executor.busy:
            with contextlib.suppress(Empty):
                commands = self.inbox.get(timeout=FETCH_CHECK_SECONDS)
        while not self.inbox.empty():
            commands += self.inbox.get()
        return commands

    @contextlib.contextmanager
    def _outside_step(self) -> Iterator[None]:
        """The tower's time is not prefill. A CPU may take minutes, so --step-timeout bounds each module's alone."""

        def restart_clock(*_: object) -> None:
            self.turn_began = began and time.monotonic()

        Fence(self.kernels.device).wait()  # The step in flight is not the tower's time.
        paused, began = time.monotonic(), self.turn_began
        restart_clock()
        try:
            with torch.nn.modules.module.register_module_forward_hook(restart_clock):
                yield
        finally:
            seconds = time.monotonic() - paused
            self.meter.add_turn(seconds, has_prefill=False)
            self.turn_began = began and began + seconds

    def _take_in(self, submit: Submit) -> list[Output]:
        if submit.images:
            if not self.encoder:
                return [Output(submit.key, len(submit.generated), [], "invalid", NO_TOWER)]
            submit = self.encoder.identify(submit)
        if not submit.prefetch:
            self.intake.add(submit)
        elif self.tiers:
            self.tiers.prefetch(submit)
        else:
            return [Output(submit.key, 0, [], "stop")]
        return []

    def _add_request(self, submit: Submit, prepared: Future[LogitProcessor | None]) -> Output | None:
        if error := prepared.exception():
            return failed_preparation(submit.key, len(submit.generated), error)
        if submit.weights not in self.resumable:
            return Output(submit.key, len(submit.generated), [], "error", OTHER_WEIGHTS)
        if reason := why_not_reported(submit, self.picks):
            return Output(submit.key, len(submit.generated), [], "invalid", reason)
        if output := self.scheduler.submit(submit):
            return output
        sequence = self.scheduler.sequences[submit.key]
        self.states[sequence] = RequestState(prepared.result())
        sequence.is_plain &= not (prepared.result() or submit.sampling.score_prompt) and sequence.next_routed is None
        if self.speculator:
            self.speculator.add(sequence, prepared.result())
        return None

    def _abort(self, key: Key) -> None:
        self.scheduler.abort(key)
        self.intake.abort(key)
        if self.tiers:
            self.tiers.cancel_prefetch(key)

    def _processor(self, chunk: Chunk) -> LogitProcessor | None:
        sequence = chunk.sequence
        return None if sequence.is_plain or sequence.finished else self.states[sequence].processor

    def _processors(self, sampling: list[Chunk]) -> dict[int, LogitProcessor]:
        """Return the logit processors, keyed by their row among the step's draws."""
        rows = itertools.accumulate(chunk.draws for chunk in sampling)
        return {row - 1: own for row, chunk in zip(rows, sampling, strict=True) if (own := self._processor(chunk))}

    def _complete(self, output: Output, sequence: Sequence) -> Output:
        """Add to an output what the scheduler does not know: drafts, timings, logprobs, experts and errors."""
        state = self.states[sequence]
        if state.processor:
            if not output.finish:
                state.processor.advance(output.tokens[-1:])  # The processor saw the drafts as they were verified.
            if error := state.processor.grammar_error:
                self.scheduler.abort(output.key)
                return Output(output.key, output.position, [], "invalid", f"The grammar cannot go on: {error}")
        if self.speculator:
            output = self.speculator.complete(output, sequence)
        if output.position == 0:
            output = state.with_opening(output, sequence.cached or 0, self.weights)
        if sequence.routed:
            output = with_experts(output, sequence)
        return state.with_scores(output) if state.scores else output


def failed_preparation(key: Key, position: int, error: BaseException) -> Output:
    """Return the output of a request that could not be prepared. Only a grammar error is the client's fault."""
    if isinstance(error, GrammarError):
        return Output(key, position, [], "invalid", str(error))
    logging.getLogger(__name__).error("A request could not be prepared.", exc_info=error)
    return Output(key, position, [], "failed", "The server failed; its log says why.")
