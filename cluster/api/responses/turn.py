"""One replica's work on a response. A background response sends no event before that event is stored."""

import asyncio
import contextlib
import time

from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.responses.events import EventLog, error_fields, unnumbered_error
from latentserve.cluster.api.responses.logprobs import TextScores
from latentserve.cluster.api.responses.output import OutputOptions, OutputWriter
from latentserve.cluster.api.stateful.checkpoints import ResumableReply
from latentserve.cluster.api.stateful.events import EventQueue
from latentserve.cluster.api.stateful.failures import as_api_error, is_interruption, log_failure
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.outputs import CUT_SHORT, Delta, FinishReason
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records
from latentserve.cluster.store.tasks import LeasedTask


class ResponseTurn:
    def __init__(
        self, task: LeasedTask, response: Json, input_items: list[Json], source: ResumableReply, events: EventQueue
    ) -> None:
        self.task = task
        self.response = response
        self.input_items = input_items
        self.source = source
        self.events = events
        self.background = response["background"]
        self.uses_store = bool(response["store"] or response["conversation"])
        self.log = EventLog(task.name, wanted=self.background or events.wanted)
        self.output = OutputWriter(self.log, OutputOptions(**response.get("_output", {})), source.stable_id)
        self.scores = TextScores(source.tokenizer, source.reply.choices[0]) if source.has_scores else None
        self.finish: FinishReason | None = None
        self.error: ApiError | None = None
        self.ended = asyncio.Event()

    def announce_creation(self) -> None:
        self.log.announce("created", self.response)
        self.log.announce(self.response["status"], self.response)

    async def catch_up(self, event_count: int) -> None:
        """Rebuild the output that earlier replicas wrote. Their events are already stored."""
        async for delta in self.source.replay():
            self._add(delta)
            self.log.take()
        self.log.sequence_number = event_count

    async def run(self) -> None:
        self._send_events()
        try:
            await self._generate()
            await self._end()
        except Exception as raised:
            self._log(raised)
            await self._break_off(as_api_error(raised))
        self.events.end()
        self.ended.set()

    async def result(self) -> Json:
        await self.ended.wait()
        if self.error:
            raise self.error
        return self.response

    async def _generate(self) -> None:
        try:
            await self._leave_queue()
            await self._read()
        except Exception as raised:
            self.error = as_api_error(raised)
            if self.background and is_interruption(self.error):
                raise
            self._log(raised)
        finally:
            self.source.reply.close()

    async def _leave_queue(self) -> None:
        if self.response["status"] != "queued":
            return
        response = self.response | {"status": "in_progress"}
        self.log.announce("in_progress", response)

        def save(records: Records) -> None:
            records.patch("response", self.task.name, status="in_progress")
            records.events.add(self.log.unsent)

        await self.task.write(save)
        self.response = response
        self._send_events()

    async def _read(self) -> None:
        async with contextlib.aclosing(self.source.steps(until=self.task.stopped)) as steps:
            async for delta, checkpoint in steps:
                self._add(delta)
                if self.background:
                    await self.task.append(checkpoint, self.log.unsent)
                self._send_events()

    def _add(self, delta: Delta) -> None:
        self.output.add(delta, self.scores.take(delta) if self.scores else [])
        self.finish = delta.finish

    async def _end(self) -> None:
        self._conclude()
        self.log.announce(self.response["status"], self.response)
        if self.uses_store:
            await self.task.write(self._save)
        self._send_events()

    async def _break_off(self, error: ApiError) -> None:
        """Handles a failure to store the end. A successor resumes a background response, and fails any other."""
        self.error = error
        if unsent := self.log.take():
            self.log.sequence_number = unsent[0].number
        await self.task.leave(graceful=is_interruption(error))
        if self.background:
            self.events.send([unnumbered_error(error)])
        else:
            self.log.emit("error", **error_fields(error))
            self._send_events()

    def _conclude(self) -> None:
        status = self._final_status()
        self.output.close_item("completed" if status == "completed" else "incomplete")
        self.response = self.response | {
            "status": status,
            "output": self.output.items,
            "usage": render.response_usage(self.source.reply.usage),
            "error": render.stored_error(self.error) if self.error else None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "completed_at": int(time.time()) if status == "completed" else None,
        }

    def _final_status(self) -> str:
        if self.error:
            return "failed"
        if self.finish is None:
            return "cancelled"
        is_cut = self.finish in CUT_SHORT and not self.source.start.options.prompt_only
        return "incomplete" if is_cut else "completed"

    def _save(self, records: Records) -> None:
        if self.response["store"]:
            self._save_response(records)
        if self.response["conversation"] and self.response["status"] in ("completed", "incomplete"):
            records.add("item", self.input_items + self.output.items, self.task.scope)
        records.leases.release(self.task.scope)

    def _save_response(self, records: Records) -> None:
        try:
            records.patch("response", self.task.name, **self.response)
        except ApiError:  # It was deleted, and its conversation was not.
            records.events.erase(self.task.name)
            return
        records.add("output", self.output.items, self.task.name)
        if self.background:
            records.events.add(self.log.unsent)

    def _log(self, error: Exception) -> None:
        reply = self.source.reply
        log_failure(error, reply.context, self.response["model"], reply)

    def _send_events(self) -> None:
        self.events.send([event.body for event in self.log.take()])
