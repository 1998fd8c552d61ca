"""The work that a release left half done in its store, and the models that can finish it.

`dumps/schema-4.sqlite.sql` and `dumps/schema-4.postgresql.sql` are what this script, given that folder, wrote with the
code of the commit 7a89c55. The openai client made every object through the real routes, and the replica then died.
"""

import asyncio
import contextlib
import re
import sqlite3
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import httpx2
import openai
import released
import tiny
from batching import CHAT, jsonl, row
from conversing import TEXT, WEATHER
from engines import open_rank, outputs_of
from postgres import PROGRAMS, Postgres

from latentserve.cluster.api.routes import create_api
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.settings import Settings
from latentserve.cluster.text import formats
from latentserve.workers.protocol.messages import Delivery, Opening, Output

# ruff: noqa: RUF001 (DeepSeek's markers do have those bars.)
CALLS = {
    "V3": "<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n"
    '```json\n{"city": "Zürich"}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>',
    "V3_1": '<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{"city": "Zürich"}'
    "<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    "DSML": '<｜DSML｜function_calls>\n<｜DSML｜invoke name="weather">\n<｜DSML｜parameter name="city" string="true">'
    "Zürich</｜DSML｜parameter>\n</｜DSML｜invoke>\n</｜DSML｜function_calls>",
    "KIMI": "<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>"
    '{"city": "Zürich"}<|tool_call_end|><|tool_calls_section_end|>',
    "GLM": "<tool_call>weather<arg_key>city</arg_key><arg_value>Zürich</arg_value></tool_call>",
    "MISTRAL": '[TOOL_CALLS]weather[ARGS]{"city": "Zürich"}',
    "HERMES": '<tool_call>\n{"name": "weather", "arguments": {"city": "Zürich"}}\n</tool_call>',
}
# By a request's seed: what the scripted model says, and the text before which the replica died, if it did.
SAID, THINKING, RUN, WAITING_RUN, FIRST_CALL, FIRST_ROW, REAL = 1, 2, 3, 4, 10, 100, 200
ROWS = range(FIRST_ROW, FIRST_ROW + 6)
SCRIPTS = {
    SAID: ("Yes.", None),
    THINKING: ("Let me think.</think>A 🦩.", "think."),
    RUN: ("It rains in Bern.", "in Bern"),
    WAITING_RUN: (CALLS["HERMES"], None),
    **{seed: (f"I will look.{call}", "rich") for seed, call in enumerate(CALLS.values(), FIRST_CALL)},
    **{seed: (f"Answer {seed}", "Answer" if seed % 2 else None) for seed in ROWS},
}
REAL_TOKENS, REAL_TOKENS_STORED = 24, 10
LETTERS = {str(token): 100 for token in tiny.byte_tokenizer().convert_tokens_to_ids(list("abcdefghijklmnop"))}
REAL_REQUEST = {
    "model": "real", "input": "Hi", "max_output_tokens": REAL_TOKENS, "temperature": 0.2,
    "extra_body": {"seed": REAL, "logit_bias": LETTERS},
}  # fmt: skip


class Router:
    """In place of the router. With `dying`, each reply gets only as far as it had when the replica died."""

    can_generate = ready = True
    longest = 4096

    def __init__(self, language, dying):
        self.language = language
        self.dying = dying
        self.metrics = mock.Mock()
        self.news = Delivery([], slots=8)
        self.submits = []

    def admit(self, tenant):
        pass

    def abort(self, key):
        pass

    def submit(self, submit, sink):
        self.submits.append(submit)
        sink.put(self.outputs(submit))


class ScriptedRouter(Router):
    def outputs(self, submit):
        text, cut = SCRIPTS.get(submit.sampling.seed, SCRIPTS[SAID])
        tokens, finish = [*self.tokens(text), self.language.model.end_tokens[0]], "stop"
        if self.dying and cut:
            tokens, finish = self.tokens(text[: text.rindex(cut)]), None
        done = len(submit.generated)
        assert submit.generated == tokens[:done]
        opening = None if done else Opening(0.0, 0, [], "scripted")
        return [Output(submit.key, done, tokens[done:], finish, opening=opening)] if tokens else []

    def tokens(self, text):
        return self.language.tokenizer.backend.encode(text, add_special_tokens=False).ids


class RealRouter(Router):
    def outputs(self, submit):
        [outputs] = outputs_of(open_rank("real").engine, [submit])
        return outputs[:REAL_TOKENS_STORED] if self.dying else outputs


def write_models():
    """In the working folder, because a checkpoint in the store names its model's path."""
    for name in ("real", "scripted"):
        tiny.byte_tokenizer().save_pretrained(released.write_checkpoint("latent", Path(name)))
    tiny.configure(Path("scripted"), max_position_embeddings=Router.longest)
    Path("keys.yaml").write_text("- {name: ada, key: key-of-ada}")


class Replica:
    def __init__(self, settings, dying=False):
        settings = settings.model_copy(update={"api_key_file": "keys.yaml"})
        self.scripted = generator_of(settings, "scripted", ScriptedRouter, dying)
        self.real = generator_of(settings, "real", RealRouter, dying)
        api = create_api(Models(self.scripted.settings, [self.scripted, self.real]))
        self.runner = api.state.runner
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(api))
        self.plain = openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="plain", http_client=http)
        self.ada = self.plain.with_options(api_key="key-of-ada")

    async def die(self):
        for task in self.runner.spawned:
            task.cancel()
        await asyncio.wait(self.runner.spawned)
        await asyncio.to_thread(self.runner.store.threads.shutdown)
        self.runner.store.engine.dispose()


def generator_of(settings, model, router, dying):
    settings = settings.model_copy(update={"model": model})
    language = Language(settings)
    return Generator(settings, language, router(language, dying))


def named(name, seed=None):
    """The test finds an object by its name."""
    return {"metadata": {"name": name}} | ({"extra_body": {"seed": seed}} if seed else {})


async def make_objects(replica):
    plain, ada = replica.plain, replica.ada
    await plain.files.create(file=("notes.bin", bytes(range(256))), purpose="user_data")
    await ada.files.create(
        file=("brief.txt", b"Soon gone."), purpose="user_data", expires_after={"anchor": "created_at", "seconds": 3600}
    )
    await plain.files.delete((await plain.files.create(file=("deleted.txt", b"Gone."), purpose="user_data")).id)
    talk = await ada.conversations.create(items=[{"role": "user", "content": TEXT}], **named("talk"))
    await ada.responses.create(input="One", conversation=talk.id, **named("in talk"))
    first = await plain.responses.create(input="First", **named("first"))
    await plain.responses.create(input="Second", previous_response_id=first.id, **named("second"))


async def begin_work(replica):
    plain, ada = replica.plain, replica.ada
    await plain.responses.create(background=True, metadata={"name": "real"}, **REAL_REQUEST)
    await ada.responses.create(
        input="Think.", background=True, reasoning={"effort": "high"}, **named("thinking", THINKING)
    )
    tools = [{"type": "function", **WEATHER}]
    for seed, family in enumerate(CALLS, FIRST_CALL):
        replica.scripted.language.template.format = getattr(formats, family)
        await plain.responses.create(input="Rain?", background=True, tools=tools, **named(family, seed))

    tools = [{"type": "function", "function": WEATHER}]
    assistant = await plain.beta.assistants.create(model="scripted", name="Keeper", tools=tools, **named("assistant"))
    thread = {"messages": [{"role": "user", "content": TEXT}]}
    for name, seed in {"run": RUN, "waiting run": WAITING_RUN}.items():
        await plain.beta.threads.create_and_run(assistant_id=assistant.id, thread=thread, **named(name, seed))

    rows = [*(row(f"row {seed}", seed=seed) for seed in ROWS), b"not JSON"]
    file = await ada.files.create(file=("in.jsonl", jsonl(rows)), purpose="batch")
    await ada.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h", **named("batch"))


async def fill(settings):
    replica = Replica(settings, dying=True)
    await make_objects(replica)
    await begin_work(replica)
    await asyncio.sleep(5)  # Until all that the models have said is stored.
    await replica.die()


def dump_sqlite():
    asyncio.run(fill(Settings(data_dir="data", api_key="plain")))
    return "".join(f"{line}\n" for line in list(sqlite3.connect("data/store.sqlite").iterdump())[1:-1])


def dump_postgresql():
    server = Postgres()
    try:
        url = server.new_database()
        asyncio.run(fill(Settings(database_url=url, api_key="plain")))
        dump = subprocess.check_output([PROGRAMS / "pg_dump", "--inserts", "--no-owner", url], text=True)
    finally:
        server.stop()
    statements = re.sub(r"^(--|\\|SET |SELECT pg_catalog.set_config).*\n", "", dump, flags=re.MULTILINE)
    return re.sub(r";\n+", ";\n", statements.lstrip())


if __name__ == "__main__":
    dumps = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_models()
        (dumps / "schema-4.sqlite.sql").write_text(dump_sqlite())
        (dumps / "schema-4.postgresql.sql").write_text(dump_postgresql())
