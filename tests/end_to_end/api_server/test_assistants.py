"""The openai client's own helpers, with its strict validation on."""

import itertools

import openai
import pytest
from conversing import ENDLESS, TEXT, WEATHER, saying, texts
from servers import wait_for

TOOLS = [{"type": "function", "function": WEATHER}]
UNENFORCEABLE = saying(1) | {"json_schema": {"schema": {"type": "x"}, "strict": True}}


@pytest.fixture(scope="module")
def threads(server):
    return server.strict.beta.threads


@pytest.fixture(scope="module")
def assistant(server):
    return server.strict.beta.assistants.create(
        model=server.model, instructions="Be brief.", response_format=saying(42)
    )


def thread_of(threads, *said):
    return threads.create(messages=[{"role": "user", "content": text} for text in said]).id


def names(stream):
    return [name.removeprefix("thread.") for name, _ in itertools.groupby(event.event for event in stream)]


def test_assistants_are_created_changed_listed_and_deleted(server):
    assistants = server.strict.beta.assistants
    made = assistants.create(model=server.model, name=TEXT, tools=TOOLS, metadata={"a": TEXT}, temperature=0.5)
    changed = assistants.update(made.id, description="New", temperature=None)
    assert changed == assistants.retrieve(made.id) == next(iter(assistants.list(limit=1)))
    assert (changed.name, changed.description, changed.metadata, changed.tools) == (
        TEXT,
        "New",
        {"a": TEXT},
        made.tools,
    )
    assert (made.temperature, changed.temperature) == (0.5, None)
    assert assistants.delete(made.id).deleted
    with pytest.raises(openai.NotFoundError, match="No assistant found"):
        assistants.retrieve(made.id)


def test_messages_page_by_themselves_while_they_are_deleted_and_go_with_their_thread(threads):
    thread = thread_of(threads, *map(str, range(7)))
    last = threads.messages.create(thread, role="assistant", content=[{"type": "text", "text": TEXT}])
    assert threads.messages.update(last.id, thread_id=thread, metadata={"k": "v"}).metadata == {"k": "v"}
    assert threads.update(thread, metadata={"a": "b"}) == threads.retrieve(thread)
    assert texts(threads.messages.list(thread, limit=3, order="asc")) == [*"0123456", TEXT]
    assert (
        sum(threads.messages.delete(m.id, thread_id=thread).deleted for m in threads.messages.list(thread, limit=3))
        == 8
    )
    threads.delete(thread)
    with pytest.raises(openai.NotFoundError):
        threads.messages.list(thread)


def test_a_polled_run_answers_with_the_prompt_that_chat_would_use(server, threads, assistant):
    thread = thread_of(threads, "Hello")
    run = threads.runs.create_and_poll(
        thread_id=thread, assistant_id=assistant.id, additional_instructions="Be kind.",
        additional_messages=[{"role": "user", "content": "Well?"}],
    )  # fmt: skip
    said = [("system", "Be brief.\n\nBe kind."), ("user", "Hello"), ("user", "Well?")]
    messages = [{"role": role, "content": text} for role, text in said]
    prompt = server.request("/tokenize", {"messages": messages, "response_format": saying(42)})[1]
    assert (run.status, run.usage.prompt_tokens) == ("completed", len(prompt["tokens"]))
    [message], [step] = threads.messages.list(thread, run_id=run.id), threads.runs.steps.list(run.id, thread_id=thread)
    assert (texts([message]), message.status, step.step_details.message_creation.message_id) == (
        ["42"],
        "completed",
        message.id,
    )
    assert threads.runs.steps.retrieve(step.id, thread_id=thread, run_id=run.id).usage.to_dict() == run.usage.to_dict()
    assert [each.id for each in threads.runs.list(thread)] == [run.id]


def test_a_streamed_run_calls_a_tool_and_goes_on_in_the_sdks_order(threads, assistant):
    class Handler(openai.AssistantEventHandler):
        def on_tool_call_done(self, call):
            heard.append((call.function.name, call.function.arguments))

        def on_text_done(self, text):
            heard.append(text.value)

    heard, thread = [], {"messages": [{"role": "user", "content": "Rain?"}]}
    ask = {"assistant_id": assistant.id, "tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    with threads.create_and_run_stream(thread=thread, event_handler=Handler(), **ask) as stream:
        assert names(stream) == [
            "created", "run.created", "run.queued", "run.in_progress", "run.step.created", "run.step.in_progress",
            "run.step.delta", "run.requires_action",
        ]  # fmt: skip
    run = stream.current_run
    place, [call] = {"thread_id": run.thread_id, "run_id": run.id}, run.required_action.submit_tool_outputs.tool_calls
    assert heard[0] == ("weather", '{"city": "Zürich"}') == (call.function.name, call.function.arguments)
    with pytest.raises(openai.BadRequestError, match=call.id):
        threads.runs.submit_tool_outputs(tool_outputs=[], **place)
    with pytest.raises(openai.BadRequestError, match="active run"):
        threads.messages.create(run.thread_id, role="user", content="More")
    outputs = [{"tool_call_id": call.id, "output": TEXT}]
    with threads.runs.submit_tool_outputs_stream(tool_outputs=outputs, event_handler=Handler(), **place) as stream:
        assert names(stream)[:4] == ["run.step.completed", "run.queued", "run.in_progress", "run.step.created"]
    *_, first = threads.runs.steps.list(**place)
    assert first.step_details.tool_calls[0].function.output == TEXT

    with threads.runs.stream(
        thread_id=thread_of(threads, "Hi"), assistant_id=assistant.id, event_handler=Handler()
    ) as stream:
        assert names(stream)[3:] == [
            "run.step.created", "run.step.in_progress", "message.created", "message.in_progress", "message.delta",
            "message.completed", "run.step.completed", "run.completed",
        ]  # fmt: skip
    assert [heard[-1]] == texts(stream.get_final_messages()) == ["42"]


def test_a_run_outlives_its_client_and_a_cancel_keeps_the_partial_message(server, threads, assistant):
    thread = thread_of(threads, "Go on.")
    ask = {"thread_id": thread, "assistant_id": assistant.id, "response_format": "auto", "extra_body": ENDLESS}
    with threads.runs.stream(**ask) as stream:
        first = next(stream.text_deltas)
    run = stream.current_run.id
    with pytest.raises(openai.BadRequestError, match=run):
        threads.runs.create(**ask)
    assert threads.runs.cancel(run, thread_id=thread).status == "cancelling"
    assert threads.runs.poll(run, thread_id=thread).status == "cancelled"
    [message] = threads.messages.list(thread, run_id=run)
    assert (message.status, message.incomplete_details.reason) == ("incomplete", "run_cancelled")
    assert texts([message])[0].startswith(first) and wait_for(server.idle)
    short = threads.runs.create_and_poll(**ask, max_completion_tokens=5, truncation_strategy={"type": "auto"})
    assert (short.status, short.incomplete_details.reason, short.usage.completion_tokens) == (
        "incomplete",
        "max_completion_tokens",
        5,
    )


def test_a_thread_longer_than_the_context_follows_its_truncation_setting(threads, assistant):
    def run(**options):
        return threads.runs.create_and_poll(thread_id=thread, assistant_id=assistant.id, **options)

    thread = thread_of(threads, *(f"{number:0100}" for number in range(60)))
    assert 1300 < run().usage.prompt_tokens <= 2560 * 3 / 4
    assert run(truncation_strategy={"type": "last_messages", "last_messages": 3}).usage.prompt_tokens < 400
    assert run(max_prompt_tokens=500).usage.prompt_tokens <= 500
    assert run(max_prompt_tokens=50).incomplete_details.reason == "max_prompt_tokens"
    assert run(truncation_strategy={"type": "last_messages", "last_messages": 50}).last_error.code == "invalid_prompt"


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("assistants", {"tools": [{"type": "code_interpreter"}]}, 400, "'code_interpreter' is not supported"),
        ("assistants", {"response_format": UNENFORCEABLE}, 400, "enforced"),
        ("assistants", b'{"tools": [{"function": {"name": "f", "parameters": {"maximum": 1e999}}}]}', 400, "too large"),
        ("assistants", {"model": "other"}, 404, "'other' does not exist"),
        ("threads", {"tool_resources": {"file_search": {"vector_store_ids": ["a"]}}}, 400, "'file_search'"),
        ("threads", {"metadata": {"k": "v" * 513}}, 400, "512"),
        ("threads/thread_x/messages", {"role": "user", "content": "a"}, 404, "No thread found"),
        ("threads/%00/messages", None, 404, "No thread found"),
        ("threads/runs", {"assistant_id": "asst_x"}, 404, "No assistant found"),
        ("assistants?limit=101", None, 400, "limit"),
        ("responses", {"input": "a", "tool_choice": {"type": "web_search"}}, 400, "'web_search' is not supported"),
        ("responses", {"input": [{"type": "letter"}]}, 400, "'letter' are not supported"),
        ("responses", {"input": "a", "previous_response_id": "resp_x"}, 404, "No response found"),
        ("responses", {"input": "a", "conversation": "conv_x"}, 404, "No conversation found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_bad_request_names_its_cause(server, path, body, status, words):
    found, reply = server.request(f"/v1/{path}", body)
    assert found == status and words in reply["error"]["message"], reply
