"""How a turn on a response starts: from a request, or from the checkpoints of a replica that is gone."""

import dataclasses

from latentserve.cluster.api.responses import states
from latentserve.cluster.api.responses.prompting import Chat, blaming_input, load_chat
from latentserve.cluster.api.responses.requests import ResponseRequest
from latentserve.cluster.api.responses.turn import ResponseTurn
from latentserve.cluster.api.stateful.checkpoints import ResumableReply, context_of
from latentserve.cluster.api.stateful.events import EventQueue
from latentserve.cluster.api.stateful.prompting import prepare_turn
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records, public_fields
from latentserve.cluster.store.tasks import LeasedTask, TaskRunner


class NewResponse:
    def __init__(
        self, generator: Generator, runner: TaskRunner, request: ResponseRequest, chat: Chat, tenant: str
    ) -> None:
        self.generator = generator
        self.runner = runner
        self.request = request
        self.chat = chat
        self.response = request.to_object(generator.settings.name, generator.language.defaults)
        self.response["_output"] = dataclasses.asdict(chat.output)
        if request.conversation:
            self.response["_after"] = chat.history.last_number
        scope = request.conversation or self.response["id"]
        self.task = LeasedTask(runner, "response", self.response["id"], scope, tenant)

    @classmethod
    async def load(
        cls, models: Models, runner: TaskRunner, request: ResponseRequest, context: RequestContext
    ) -> "NewResponse":
        generator = models.choose(request.model, context)
        tenant = context.caller.name
        return cls(generator, runner, request, await load_chat(runner.store.of(tenant), request), tenant)

    async def start(self, context: RequestContext) -> ResponseTurn:
        """Starts the turn. An invalid request raises before anything is stored."""
        if not self.request.background:
            context.cleanup.callback(self.task.stopped.set)  # The turn ends when its client disconnects.
        with blaming_input():
            source = await self._submit(context.owned_by(self.task.cleanup))
        events = EventQueue(wanted=self.request.stream)
        turn = ResponseTurn(self.task, self.response, self._input_items(), source, events)
        turn.announce_creation()
        if turn.uses_store:
            await self.runner.start(self.task, lambda records: self._begin(records, turn), lambda _: turn.run())
        else:
            self.runner.run(self.task, turn.run())
        return turn

    async def start_unstored(self, context: RequestContext) -> ResponseTurn:
        """Prepares a batch row's turn, unstored since the row may be retried. Run it, then call `store_ended`."""
        with blaming_input():
            source = await self._submit(context)
        turn = ResponseTurn(self.task, self.response, self._input_items(), source, EventQueue(wanted=False))
        turn.uses_store = False
        return turn

    def store_ended(self, turn: ResponseTurn, records: Records) -> None:
        if self.request.store:
            records.add("response", [turn.response], follows=self.request.previous_response_id or "")
            records.add("item", turn.input_items, self.task.name)
            records.add("output", turn.output.items, self.task.name)

    async def _submit(self, context: RequestContext) -> ResumableReply:
        self.generator.admit(context)  # A request that is over a limit is not worth tokenizing.
        job, parameters = await prepare_turn(self.generator, self.chat.turn, self.runner.store.of(context.caller.name))
        if self.request.prewarms:
            parameters.max_tokens = 0
        return ResumableReply.begin(self.generator, self.generator.reply(job, parameters, context))

    def _input_items(self) -> list[Json]:
        """Returns the new items to store. A compaction trigger is a command, and not part of the history."""
        return [item for item in self.chat.history.new if item["type"] != "compaction_trigger"]

    def _begin(self, records: Records, turn: ResponseTurn) -> None:
        if conversation := self.request.conversation:
            states.require_idle(records, conversation)
            states.require_unchanged(records, conversation, self.response["_after"])
        if self.request.store:
            records.add("response", [self.response], follows=conversation or self.request.previous_response_id or "")
            records.add("item", turn.input_items, self.task.name)
        if self.request.background:
            self.task.claim(records, turn.source.first_checkpoint)
            records.events.add(turn.log.unsent)
        else:
            self.task.claim(records)


async def resume_response(models: Models, task: LeasedTask) -> None:
    def load(records: Records) -> tuple[Json, list[Json], int]:
        response = records.get("response", task.name)
        input_items = list(records.newest_first("item", task.name))[::-1]
        return response, [public_fields(item) for item in input_items], records.events.length(task.name)

    response, input_items, event_count = await task.store.read(load)
    source = ResumableReply.resume(models, response["model"], await task.load_checkpoints(), context_of(task))
    turn = ResponseTurn(task, response, input_items, source, EventQueue(wanted=False))
    await turn.catch_up(event_count)
    await turn.run()
