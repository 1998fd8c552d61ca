"""A chat with `store: true` can be read, listed, changed and deleted with the openai client."""

import asyncio

import batching
import openai
import pytest
from conversing import TEXT, WEATHER
from scripted import THINKER, ScriptedServer, calling

from latentserve.cluster.settings import Settings
from latentserve.cluster.store import retention, tables
from latentserve.cluster.store.database import Store
from latentserve.cluster.store.records import Records

HI = {"model": "model", "messages": [{"role": "user", "content": "Hi"}]}


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def running(request, checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chats")
    (folder / "keys.yaml").write_text("- {name: ada, key: key-of-ada}")
    database = {}
    if request.param == "postgresql":
        database["database_url"] = request.getfixturevalue("postgres").new_database()
    model = {"model": str(checkpoint("v3")), "served_model_name": ["model", "alias"], "chat_template": THINKER}
    keys = {"api_key": "plain", "api_key_file": str(folder / "keys.yaml")}
    server = ScriptedServer(Settings(data_dir=str(folder), **model, **keys, **database))
    server.store = Store(server.settings)
    yield server
    server.stop()
    server.store.engine.dispose()


@pytest.fixture
def scripted(running):
    running.reset()
    running.store.transact(lambda records: records.execute(tables.objects.delete()))
    return running


@pytest.fixture
def chats(scripted):
    """Not strict: the client's type for a stored message allows no role but the assistant's."""
    return openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="plain", max_retries=0).chat.completions


def test_a_stored_chat_is_read_back_as_it_was_answered_and_no_other_is_stored(scripted):
    chats = scripted.client.chat.completions
    scripted.say("One 🦩.", "Two.")
    answered = chats.create(**HI, n=2, logprobs=True, top_logprobs=2, seed=7, store=True, metadata={"a": TEXT})
    stored = chats.retrieve(answered.id).to_dict()
    assert [choice["message"]["content"] for choice in stored["choices"]] == ["One 🦩.", "Two."]
    assert stored == stored | answered.to_dict() | {"metadata": {"a": TEXT}, "seed": 7}
    with pytest.raises(openai.NotFoundError):
        chats.retrieve(chats.create(**HI).id)
    assert [each.to_dict() for each in chats.list()] == [stored]


@pytest.mark.parametrize("field", ["system", "system_prompt", "instructions"])
def test_a_system_prompt_in_a_field_of_its_own_is_stored_as_the_first_message(chats, field):
    answered = chats.create(**HI, store=True, extra_body={field: "Be brief."})
    stored = [(message.role, message.content) for message in chats.messages.list(answered.id)]
    assert stored == [("system", "Be brief."), ("user", "Hi")]


def test_a_streamed_chat_is_readable_as_soon_as_its_last_choice_has_finished(scripted, chats):
    scripted.say("Looking." + calling("weather", '{"city": "Zürich"}'), "No.")
    tools = [{"type": "function", "function": WEATHER}]
    choices = []
    with chats.create(**HI, n=2, tools=tools, logprobs=True, stream=True, store=True) as stream:
        for chunk in stream:
            choices += chunk.choices
            if sum(bool(choice.finish_reason) for choice in choices) == 2:
                stored = chats.retrieve(chunk.id)
                break
    first, second = stored.choices
    [call] = first.message.tool_calls
    assert (stored.object, stored.created, stored.tools) == ("chat.completion", chunk.created, tools)
    assert (first.message.content, first.finish_reason, second.message.content) == ("Looking.", "tool_calls", "No.")
    assert call.function.arguments == '{"city": "Zürich"}'
    assert call.id == next(choice.delta.tool_calls[0].id for choice in choices if choice.delta.tool_calls)
    assert "".join(entry.token for entry in second.logprobs.content) == "No.</s>"


def test_a_chat_that_cannot_be_stored_does_not_end_as_a_success(chats, monkeypatch):
    def full(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(Records, "add", full)
    monkeypatch.setattr("latentserve.cluster.store.database.OUTAGE_SECONDS", 0)
    with pytest.raises(openai.InternalServerError, match="No space left"):
        chats.create(**HI, store=True)
    with pytest.raises(openai.APIError, match="No space left"):
        list(chats.create(**HI, store=True, stream=True))
    assert chats.create(**HI).choices[0].message.content == "Yes."


@pytest.mark.parametrize("padding", [0, 20_000], ids=["small", "parsed in a thread"])
def test_the_messages_are_listed_as_they_were_sent(chats, padding):
    parts = [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]
    calls = [{"id": "call_1", "type": "custom", "custom": {"name": "shell", "input": "ls"}}]
    messages = [
        {"role": "developer", "content": TEXT, "name": "ops"},
        {"role": "user", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": calls},
        {"role": "tool", "content": "a.txt", "tool_call_id": "call_1"},
    ]
    name = chats.create(model="model", messages=messages, store=True, extra_body={"padding": "x" * padding}).id
    messages[1] = {"role": "user", "content": "One\nTwo", "content_parts": parts}
    expected = [{"id": f"{name}-{n}", "name": None, "content_parts": None} | each for n, each in enumerate(messages)]
    assert [each.to_dict() for each in chats.messages.list(name, limit=3)] == expected
    assert [each.to_dict() for each in chats.messages.list(name, limit=1, order="desc")] == expected[::-1]


def test_lists_are_filtered_by_model_and_metadata_and_paged_in_either_order(chats):
    metadata = [{"team": "red", "run": "1"}, {"team": "Red"}, {"team": "red", "a[%]": '"_'}, {"run": "red"}, {}]
    names = [chats.create(**HI, store=True, metadata=each).id for each in metadata]

    def listed(**options):
        return [names.index(each.id) for each in chats.list(limit=1, **options)]

    assert listed() == listed(model="model") == listed(model="alias") == [0, 1, 2, 3, 4]
    assert listed(model="other") == listed(metadata={"team": "r%"}) == []
    assert listed(order="desc", after=names[3]) == [2, 1, 0]
    assert listed(metadata={"team": "red"}) == [0, 2]
    assert listed(metadata={"team": "red", "run": "1"}, model="model") == [0]
    assert listed(metadata={"a[%]": '"_'}) == [2]

    assert chats.update(names[4], metadata={"team": "red"}).metadata == {"team": "red"}
    assert chats.update(names[0], metadata=None).metadata == {}
    assert listed(metadata={"team": "red"}, model="model", order="desc") == [4, 2]
    with pytest.raises(openai.BadRequestError):
        chats.update(names[4], metadata={"team": "x" * 513})

    for each in chats.list(limit=2):
        assert chats.delete(each.id).to_dict() == {"id": each.id, "object": "chat.completion.deleted", "deleted": True}
    assert listed() == []
    with pytest.raises(openai.NotFoundError):
        chats.messages.list(names[0])


def test_another_tenant_sees_nothing_of_a_chat(scripted, chats):
    name = chats.create(**HI, store=True).id
    other = scripted.client.with_options(api_key="key-of-ada").chat.completions
    for call in (other.retrieve, other.delete, other.messages.list, lambda name: other.update(name, metadata={})):
        with pytest.raises(openai.NotFoundError):
            call(name)
    own = other.create(**HI, store=True).id
    assert ([each.id for each in other.list()], [each.id for each in chats.list()]) == ([own], [name])


def test_a_batch_stores_the_rows_that_ask_for_it_under_its_own_tenant(scripted, chats):
    ada = scripted.client.with_options(api_key="key-of-ada")
    _, results, _ = batching.run(ada, batching.jsonl([batching.row("kept", store=True), batching.row("not kept")]))
    [stored] = ada.chat.completions.list()
    assert stored.to_dict() == stored.to_dict() | results[0]["response"]["body"]
    assert chats.list().data == []


def test_retention_deletes_a_chat_with_its_messages(scripted, chats):
    chats.create(**HI, store=True)
    scripted.store.transact(lambda records: records.execute(tables.objects.update().values(written=0)))
    recent = chats.create(**HI, store=True).id
    asyncio.run(retention.expire(scripted.store, 3600))
    left = scripted.store.transact(lambda records: [row.id for row in records.execute(tables.objects.select())])
    assert sorted(left) == [recent, f"{recent}-0"]
