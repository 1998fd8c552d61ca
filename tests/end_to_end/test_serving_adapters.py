"""Adapters on a real server. peft gives the expected replies."""

import json
import os
import shutil
import signal

import anthropic
import batching
import pytest
import tiny
import tiny_adapters
from servers import Server, wait_for

pytestmark = pytest.mark.slow

PROMPT = list(range(3, 43))
TEMPLATE = "{% for each in messages %}{{ each.content }}{% endfor %}"
KEYS = "- {name: trainer, key: sk-admin-0123456789abcdef, admin: true}\n- {name: user, key: sk-user-0123456789abcdef}\n"
LONG = {"temperature": 0, "max_tokens": 400, "ignore_eos": True}


@pytest.fixture(scope="module")
def adapters(checkpoint, tmp_path_factory):
    """Each one's folder, and the start of peft's greedy reply."""
    folders = [tmp_path_factory.mktemp("adapter") for _ in range(3)]
    models = [tiny_adapters.write(checkpoint("llama"), folder, seed) for seed, folder in enumerate(folders)]
    return [(folder, tiny.greedy(model, PROMPT, 8)) for folder, model in zip(folders, models, strict=True)]


@pytest.fixture(scope="module")
def server(checkpoint, adapters, tmp_path_factory):
    keys = tmp_path_factory.mktemp("keys") / "keys.yaml"
    keys.write_text(KEYS)
    flags = ["--dtype", "float32", "--tensor-parallel", 2, "--chat-template", TEMPLATE, "--served-model-name", "base"]
    flags += ["--training-api", "--api-key-file", keys, "--heartbeat-timeout", 4, "--max-loras", 1]
    with Server(checkpoint("llama"), *flags, "--lora-modules", f"first={adapters[0][0]}", key="plain") as server:
        yield server


def change(server, verb, key="plain", **body):
    client = server.client.with_options(api_key=key)._client
    reply = client.post(f"{server.url}/v1/{verb}_lora_adapter", json=body, headers={"x-api-key": key})
    return reply.status_code, reply.text


def reply_of(server, model, max_tokens=8):
    return server.complete(PROMPT, model=model, **LONG | {"max_tokens": max_tokens})["token_ids"]


def test_every_api_names_an_adapter(server, adapters):
    client, messages = server.client, [{"role": "user", "content": "Hello there"}]
    assert [(card.id, card.model_extra.get("parent")) for card in client.models.list()] == [
        ("base", None), ("first", "base"),
    ]  # fmt: skip
    assert reply_of(server, "first") == adapters[0][1] != reply_of(server, "base")

    def texts(model):
        asked = {"model": model, "temperature": 0}
        chat = client.chat.completions.create(messages=messages, max_tokens=16, **asked)
        response = client.responses.create(input=messages, max_output_tokens=16, **asked)
        theirs = anthropic.Anthropic(base_url=server.url, api_key="plain")
        message = theirs.messages.create(model=model, messages=messages, max_tokens=16, extra_body=asked)
        rows = batching.jsonl([batching.row("one", messages=messages, max_tokens=16, **asked)])
        row = batching.run(client, rows)[1][0]["response"]["body"]
        assert {chat.model, response.model, message.model, row["model"]} == {model}
        found = [chat.choices[0].message.content, response.output_text, message.content[0].text]
        return {text.strip() for text in [*found, row["choices"][0]["message"]["content"]]}

    [adapted], [base] = texts("first"), texts("base")
    assert adapted != base


def test_a_refused_load_names_its_cause_and_harms_nothing(server, adapters, tmp_path):
    good = str(adapters[1][0])
    cut, dora = (shutil.copytree(good, tmp_path / name) for name in ("cut", "dora"))
    os.truncate(cut / "adapter_model.safetensors", 1000)
    (dora / "adapter_config.json").write_text(json.dumps({"use_dora": True}))
    for name, path, cause in [
        ("first", cut, "adapter_model.safetensors"), ("first", dora, "DoRA"), ("new", tmp_path, "adapter_config.json"),
        ("new", tmp_path / "absent", "no folder"), ("base", good, "names a model"), ("", good, "lora_name"),
    ]:  # fmt: skip
        status, text = change(server, "load", lora_name=name, lora_path=str(path), load_inplace=True)
        assert status == 400 and cause in text, text
    assert change(server, "load", lora_name="first", lora_path=good)[0] == 400
    assert change(server, "load", "sk-user-0123456789abcdef", lora_name="new", lora_path=good)[0] == 403
    assert change(server, "unload", "sk-user-0123456789abcdef", lora_name="first")[0] == 403
    assert [change(server, "unload", lora_name=name)[0] for name in ("new", "base")] == [404, 404]
    assert reply_of(server, "first") == adapters[0][1] and server.group()["restarts"] == 0


def test_a_stream_keeps_its_weights_through_a_replacement_a_dead_rank_and_a_dead_router(server, adapters, tmp_path):
    folder = shutil.copytree(adapters[1][0], tmp_path / "policy")
    assert change(server, "load", lora_name="policy", lora_path=str(folder))[0] == 200
    expected = reply_of(server, "policy", LONG["max_tokens"])
    assert expected[:8] == adapters[1][1]

    assert server.request("/pause?mode=keep", {})[0] == 200  # So the reply cannot end before the faults.
    fields = {"model": "policy", "prompt": PROMPT, "stream": True, "extra_body": LONG | {"return_token_ids": True}}
    stream = server.client.completions.create(**fields)
    shutil.copytree(adapters[2][0], folder, dirs_exist_ok=True)
    assert change(server, "load", lora_name="policy", lora_path=str(folder), load_inplace=True)[0] == 200
    shutil.rmtree(folder)
    wait_for(server.standby)
    os.kill(server.request("/v1/cluster")[1]["router"]["pid"], signal.SIGKILL)
    os.kill(wait_for(server.ready)[0]["ranks"][1]["pid"], signal.SIGKILL)
    wait_for(lambda: server.ready() and server.group()["restarts"])
    assert server.request("/resume", {})[0] == 200

    assert [token for chunk in stream for token in chunk.choices[0].token_ids or []] == expected
    assert [reply_of(server, name) for name in ("policy", "first")] == [adapters[2][1], adapters[0][1]]
    assert change(server, "unload", lora_name="policy")[0] == 200
    assert server.request("/v1/completions", {"model": "policy", "prompt": PROMPT})[0] == 404


@pytest.mark.starts_ray
def test_an_adapter_is_served_as_the_model_on_every_kind_of_group(adapters):
    folder, expected = adapters[0]
    with Server(folder, "--dtype", "float32", "--prefill-groups", 1, "--prefill-threshold", 16) as server:
        assert [card.id for card in server.client.models.list()] == [str(folder)]
        wait_for(lambda: server.ready(2))
        assert reply_of(server, None) == reply_of(server, str(folder)) == expected
        assert change(server, "load", lora_name="other", lora_path=str(folder))[0] == 404
