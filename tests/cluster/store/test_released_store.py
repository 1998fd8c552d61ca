"""A store that a release wrote opens whole, and the work that was half done in it is finished.

The samples are `dumps/schema-4.*.sql`, which `released_store.py` wrote with the code of the commit 7a89c55. One
response in them was begun by a real rank, without --spill-dir, and so holds the fingerprint that it gave the weights.
"""

import asyncio
import json
import time
from types import SimpleNamespace

import openai
import pytest
import released_store as sample
from conversing import TEXT, texts
from paths import DUMPS

from latentserve.cluster.api.batches import job
from latentserve.cluster.settings import Settings
from latentserve.cluster.store import tasks

DOWNTIME = 120  # Seconds. The dead replica's leases have run out, and nothing else has.


def load(store, monkeypatch):
    """Returns the named objects, as the release stored them. Deadlines are moved, so that today's date is no matter."""
    with store.engine.begin() as connection:
        cursor = connection.connection.cursor()
        for statement in (DUMPS / f"schema-4.{store.engine.name}.sql").read_text().split(";\n")[:-1]:
            cursor.execute(statement)
        [restarted] = cursor.execute(f"SELECT max(written) + {DOWNTIME} FROM latentserve_objects").fetchone()
        since = int(time.time()) - restarted
        cursor.execute(f"UPDATE latentserve_objects SET expires = expires + {since} WHERE expires > 0")
        cursor.execute(f"UPDATE latentserve_leases SET deadline = deadline + {since}")
        bodies = cursor.execute("SELECT body FROM latentserve_objects WHERE body != ''").fetchall()
    monkeypatch.setattr(job, "time", SimpleNamespace(time=lambda: time.time() - since))
    objects = [json.loads(body) for [body] in bodies]
    return {each["metadata"]["name"]: SimpleNamespace(**each) for each in objects if each.get("metadata")}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("released"))
        sample.write_models()
    return folder


@pytest.fixture
def restart(store, models, monkeypatch):
    """Calls a check with a replica on the sample, and with the sample's objects."""
    monkeypatch.chdir(models)
    monkeypatch.setattr(tasks, "RENEWAL_SECONDS", 0.05)
    stored = load(store, monkeypatch)

    async def run(checks):
        replica = sample.Replica(Settings(api_key="plain"))
        try:
            async with asyncio.timeout(120):
                while await store.read(lambda records: records.leases.overdue()) or replica.runner.leased:
                    await asyncio.sleep(0.02)
                for check in checks:
                    await check(replica, stored)
        finally:
            await replica.die()

    return lambda *checks: asyncio.run(run(checks))


def test_the_store_of_a_release_opens_whole_and_its_work_is_finished_with_nothing_lost_or_repeated(restart):
    restart(check_objects, check_real_response, check_reasoning, check_calls, check_runs, check_batch)


async def check_objects(replica, stored):
    plain, ada = replica.plain, replica.ada
    [notes] = (await plain.files.list()).data
    [brief] = (await ada.files.list(purpose="user_data")).data
    assert (await plain.files.content(notes.id)).content == bytes(range(256))
    assert (await ada.files.content(brief.id)).content == b"Soon gone."
    items = await ada.conversations.items.list(stored["talk"].id, order="asc")
    assert [item.content[0].text for item in items.data] == [TEXT, "One", "Yes."]
    with pytest.raises(openai.NotFoundError):
        await plain.conversations.retrieve(stored["talk"].id)
    assert (await plain.beta.assistants.retrieve(stored["assistant"].id)).name == "Keeper"

    await plain.responses.create(input="Third", previous_response_id=stored["second"].id)
    prompt = replica.scripted.tokenizer.decode(replica.scripted.router.submits[-1].prompt)
    assert prompt == "user: First\nassistant: Yes.\nuser: Second\nassistant: Yes.\nuser: Third\nassistant: "


async def finished(client, stored):
    """The response, once its events are seen to add up to it."""
    events = [event async for event in await client.responses.retrieve(stored.id, stream=True)]
    response = await client.responses.retrieve(stored.id)
    assert (stored.status, response.error) == ("in_progress", None)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    added = [event.item.id for event in events if event.type == "response.output_item.added"]
    assert added == [item.id for item in response.output]
    for item in response.output:
        deltas = [event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
    return response


async def check_real_response(replica, stored):
    response = await finished(replica.plain, stored["real"])
    [resumed] = replica.real.router.submits
    assert (len(resumed.generated), len(resumed.weights)) == (sample.REAL_TOKENS_STORED, 32)
    undisturbed = await replica.plain.responses.create(**sample.REAL_REQUEST)
    assert (response.output_text, response.usage.output_tokens) == (undisturbed.output_text, sample.REAL_TOKENS)
    assert len(set(response.output_text)) > 3


async def check_reasoning(replica, stored):
    response = await finished(replica.ada, stored["thinking"])
    assert [item.content[0].text for item in response.output] == ["Let me think.", "A 🦩."]


async def check_calls(replica, stored):
    for family, written in sample.CALLS.items():
        response = await finished(replica.plain, stored[family])
        message, call = response.output
        assert (message.content[0].text, call.name) == ("I will look.", "weather"), family
        assert json.loads(call.arguments) == {"city": "Zürich"}, family
        assert response.usage.output_tokens == len(f"I will look.{written}".encode()) + 1


async def check_runs(replica, stored):
    threads = replica.plain.beta.threads
    run, waiting = stored["run"], stored["waiting run"]
    assert (await threads.runs.retrieve(run.id, thread_id=run.thread_id)).status == "completed"
    assert texts((await threads.messages.list(run.thread_id)).data) == ["It rains in Bern.", TEXT]

    [call] = waiting.required_action["submit_tool_outputs"]["tool_calls"]
    outputs = [{"tool_call_id": call["id"], "output": "Sleet."}]
    ended = await threads.runs.submit_tool_outputs_and_poll(
        run_id=waiting.id, thread_id=waiting.thread_id, tool_outputs=outputs
    )
    assert ended.status in ("completed", "requires_action")
    assert "Sleet." in replica.scripted.tokenizer.decode(replica.scripted.router.submits[-1].prompt)


async def check_batch(replica, stored):
    assert stored["batch"].request_counts == {"total": 7, "completed": 3, "failed": 1}
    batch = await replica.ada.batches.retrieve(stored["batch"].id)
    assert (batch.status, batch.request_counts.completed, batch.request_counts.failed) == ("completed", 6, 1)
    results = map(json.loads, (await replica.ada.files.content(batch.output_file_id)).text.splitlines())
    answers = [(each["custom_id"], each["response"]["body"]["choices"][0]["message"]["content"]) for each in results]
    assert answers == [(f"row {seed}", f"Answer {seed}") for seed in sample.ROWS]
    assert json.loads((await replica.ada.files.content(batch.error_file_id)).text)["error"]["line"] == 7
    seeds = [submit.sampling.seed for submit in replica.scripted.router.submits]
    assert sorted(seed for seed in seeds if seed in sample.ROWS) == list(sample.ROWS[1::2])
