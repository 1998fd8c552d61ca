"""Runs and background responses outlive their replicas, and a response's stream can be joined from any."""

import asyncio
import contextlib
import functools
import json
import resource
import threading

import openai
import psycopg
import pytest
import sqlalchemy as sa
import tiny_vision
from conversing import WEATHER, texts, writing
from replicas import Replica, ScriptedRouter, until

from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.settings import Settings
from latentserve.cluster.store import database, group_commit, tables, tasks
from latentserve.workers.protocol.messages import Output

HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
CALLS = [("weather", '{"city": "Zürich"}'), ("weather", '{"city": "Bern"}')]
on_sqlite = pytest.mark.parametrize("settings", ["sqlite"], indirect=True)


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


@pytest.fixture(scope="module")
def language(checkpoint):
    return Language(Settings(model=str(checkpoint("v3"))))


@pytest.fixture
def start(settings, language, monkeypatch):
    monkeypatch.setattr(tasks, "TICK", 0.02)
    monkeypatch.setattr(tasks, "RENEWAL_SECONDS", 0.03)
    started = []

    def start(language=language, **changes):
        started.append(Replica(settings.model_copy(update=changes), language))
        return started[-1]

    yield start
    for replica in started:
        replica.store.threads.shutdown()
        replica.store.engine.dispose()


@pytest.fixture
def script(language):
    return lambda text: [*language.tokenizer.encode(text, False), min(language.model.end_tokens)]


async def begin(replica, **fields):
    return (await replica.client.responses.create(input="Hello", background=True, **fields)).id


async def begin_run(replica, **fields):
    assistant = await replica.client.beta.assistants.create(model=Settings().name)
    run = await replica.client.beta.threads.create_and_run(assistant_id=assistant.id, thread=HELLO, **fields)
    return {"run_id": run.id, "thread_id": run.thread_id}


async def ended_run(replica, run):
    runs = replica.client.beta.threads.runs
    while (found := await runs.retrieve(**run)).status in ("queued", "in_progress", "cancelling"):
        await asyncio.sleep(0.01)
    return found


async def join(replica, name, **options):
    return [event async for event in await replica.client.responses.retrieve(name, stream=True, **options)]


async def pass_along(replica, start, tokens, cuts):
    """Kill a replica after each cut, and return the one that says the rest."""
    first = None
    for cut in cuts:
        await replica.say(tokens, cut)
        first = first or replica.router.submits[0]
        await replica.kill()
        replica = start()
        await until(lambda router=replica.router: router.submits)
        [again] = replica.router.submits
        assert (again.prompt, again.sampling) == (first.prompt, first.sampling)
        assert (again.generated, again.weights) == (tokens[:cut], "weights")
    await replica.router.say(tokens)
    return replica


def deltas(events, kind):
    return "".join(event.delta for event in events if event.type == f"response.{kind}.delta")


def count_rows(replica, table):
    return replica.store.transact(
        lambda records: records.execute(sa.select(sa.func.count()).select_from(table)).scalar()
    )


@on_sqlite
@pytest.mark.parametrize("begin_work", [begin, begin_run])
@in_loop
async def test_work_goes_on_with_its_own_model_where_another_has_the_same_weights(
    start, script, settings, language, begin_work
):
    old = start()
    await begin_work(old)
    await old.say(script("Hello there."), 2)
    await old.kill()
    new = start()
    twin = Generator(settings.model_copy(update={"served_model_name": ("twin",)}), language, ScriptedRouter())
    new.api.state.models.generators.insert(0, twin)
    await until(lambda: new.router.submits or twin.router.submits)
    assert (len(new.router.submits), twin.router.submits) == (1, [])


@in_loop
async def test_reasoning_text_and_calls_go_on_across_three_deaths_with_no_event_lost(start, script, language):
    said = "Hmm.</think>A 🦩." + language.template.format.write(CALLS)
    tokens = script(said)
    inside = [len(script(said[: said.index(mark)])) + 1 for mark in ("</think>", "🦩", "rich")]
    watcher = start()
    watcher.router.can_generate = False
    first = start()
    name = await begin(first, reasoning={"effort": "high"}, tools=[{"type": "function", **WEATHER}])
    watching = asyncio.create_task(join(watcher, name))
    last = await pass_along(first, start, tokens, inside)
    events = await watching

    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (deltas(events, "reasoning_text"), deltas(events, "output_text")) == ("Hmm.", "A 🦩.")
    assert deltas(events, "function_call_arguments") == "".join(arguments for _, arguments in CALLS)
    response = await last.client.responses.retrieve(name)
    assert (response.status, response.output_text, events[-1].response) == ("completed", "A 🦩.", response)
    assert [(call.name, call.arguments) for call in response.output[2:]] == CALLS
    added = [event.item for event in events if event.type == "response.output_item.added"]
    assert [item.id for item in added] == [item.id for item in response.output]
    assert [call.call_id for call in added[2:]] == [call.call_id for call in response.output[2:]]
    assert (response.usage.output_tokens, response.usage.input_tokens_details.cached_tokens) == (len(tokens), 16)

    for after in (0, 7, len(events) - 1, len(events) + 5):
        assert await join(last, name, starting_after=after) == events[after + 1 :]
    async with last.client.responses.stream(response_id=name, starting_after=7) as stream:
        assert [event.sequence_number async for event in stream] == list(range(8, len(events)))
        assert (await stream.get_final_response()).output_text == "A 🦩."
    assert count_rows(last, tables.checkpoints) == 0
    await last.client.responses.delete(name)
    assert count_rows(last, tables.events) == 0


@on_sqlite
@in_loop
async def test_reasoning_that_a_budget_has_closed_stays_closed_after_a_death(start, script):
    thought = script("Hmm")[:-1]
    closed = thought + script("</think>")[:-1]
    first = start()
    name = await begin(first, extra_body={"thinking_token_budget": len(thought)}, top_logprobs=1)
    await first.say(script("Hmm, and more"), len(thought))
    await first.kill()
    second = start()
    await until(lambda: second.router.submits)
    assert second.router.submits[0].generated == closed
    await second.router.say(closed + script("No."))
    reasoning, message = (await join(second, name))[-1].response.output
    assert (reasoning.content[0].text, message.content[0].text) == ("Hmm", "No.")
    assert "".join(entry.token for entry in message.content[0].logprobs) == "No."


@on_sqlite
@in_loop
async def test_log_probabilities_summaries_and_namespaces_go_on_across_deaths(start, script, language):
    thought = "Hmm.</think>"
    said = thought + "A 🦩." + language.template.format.write([("east.weather", CALLS[0][1])])
    inside = [len(script(said[: said.index(mark)])) + 1 for mark in ("</think>", "🦩")]
    east = {"type": "namespace", "name": "east", "description": "", "tools": [{"type": "function", **WEATHER}]}
    first = start()
    name = await begin(first, reasoning={"effort": "high", "summary": "auto"}, tools=[east], top_logprobs=1)
    events = await join(await pass_along(first, start, script(said), inside), name)

    reasoning, message, call = events[-1].response.output
    assert deltas(events, "reasoning_summary_text") == reasoning.summary[0].text == "Hmm."
    assert (call.namespace, call.name) == ("east", "weather")
    positions = range(len(script(thought)) - 1, len(script(thought + "A 🦩.")) - 1)
    streamed = [entry for event in events if event.type == "response.output_text.delta" for entry in event.logprobs]
    for entries in (message.content[0].logprobs, streamed):
        assert [entry.logprob for entry in entries] == [-position / 4 for position in positions]


@on_sqlite
@in_loop
async def test_a_stop_string_that_spans_a_death_stops_and_the_conversation_gets_the_turn(start, script):
    first = start()
    talk = (await first.client.conversations.create()).id
    name = await begin(first, conversation=talk, text=writing("any"), extra_body={"stop": "STOP"})
    last = await pass_along(first, start, script("Go STOP on"), [len("Go ST")])
    assert deltas(await join(last, name), "output_text") == "Go "
    assert last.router.submits[0].sampling.grammar
    assert [item.content[0].text async for item in last.client.conversations.items.list(talk)] == ["Go ", "Hello"]


@on_sqlite
@in_loop
async def test_a_run_goes_on_with_its_one_message_and_its_calls_and_again_after_their_outputs(start, script, language):
    said = "Let me see." + language.template.format.write(CALLS)
    first = start()
    run = await begin_run(first, tools=[{"type": "function", "function": WEATHER}])
    last = await pass_along(first, start, script(said), [4, len(script(said[: said.index("rich")]))])
    calls = (await ended_run(last, run)).required_action.submit_tool_outputs.tool_calls
    assert [(call.function.name, call.function.arguments) for call in calls] == CALLS

    last.router.submits.clear()
    outputs = [{"tool_call_id": call.id, "output": "Rain."} for call in calls]
    await last.client.beta.threads.runs.submit_tool_outputs(**run, tool_outputs=outputs)
    last = await pass_along(last, start, script("It rains."), [2, 5])
    ended = await ended_run(last, run)
    assert (ended.status, ended.usage.completion_tokens) == ("completed", len(script(said) + script("It rains.")))
    threads = last.client.beta.threads
    assert texts((await threads.messages.list(run["thread_id"])).data) == ["It rains.", "Let me see.", "Hello"]
    assert [step.status for step in (await threads.runs.steps.list(**run)).data] == ["completed"] * 3


@on_sqlite
@in_loop
async def test_work_that_outlasts_three_takeovers_fails_at_the_next_death(start):
    replica = start()
    name = await begin(replica)
    run = await begin_run(replica)
    for _ in range(1 + 3):
        await until(lambda router=replica.router: len(router.submits) == 2)
        await replica.kill()
        replica = start()
    events = await join(replica, name)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[-1].type, events[-1].response.error.code) == ("response.failed", "server_error")
    assert ((await ended_run(replica, run)).status, replica.router.submits) == ("failed", [])


@on_sqlite
@in_loop
async def test_graceful_stops_hand_work_over_at_once_and_are_not_counted(start, script):
    tokens = script("One by one.")
    replica = start(heartbeat_timeout=3600)
    name = await begin(replica)
    for cut in range(1, 5):
        await replica.say(tokens, cut)
        replica.router.drain()
        with pytest.raises(openai.APIError, match="shutting down"):
            await join(replica, name)
        replica = start(heartbeat_timeout=3600)
    await replica.router.say(tokens)
    assert (await join(replica, name))[-1].response.output_text == "One by one."


@in_loop
async def test_work_that_no_one_holds_is_cancelled_with_its_text_or_deleted(start, script):
    async def orphan(beginning):
        replica = start()
        begun = await beginning(replica)
        await replica.say(script("Partly said"), 6)
        await replica.kill()
        return begun

    other = start()
    other.router.can_generate = False
    client = other.client
    name = await orphan(begin)
    response = await client.responses.cancel(name)
    assert (response.status, response.output_text) == ("cancelled", "Partly")
    assert (await join(other, name))[-1].response == response

    run = await orphan(begin_run)
    await client.beta.threads.runs.cancel(**run)
    assert (await ended_run(other, run)).status == "cancelled"
    assert texts((await client.beta.threads.messages.list(run["thread_id"])).data) == ["Partly", "Hello"]

    await client.responses.delete(name)
    await client.responses.delete(await orphan(begin))
    await client.beta.threads.delete((await orphan(begin_run))["thread_id"])
    talk = (await client.conversations.create()).id
    await client.responses.delete(await orphan(functools.partial(begin, conversation=talk)))
    await until(lambda: not count_rows(other, tables.leases))
    assert (count_rows(other, tables.checkpoints), count_rows(other, tables.events)) == (0, 0)
    assert other.router.submits == []


@in_loop
async def test_a_replica_that_was_only_slow_adds_nothing_once_its_work_is_taken_over(start, script, monkeypatch):
    tokens = script("Said once.")
    with monkeypatch.context() as patch:
        for duty in ("_renew", "_stop_unwanted"):
            patch.setattr(tasks.TaskRunner, duty, lambda self: asyncio.sleep(0))
        slow = start()
    slow.router.can_generate = False
    name = await begin(slow)
    await slow.say(tokens, 3)
    await slow.store.write(lambda records: records.execute(tables.leases.update().values(deadline=0)))
    successor = start()
    await until(lambda: successor.router.submits)
    await slow.router.say(script("Said twice."), 9)
    await until(lambda: not slow.runner.leased)
    await successor.router.say(tokens)
    assert deltas(await join(slow, name), "output_text") == "Said once."


@on_sqlite
@in_loop
async def test_an_event_that_could_not_be_stored_is_not_shown_and_the_work_goes_on_later(start, script, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(database, "OUTAGE_SECONDS", 0.05)
    tokens = script("Kept, lost.")
    replica = start()
    body = {"input": "Hello", "background": True, "stream": True}
    streaming = asyncio.create_task(replica.http.post("/v1/responses", json=body))
    await replica.say(tokens, 5)
    with monkeypatch.context() as patch:
        patch.setattr(group_commit, "add_all", full)
        patch.setattr("latentserve.cluster.store.leases.Leases.touch", full)
        await replica.router.say(tokens, 8)
        lines = (await streaming).text.splitlines()
        health = await replica.http.get("/health")
        assert (health.status_code, health.json()) == (200, {"status": "ok", "store": "unavailable"})
        assert "No space left" in (await replica.http.get("/v1/cluster")).json()["store"]["error"]
    *shown, error = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")]
    assert (error["code"], "sequence_number" in error) == ("store_unavailable", False)
    assert "".join(event.get("delta", "") for event in shown) == "Kept,"

    await replica.router.say(tokens)
    rest = await join(replica, shown[0]["response"]["id"], starting_after=shown[-1]["sequence_number"])
    assert (deltas(rest, "output_text"), rest[0].sequence_number) == (" lost.", len(shown))
    await until(lambda: replica.store.health.state == "ok")


@on_sqlite
@in_loop
async def test_what_comes_while_the_store_writes_shares_the_next_transaction(start, script, monkeypatch):
    def slowly(batch, records):
        sizes.append(len(batch))
        written.wait(20)
        return add_all(batch, records)

    sizes = []
    written = threading.Event()
    add_all = group_commit.add_all
    replica = start()
    sinks = []
    for _ in range(5):
        name = await begin(replica)
        sinks.append((replica.router.submits[-1].key, replica.router.sink))
    while count_rows(replica, tables.events) < 5 * 3:
        await asyncio.sleep(0.01)
    monkeypatch.setattr(group_commit, "add_all", slowly)
    tokens = script("x" * 50)
    for position, token in enumerate(tokens):
        for key, sink in sinks:
            sink.put([Output(key, position, [token], "stop" if position == 50 else None)])
            await asyncio.sleep(0)
    written.set()
    assert deltas(await join(replica, name), "output_text") == "x" * 50
    assert sum(sizes) <= 2 * 5
    assert max(sizes) > 1


@on_sqlite
@in_loop
async def test_tokens_are_not_given_to_another_model(start, script):
    first = start()
    name = await begin(first)
    await first.kill()
    other = start(model="another/model")
    assert ((await join(other, name))[-1].type, other.router.submits) == ("response.failed", [])


@on_sqlite
@in_loop
async def test_a_foreground_response_cannot_be_joined_and_fails_with_its_replica(start, script):
    first = start()
    request = asyncio.create_task(first.client.responses.create(input="Hello"))
    await until(lambda: first.runner.leased)
    [name] = [task.name for task in first.runner.leased.values()]
    with pytest.raises(openai.BadRequestError, match="background"):
        await join(first, name)
    await first.kill()
    request.cancel()
    other = start()
    await until(lambda: not count_rows(other, tables.leases))
    assert (await other.client.responses.retrieve(name)).status == "failed"
    with pytest.raises(openai.NotFoundError):
        await join(other, "resp_x")


@contextlib.contextmanager
def outage(settings, request):
    """PostgreSQL stops, or no file can grow."""
    if settings.database_url:
        postgres = request.getfixturevalue("postgres")
        postgres.stop()
        restore = postgres.start
    else:
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        restore = functools.partial(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
    try:
        yield
    finally:
        restore()


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ("sqlite", "run"),
        ("sqlite", "background"),
        ("sqlite", "chat"),
        ("sqlite", "foreground"),
        pytest.param("postgresql", "run", marks=pytest.mark.slow),
    ],
    indirect=["settings"],
)
@in_loop
async def test_a_stream_waits_out_an_outage_of_the_store(start, script, settings, request, kind):
    replica = start()
    assistant = await replica.client.beta.assistants.create(model=Settings().name)
    path, body, ending = {
        "run": ("threads/runs", {"assistant_id": assistant.id, "thread": HELLO}, "thread.run.completed"),
        "background": ("responses", {"input": "Hello", "background": True}, "response.completed"),
        "foreground": ("responses", {"input": "Hello"}, "response.completed"),
        "chat": ("chat/completions", HELLO | {"store": True}, '"stop"'),
    }[kind]
    streaming = asyncio.create_task(replica.http.post(f"/v1/{path}", json=body | {"stream": True}))
    await until(lambda: replica.router.sink and (replica.runner.leased or kind == "chat"))
    with outage(settings, request):
        await replica.router.say(script("Kept."))
        await until(lambda: replica.store.health.fault)
        await asyncio.sleep(0.2)
    text = (await streaming).text
    assert (ending in text, "store_unavailable" in text, len(replica.router.submits)) == (True, False, 1)


@on_sqlite
@in_loop
async def test_a_lease_that_ran_out_in_an_outage_is_left_for_its_owner_to_renew(start, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(tasks.TaskRunner, "_renew", lambda self: asyncio.sleep(0))
        owner = start()
    other = start()
    await begin(owner)
    other.store.health.fail("it was restarted")
    await owner.store.write(lambda records: records.execute(tables.leases.update().values(deadline=1)))
    await until(lambda: not other.store.health.fault)
    await asyncio.sleep(0.2)
    assert not other.router.submits
    other.store.health.recovered_at -= other.runner.lease_seconds
    await until(lambda: other.router.submits)


@pytest.mark.parametrize("settings", ["postgresql"], indirect=True)
@in_loop
async def test_the_locks_of_a_replica_that_froze_in_a_transaction_do_not_block_its_successor(start, monkeypatch):
    monkeypatch.setitem(database.SERVER_TIMEOUTS, "idle_in_transaction_session_timeout", "500ms")
    frozen = start()
    await begin(frozen)
    await frozen.kill()
    with pytest.raises(sa.exc.DBAPIError) as ended, frozen.store.engine.begin() as connection:
        connection.execute(sa.select(tables.leases).with_for_update())
        successor = start()
        await until(lambda: successor.router.submits)
    assert isinstance(ended.value.orig, psycopg.errors.IdleInTransactionSessionTimeout)


@on_sqlite
@in_loop
async def test_a_successor_submits_the_same_image_though_its_file_is_gone(start, tmp_path):
    seeing = Language(Settings(model=str(tiny_vision.write("idefics3", tmp_path))))
    old, data = start(seeing), tiny_vision.picture(20, 30)
    file = await old.client.files.create(file=("a.png", data), purpose="vision")
    asked = [{"role": "user", "content": [{"type": "input_image", "file_id": file.id}]}]
    await old.client.responses.create(input=asked, background=True)
    await old.client.files.delete(file.id)
    new = await pass_along(old, lambda: start(seeing), [40, 41, 42, min(seeing.model.end_tokens)], [2])
    [image] = new.router.submits[0].images
    assert (image,) == old.router.submits[0].images and image.data == data
