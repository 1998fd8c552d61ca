"""One turn of a run: from `queued` to its end, or to its next tool calls."""

import contextlib
import time
from collections.abc import Callable
from functools import partial

from latentserve.cluster.api.assistants import states
from latentserve.cluster.api.assistants.history import chat_fields, history
from latentserve.cluster.api.assistants.requests import new_message, text_blocks
from latentserve.cluster.api.assistants.states import Events
from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.stateful.checkpoints import ResumableReply, context_of
from latentserve.cluster.api.stateful.events import EventQueue
from latentserve.cluster.api.stateful.failures import as_api_error, is_interruption, log_failure
from latentserve.cluster.api.stateful.prompting import Turn, prepare_turn
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.ingress.outputs import Delta, FinishReason
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records, new_object
from latentserve.cluster.store.tasks import LeasedTask

DONE = "event: done\ndata: [DONE]\n\n"
QUEUED: Json = {}  # A turn's first checkpoint. Until it has a prompt, the thread holds all that a successor needs.


class RunTurn:
    def __init__(self, models: Models, task: LeasedTask, events: EventQueue, context: RequestContext) -> None:
        self.models = models
        self.task = task
        self.events = events
        self.context = context.owned_by(task.cleanup)
        self.thread = task.scope
        self.run: Json = {}
        self.source: ResumableReply | None = None
        self.total = Delta(0)
        self.later_text = ""  # Text after the first call. The message before the call is complete by then.
        self.message: Json | None = None
        self.step: Json | None = None  # The run step that is in progress.
        self.incomplete_reason = "max_completion_tokens"

    async def take(self, opening: Events) -> None:
        """Runs the turn to its end. The last of the `opening` events holds the run."""
        self.run = opening[-1].body
        self._emit(opening)
        try:
            error = await self._generate()
            await self._commit(lambda records: self._finish(records, error))
        except Exception as raised:
            self._log(raised)
            cause = as_api_error(raised)
            await self.task.leave(graceful=is_interruption(cause))
            self.events.emit("error", render.error_body(cause))
        self.events.end(DONE)

    async def _generate(self) -> Json | None:
        """Returns the error that fails the run, if any. Raises an error after which another replica should resume."""
        try:
            await self._commit(self._begin)
            if not (self.source or self.task.stopped.is_set()):
                await self._submit()
            if self.source:
                await self._read(self.source)
        except Exception as raised:
            error = as_api_error(raised)
            if is_interruption(error):
                raise
            self._log(raised)
            return render.stored_error(error)
        return None

    async def _read(self, source: ResumableReply) -> None:
        async for delta in source.replay():
            await self._add(delta)
        async with contextlib.aclosing(source.steps(until=self.task.stopped)) as steps:
            async for delta, checkpoint in steps:
                await self.task.append(checkpoint, [])
                await self._add(delta)

    def _begin(self, records: Records) -> Events:
        if records.leases.on(self.thread).cancelled:
            return []
        started_at = self.run["started_at"] or int(time.time())
        run = states.set_status(records, "run", self.run, "in_progress", started_at=started_at)
        return [states.status_event(run)]

    async def _submit(self) -> None:
        """Submits the turn's prompt, unless one of the run's token limits leaves no room."""
        run = self.run
        generator = generator_for(self.models, run["model"], self.context)
        messages, spent = await self.task.store.read(partial(self._load, generator.model.context))
        prompt_budget = remaining(run["max_prompt_tokens"], spent["prompt_tokens"])
        reply_budget = remaining(run["max_completion_tokens"], spent["completion_tokens"])
        fields = chat_fields(run, resumed=spent["total_tokens"] > 0)
        if reply_budget is not None:
            if reply_budget < 1:
                return
            fields["max_tokens"] = min(reply_budget, fields.get("max_tokens", reply_budget))
        turn = Turn(fields, run["instructions"], messages, truncate=run["truncation_strategy"]["type"] == "auto")
        job, parameters = await prepare_turn(generator, turn, self.task.store, prompt_budget)
        if prompt_budget is not None and len(job.prompts[0]) > prompt_budget:
            self.incomplete_reason = "max_prompt_tokens"
            return
        self.source = ResumableReply.begin(generator, generator.reply(job, parameters, self.context))
        await self.task.append(self.source.first_checkpoint, [])

    def _load(self, context: int, records: Records) -> tuple[list[Json], Json]:
        return history(records, self.run, context), states.usage_so_far(records, self.run)

    async def _add(self, delta: Delta) -> None:
        had_calls = bool(self.total.calls)
        if had_calls:
            self.later_text += delta.text
            delta.text = ""
        self.total.add(delta)
        ends_without_calls = delta.finish and not self.total.calls
        if not self.message and (delta.text or ends_without_calls):
            await self._commit(self._open_message)
        if self.message and delta.text:
            [block] = text_blocks([delta.text])
            self._emit_delta(self.message, {"content": [block | {"index": 0}]})
        if delta.calls and not had_calls:
            await self._commit(self._open_calls)
        for call in delta.calls:
            assert self.step
            piece = render.tool_call(call) | {"index": call.index, "type": "function"}
            self._emit_delta(self.step, {"step_details": {"type": "tool_calls", "tool_calls": [piece]}})

    def _open_message(self, records: Records) -> Events:
        message = new_message(self.thread, "assistant", []) | self._origin() | {"status": "in_progress"}
        message["id"] = self._stable_id("msg", 0)
        events = []
        if not self._adopt_step(records, "message_creation"):
            events = self._open_step(records, "message_creation", {"message_id": message["id"]})
            records.add("message", [message], self.thread)
            events += states.creation_events(message)
        self.message = message
        return events

    def _open_calls(self, records: Records) -> Events:
        if self._adopt_step(records, "tool_calls"):
            return []
        self._save_text(records)
        events = states.close_message_and_step(records, self.run, "completed")
        return events + self._open_step(records, "tool_calls", [])

    def _adopt_step(self, records: Records, kind: str) -> bool:
        """Takes over the step of this kind that an earlier replica opened. Returns whether there was one."""
        try:
            self.step = records.get("step", self._stable_id("step", kind), self.thread)
        except ApiError:
            return False
        return True

    def _open_step(self, records: Records, kind: str, details: object) -> Events:
        step = new_object("step", "thread.run.step") | self._origin() | {"type": kind, "status": "in_progress"}
        step |= dict.fromkeys(["completed_at", "cancelled_at", "failed_at", "expired_at", "last_error", "usage"])
        step["id"] = self._stable_id("step", kind)
        step["step_details"] = {"type": kind, kind: details}
        records.add("step", [step], self.thread)
        self.step = step
        return states.creation_events(step)

    def _finish(self, records: Records, error: Json | None) -> Events:
        calls = [render.tool_call(call) for call in self.total.calls]
        if not calls:
            self._save_text(records)
        self._save_step(records, calls)
        return self._add_later_message(records, calls) + self._end(records, calls, error)

    def _add_later_message(self, records: Records, calls: list[Json]) -> Events:
        if not self.later_text.strip():
            return []
        message = new_message(self.thread, "assistant", [self.later_text]) | self._origin()
        message |= {"completed_at": int(time.time()), "_after_call": calls[0]["id"]}
        records.add("message", [message], self.thread)
        opened: Json = message | {"status": "in_progress", "content": [], "completed_at": None}
        name = "thread.message.delta"
        delta = {"id": message["id"], "object": name, "delta": {"content": [message["content"][0] | {"index": 0}]}}
        return [*states.creation_events(opened), states.Event(name, delta), states.status_event(message)]

    def _end(self, records: Records, calls: list[Json], error: Json | None) -> Events:
        if error:
            return states.conclude(records, self.run, "failed", error)
        if self.total.finish is FinishReason.TOOL_CALLS:
            return states.require_action(records, self.run, calls)
        if self.total.finish is FinishReason.STOP:
            return states.conclude(records, self.run, "completed")
        return states.conclude(records, self.run, "incomplete", reason=self.incomplete_reason)

    def _save_text(self, records: Records) -> None:
        if self.message:
            records.patch("message", self.message["id"], self.thread, content=text_blocks([self.total.text]))

    def _save_step(self, records: Records, calls: list[Json]) -> None:
        if not (self.step and self.source):
            return
        changes: Json = {"_usage": render.run_usage(self.source.reply.usage)}
        if calls:
            changes["step_details"] = {"type": "tool_calls", "tool_calls": calls}
            changes["_reasoning"] = self.total.reasoning
        records.patch("step", self.step["id"], self.thread, **changes)

    def _stable_id(self, prefix: str, place: object) -> str:
        assert self.source
        return self.source.stable_id(prefix, place)

    def _origin(self) -> Json:
        return {"run_id": self.run["id"], "thread_id": self.thread, "assistant_id": self.run["assistant_id"]}

    async def _commit(self, change: Callable[[Records], Events]) -> None:
        """Stores a change and then emits its events, so a client never hears of a change that is not stored."""
        self._emit(await self.task.write(change))

    def _log(self, error: Exception) -> None:
        reply = self.source.reply if self.source else None
        log_failure(error, self.context, self.run["model"], reply)

    def _emit(self, events: Events) -> None:
        for event in events:
            self.events.emit(event.name, event.body)

    def _emit_delta(self, body: Json, delta: Json) -> None:
        name = f"{body['object']}.delta"
        self.events.emit(name, {"id": body["id"], "object": name, "delta": delta})


async def resume_run(models: Models, task: LeasedTask) -> None:
    run = await task.store.read(lambda records: records.get("run", task.name, task.scope))
    turn = RunTurn(models, task, EventQueue(wanted=False), context_of(task))
    _, *checkpoints = await task.load_checkpoints()
    if checkpoints:
        turn.source = ResumableReply.resume(models, run["model"], checkpoints, turn.context)
    await turn.take([states.status_event(run)])


def generator_for(models: Models, name: str, context: RequestContext) -> Generator:
    """Returns the run's generator. If the server has only one model, a run continues after that model is renamed."""
    has_one = len(models.generators) == 1 and not models.generators[0].settings.enable_lora
    is_renamed = has_one and name not in models.by_name
    return models.choose(None if is_renamed else name, context)


def remaining(limit: int | None, spent: int) -> int | None:
    return None if limit is None else limit - spent
