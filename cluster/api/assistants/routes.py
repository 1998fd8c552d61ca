"""/v1/assistants and /v1/threads."""

from collections.abc import Callable

from fastapi import APIRouter, Request, Response

from latentserve.cluster.api.assistants import states
from latentserve.cluster.api.assistants.history import chat_fields
from latentserve.cluster.api.assistants.requests import (
    AssistantChange,
    AssistantRequest,
    MessageRequest,
    RunRequest,
    ThreadChange,
    ThreadRequest,
    ToolOutputs,
)
from latentserve.cluster.api.assistants.turn import QUEUED, RunTurn, generator_for
from latentserve.cluster.api.stateful.events import EventQueue
from latentserve.cluster.api.stateful.prompting import Turn, prepare_turn
from latentserve.cluster.api.stateful.stored import (
    OwnStore,
    Page,
    add_child_routes,
    add_object_routes,
    deleted_response,
    object_response,
    own_store,
    within,
)
from latentserve.cluster.api.transport import JsonRoute
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records
from latentserve.cluster.store.tasks import LeasedTask, TaskRunner


def assistant_routes(models: Models, runner: TaskRunner) -> APIRouter:
    routes = APIRouter(prefix="/v1", route_class=JsonRoute)

    async def check(behaviour: Json, request: Request) -> None:
        """A bad schema or tool is refused now, and fails no run later."""
        generator = models.choose(behaviour.get("model"), request.state.context)
        await prepare_turn(generator, Turn(chat_fields(behaviour), "", [], truncate=False), await own_store(request))

    @routes.post("/assistants")
    async def create_assistant(body: AssistantRequest, request: Request, store: OwnStore) -> Response:
        assistant = body.to_object(models.defaults[0].settings.name)
        await check(assistant, request)
        await store.write(lambda records: records.add("assistant", [assistant]))
        return object_response(assistant)

    @routes.get("/assistants")
    async def list_assistants(paging: Page, store: OwnStore) -> Response:
        return object_response(await store.read(lambda records: records.page("assistant", "", paging)))

    @routes.post("/assistants/{name}")
    async def update_assistant(name: str, body: AssistantChange, request: Request, store: OwnStore) -> Response:
        changes = body.given_fields() | dict.fromkeys(body.cleared)
        await check(changes, request)
        return object_response(await store.write(lambda records: records.patch("assistant", name, **changes)))

    @routes.post("/threads")
    async def create_thread(body: ThreadRequest, store: OwnStore) -> Response:
        thread = body.to_object()
        await store.write(lambda records: add_thread(records, thread, body))
        return object_response(thread)

    @routes.post("/threads/{thread}/messages")
    async def create_message(thread: str, body: MessageRequest, store: OwnStore) -> Response:
        [message] = await store.write(lambda records: add_messages(records, thread, [body]))
        return object_response(message)

    @routes.delete("/threads/{thread}/messages/{name}")
    async def delete_message(thread: str, name: str, store: OwnStore) -> Response:
        def delete(records: Records) -> None:
            if within(records, "thread", thread).get("message", name, thread)["status"] == "in_progress":
                raise ApiError("A run is writing this message; cancel the run first.")
            records.delete("message", name, thread)

        await store.write(delete)
        return deleted_response(name, "thread.message.deleted")

    async def take_turn(
        task: LeasedTask, model: str, begin: Callable[[Records], states.Events], stream: bool, request: Request
    ) -> Response:
        context = request.state.context
        generator_for(models, model, context).admit(context)  # A full server says so now, and not by failing the run.
        turn = RunTurn(models, task, EventQueue(wanted=stream), context)
        opening = await runner.start(task, begin, turn.take)
        if stream:
            return turn.events.stream(context)
        return object_response(opening[-1].body)

    async def start_run(thread: str, new_thread: Json | None, body: RunRequest, request: Request) -> Response:
        store = await own_store(request)
        assistant = await store.read(lambda records: records.get("assistant", body.assistant_id))
        run = body.to_object(assistant, thread)
        await check(run, request)
        task = LeasedTask(runner, "run", run["id"], thread, store.tenant)

        def begin(records: Records) -> states.Events:
            events = []
            if new_thread:
                add_thread(records, new_thread, body.thread)
                events.append(states.Event("thread.created", new_thread))
            add_messages(records, thread, body.additional_messages)
            records.add("run", [run], thread)
            task.claim(records, QUEUED)
            return events + states.creation_events(run)

        return await take_turn(task, run["model"], begin, body.stream, request)

    @routes.post("/threads/runs")
    async def create_thread_and_run(body: RunRequest, request: Request) -> Response:
        thread = body.thread.to_object()
        return await start_run(thread["id"], thread, body, request)

    @routes.post("/threads/{thread}/runs")
    async def create_run(thread: str, body: RunRequest, request: Request) -> Response:
        return await start_run(thread, None, body, request)

    @routes.post("/threads/{thread}/runs/{run}/submit_tool_outputs")
    async def submit_tool_outputs(
        thread: str, run: str, body: ToolOutputs, request: Request, store: OwnStore
    ) -> Response:
        model = await store.read(lambda records: run_of(records, thread, run)["model"])
        task = LeasedTask(runner, "run", run, thread, store.tenant)
        outputs = [(each.tool_call_id, each.output) for each in body.tool_outputs]

        def begin(records: Records) -> states.Events:
            events = states.take_outputs(records, run_of(records, thread, run), outputs)
            task.claim(records, QUEUED)
            return events

        return await take_turn(task, model, begin, body.stream, request)

    @routes.post("/threads/{thread}/runs/{run}/cancel")
    async def cancel_run(thread: str, run: str, store: OwnStore) -> Response:
        return object_response(await store.write(lambda records: states.cancel(records, run_of(records, thread, run))))

    @routes.get("/threads/{thread}/runs/{run}/steps")
    async def list_steps(thread: str, run: str, paging: Page, store: OwnStore) -> Response:
        def page(records: Records) -> Json:
            paging.run_id = run_of(records, thread, run)["id"]
            return records.page("step", thread, paging)

        return object_response(await store.read(page))

    @routes.get("/threads/{thread}/runs/{run}/steps/{name}")
    async def retrieve_step(thread: str, run: str, name: str, store: OwnStore) -> Response:
        step = await store.read(lambda records: records.get("step", name, thread))
        if step["run_id"] != run:
            raise ApiError(f"No step found with id {name!r} in that run.", status=404, code="not_found")
        return object_response(step)

    add_object_routes(routes, "assistant")
    add_object_routes(routes, "thread", ThreadChange)
    add_child_routes(routes, "thread", "message", updates=True)
    add_child_routes(routes, "thread", "run", updates=True)
    return routes


def run_of(records: Records, thread: str, run: str) -> Json:
    return within(records, "thread", thread).get("run", run, thread)


def add_thread(records: Records, thread: Json, request: ThreadRequest) -> None:
    records.add("thread", [thread])
    add_messages(records, thread["id"], request.messages)


def add_messages(records: Records, thread: str, requests: list[MessageRequest]) -> list[Json]:
    states.require_idle(records, thread)
    messages = [request.to_object(thread) for request in requests]
    records.add("message", messages, thread)
    return messages
