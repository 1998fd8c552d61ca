"""Two ingress replicas on PostgreSQL. The last test kills everything."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import psutil
import pytest
from conversing import ENDLESS, TEXT, saying, texts
from servers import Server, wait_for

pytestmark = pytest.mark.slow
SEEDED = {"input": "a", "max_output_tokens": 300, "extra_body": ENDLESS | {"seed": 7}}


@pytest.fixture(scope="module")
def flags(checkpoint, postgres):
    return [checkpoint("v3"), "--database-url", postgres.new_database(), "--heartbeat-timeout", 4, "--dtype", "float32"]


@pytest.fixture(scope="module")
def server(flags):
    with Server(*flags, "--ingress-replicas", 2) as server:
        yield server


@pytest.fixture
def ask(server):
    thread = server.strict.beta.threads.create(messages=[{"role": "user", "content": TEXT}])
    assistant = server.strict.beta.assistants.create(model=server.model)
    return {"thread_id": thread.id, "assistant_id": assistant.id, "extra_body": ENDLESS}


def test_of_many_that_race_to_start_a_run_one_wins_and_any_replica_cancels_it(server, ask):
    runs, thread = server.strict.beta.threads.runs, ask["thread_id"]

    def start(_):
        with contextlib.suppress(openai.BadRequestError):
            return runs.create(**ask, truncation_strategy={"type": "last_messages", "last_messages": 1})

    with ThreadPoolExecutor(12) as pool:
        for _ in range(6):
            [run] = filter(None, pool.map(start, range(12)))
            runs.cancel(run.id, thread_id=thread)
            assert runs.poll(run.id, thread_id=thread).status == "cancelled" and wait_for(server.idle)


def test_a_lost_database_is_a_503_or_an_error_event_and_generation_carries_on(server, ask, postgres):
    runs = server.strict.beta.threads.runs
    with runs.stream(**ask, max_completion_tokens=600) as stream:
        next(stream.text_deltas)
        postgres.stop()
        try:
            with pytest.raises(openai.APIError, match="store cannot be used"):
                stream.until_done()
            assert server.request("/v1/threads", {})[0] == 503
            assert wait_for(lambda: server.request("/health") == (200, {"status": "ok", "store": "unavailable"}))
            assert server.strict.responses.create(input="a", store=False, max_output_tokens=2).usage.output_tokens
        finally:
            postgres.start()
    run = runs.poll(stream.current_run.id, thread_id=ask["thread_id"])
    assert (run.status, run.usage.completion_tokens) == ("incomplete", 600)
    assert runs.create_and_poll(**ask, response_format=saying(1)).status == "completed"
    assert wait_for(lambda: "The store works again." in server.log)
    assert "db-secret" not in server.log


def read_on(stream, events):
    """Whether the stream reached the response's last event."""
    with contextlib.suppress(openai.APIError, httpx2.HTTPError), stream:
        for event in stream:
            events.append(event)
    return events[-1].type == "response.incomplete"


def join_again(responses, events):
    with contextlib.suppress(openai.APIError):  # The proxy may not have noticed the death yet.
        stream = responses.retrieve(events[0].response.id, stream=True, starting_after=events[-1].sequence_number)
        return read_on(stream, events)


def test_the_streams_of_a_killed_replica_are_joined_again_and_say_what_an_undisturbed_one_does(server):
    responses = server.strict.responses
    undisturbed = responses.create(**SEEDED).output_text
    victim, _ = server.named(":Ingress")
    streams = [responses.create(**SEEDED, background=True, stream=True) for _ in range(4)]  # Serve deals them out.
    heard = [list(itertools.islice(stream, 8)) for stream in streams]
    victim.kill()
    broken = [events for stream, events in zip(streams, heard, strict=True) if not read_on(stream, events)]
    assert broken
    for events in broken:
        wait_for(functools.partial(join_again, responses, events))
    for events in heard:
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == undisturbed


def test_after_everything_is_killed_what_was_acknowledged_is_there_and_the_work_goes_on(server, ask, flags, postgres):
    undisturbed = server.strict.responses.create(**SEEDED).output_text
    run = server.strict.beta.threads.runs.create(**ask, max_completion_tokens=150)
    with server.strict.responses.create(**SEEDED, background=True, stream=True) as stream:
        events = list(itertools.islice(stream, 8))
    for process in server.processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    postgres.stop()
    postgres.start()
    with Server(*flags) as again:
        threads = again.strict.beta.threads
        assert join_again(again.strict.responses, events)
        assert threads.runs.poll(run.id, thread_id=run.thread_id).usage.completion_tokens == 150
        assert threads.runs.create_and_poll(**ask, response_format=saying(1)).status == "completed"
        messages = list(threads.messages.list(run.thread_id))
        assert f"Taking over the response {events[0].response.id}" in again.log
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.output_text == undisturbed
    assert texts([messages[0], messages[-1]]) == ["1", TEXT]
