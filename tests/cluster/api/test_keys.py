"""Named keys: their file, their limits, and that each sees only its own."""

import itertools
import re
import time

import pytest
from conversing import WEATHER
from pydantic import SecretStr
from scripted import calling
from servers import wait_for

from latentserve.cluster.api import access
from latentserve.cluster.ingress import allowances
from latentserve.cluster.settings.keys import read_keys
from latentserve.workers.protocol.startup import StartupError

KEYS = """
- name: red
  key: key-red
- name: blue
  key: key-blue
- {name: red, key: key-red-again}
- {name: ops, key: key-ops, admin: true}
- {name: thrifty, key: key-thrifty, tokens-per-minute: 100}
- {name: single, key: key-single, max-requests: 1}
"""
HELLO = [{"role": "user", "content": "Hello"}]
ID = re.compile(r"\b[a-z]+_[0-9a-f]{24,32}\b")


@pytest.fixture(scope="module")
def keys_file(tmp_path_factory):
    return tmp_path_factory.mktemp("keys") / "keys.yaml"


@pytest.fixture
def team(scripted_with, keys_file, monkeypatch):
    monkeypatch.setattr(access, "RECHECK_SECONDS", 0)
    keys_file.write_text(KEYS)
    return scripted_with(api_key=("key-plain", "key-plain-too"), api_key_file=str(keys_file))


def client_of(server, name):
    return server.client.with_options(api_key=f"key-{name}")


def send(server, name, method, path, body=None):
    return server.http.request(method, path, json=body, headers={"Authorization": f"Bearer key-{name}"})


def store_one_of_each(server, name):
    """Returns the ID of every object."""
    client = client_of(server, name)
    assistant = client.beta.assistants.create(model="model", tools=[{"type": "function", "function": WEATHER}])
    server.say(calling("weather", '{"city": "Bern"}'))
    run = client.beta.threads.create_and_run_poll(assistant_id=assistant.id, thread={"messages": HELLO})
    [step] = client.beta.threads.runs.steps.list(run.id, thread_id=run.thread_id)
    [message] = client.beta.threads.messages.list(run.thread_id)
    conversation = client.conversations.create(items=HELLO)
    [item] = client.conversations.items.list(conversation.id)
    response = client.responses.create(input="Hello", background=True)
    [output] = wait_for(
        lambda: (found := client.responses.retrieve(response.id)).status == "completed" and found
    ).output
    objects = {"assistant": assistant, "run": run, "step": step, "message": message, "conversation": conversation}
    objects |= {"item": item, "response": response, "output": output}
    return {kind: each.id for kind, each in objects.items()} | {"thread": run.thread_id}


def probes(server, ids, own):
    """A request for every route that takes an ID, in its path, its query or its body."""
    bodies = {"submit_tool_outputs": {"tool_outputs": []}, "items": {"items": HELLO}, "messages": HELLO[0]}
    bodies["runs"] = {"assistant_id": own["assistant"]}
    for template, methods in server.http.get("/openapi.json").json()["paths"].items():
        kinds = re.findall(r"(\w+)s/\{", template)
        if not kinds or not set(kinds) <= ids.keys():
            continue
        # The object itself may also be asked for under a parent of the caller's own.
        for owners in itertools.product(*[(ids, own)] * (len(kinds) - 1), [ids]):
            values = iter([owner[kind] for owner, kind in zip(owners, kinds, strict=True)])
            path = re.sub(r"\{\w+\}", lambda _, values=values: next(values), template)
            for method in methods:
                yield method, path, bodies.get(path.rpartition("/")[2], {}) if method == "post" else None
    yield "get", f"/v1/responses/{ids['response']}?stream=true", None
    for cursor in ("after", "before"):
        yield "get", f"/v1/assistants?{cursor}={ids['assistant']}", None
        yield "get", f"/v1/threads/{own['thread']}/messages?{cursor}={ids['message']}", None
    yield "post", "/v1/threads/runs", {"assistant_id": ids["assistant"]}
    for route in ("", "/input_tokens", "/compact"):
        yield "post", f"/v1/responses{route}", {"previous_response_id": ids["response"], "input": "Hi"}
        yield "post", f"/v1/responses{route}", {"conversation": ids["conversation"], "input": "Hi"}
    for kind in ("item", "output"):
        reference = [{"type": "item_reference", "id": ids[kind]}]
        yield "post", "/v1/responses", {"input": reference}
        yield "post", "/v1/conversations", {"items": reference}
        yield "post", f"/v1/conversations/{own['conversation']}/items", {"items": reference}


@pytest.mark.parametrize(("owner", "other"), [("red", "blue"), ("plain", "red"), ("blue", "ops")])
def test_every_route_answers_for_anothers_object_as_for_one_that_never_was(team, owner, other):
    def answers(ids):
        replies = [send(team, other, *probe) for probe in probes(team, ids, own)]
        return [(reply.status_code, ID.sub("ID", reply.text)) for reply in replies]

    def as_its_owner_sees_them():
        return [send(team, owner, *probe).text for probe in probes(team, theirs, theirs) if probe[0] == "get"]

    theirs, own = store_one_of_each(team, owner), store_one_of_each(team, other)
    before = as_its_owner_sees_them()
    found = answers(theirs)
    assert found == answers({kind: name[:-24] + "0" * 24 for kind, name in theirs.items()})
    assert len(found) > 60 and {status for status, _ in found} == {404}
    assert as_its_owner_sees_them() == before and not any('"not_found"' in text for text in before)
    listed = {assistant.id for assistant in client_of(team, other).beta.assistants.list()}
    assert own["assistant"] in listed and theirs["assistant"] not in listed


@pytest.mark.parametrize(("one", "other"), [("plain", "plain-too"), ("red", "red-again")])
def test_plain_keys_share_their_objects_and_so_do_keys_of_one_name(team, one, other):
    conversation = client_of(team, one).conversations.create()
    assert client_of(team, other).conversations.retrieve(conversation.id) == conversation


def test_no_salt_gives_a_key_anothers_prefixes_and_a_plain_keys_are_where_they_were(team):
    def scope(name, salt):
        send(team, name, "post", "/v1/completions", {"prompt": "Hello", "cache_salt": salt})
        return team.submit.scope

    red = scope("red", "")
    assert (scope("plain", "").salt, scope("plain", "pepper").salt) == ("", "pepper")
    assert red.salt and red == scope("red-again", "")
    assert red not in [scope(name, salt) for name in ("blue", "plain") for salt in ("", "red", red.salt)]


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"])
def test_every_protocol_passes_on_the_priority_and_the_keys_name(team, path):
    body = {"messages": HELLO, "prompt": "Hello"} if path != "/v1/responses" else {"input": "Hello"}
    assert send(team, "red", "post", path, body | {"max_tokens": 9, "priority": -3}).status_code == 200
    assert (team.submit.priority, team.submit.tenant) == (-3, "red")


def test_a_run_passes_on_the_priority_and_the_keys_name(team):
    beta = client_of(team, "red").beta
    assistant = beta.assistants.create(model="model")
    beta.threads.create_and_run_poll(assistant_id=assistant.id, thread={"messages": HELLO}, extra_body={"priority": 4})
    assert (team.submit.priority, team.submit.tenant) == (4, "red")


def test_only_an_admin_changes_the_cluster(team):
    refusal = send(team, "red", "put", "/v1/cluster", {"groups": 2})
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (403, "permission_denied")


@pytest.mark.parametrize("path", ["/start_profile", "/stop_profile"])
def test_a_profile_needs_an_admin_and_the_flag(team, path):
    assert send(team, "red", "post", path, {}).status_code == 403
    refusal = send(team, "ops", "post", path, {})
    assert refusal.status_code == 404 and "--profiler-config" in refusal.text


def test_a_key_that_has_spent_its_tokens_is_told_when_it_may_go_on(team, monkeypatch):
    def ask(name="thrifty"):
        return send(team, name, "post", "/v1/completions", {"prompt": [5] * 40})

    used = [ask().json()["usage"]["total_tokens"] for _ in range(3)]
    refusal = ask()
    assert sum(used[:2]) < 100 < sum(used) and ask("red").status_code == 200
    assert refusal.status_code == 429 and "100 tokens a minute" in refusal.text
    wait = int(refusal.headers["retry-after"])
    later = type("Clock", (), {"monotonic": lambda: time.monotonic() + wait})
    monkeypatch.setattr(allowances, "time", later)
    assert 1 < wait <= 60 and ask().status_code == 200


def test_a_key_with_one_request_at_a_time_is_refused_a_second_and_never_the_next(team):
    client = client_of(team, "single")
    team.say("word " * 3000)
    with client.completions.create(model="model", prompt="a", max_tokens=4000, stream=True) as stream:
        next(stream)
        assert "1 requests in flight" in send(team, "single", "post", "/v1/responses", {"input": "a"}).text
    wait_for(lambda: not team.router.running or all(task.done() for task in team.router.running.values()))
    assert {send(team, "single", "post", "/v1/completions", {"prompt": "a"}).status_code for _ in range(20)} == {200}


def test_the_file_is_read_again_when_it_changes_and_a_bad_one_changes_nothing(team, keys_file):
    def admitted():
        return [name for name in ("plain", "red", "new") if send(team, name, "get", "/v1/models").status_code == 200]

    assert admitted() == ["plain", "red"]
    keys_file.write_text("- {name: new, key: key-new}")
    assert admitted() == ["plain", "new"]
    for damage in (lambda: keys_file.write_text(""), lambda: keys_file.write_text("- name: ["), keys_file.unlink):
        damage()
        assert admitted() == ["plain", "new"]
    keys_file.write_text("[]")
    assert admitted() == ["plain"]


def test_a_file_that_is_half_written_is_not_read(team, keys_file, monkeypatch):
    def admitted():
        return [name for name in ("", "red", "new") if send(team, name, "get", "/v1/models").status_code == 200]

    assert admitted() == ["red"]
    monkeypatch.setattr(access, "RECHECK_SECONDS", 1e-6)
    monkeypatch.setattr(access, "STABLE_CHECKS", 60e6)
    keys_file.write_text("- name: new\n  admin: true\n  key: key-")
    assert admitted() == ["red"]
    keys_file.write_text("- name: new\n  admin: true\n  key: key-new\n")
    monkeypatch.setattr(access, "STABLE_CHECKS", 1)
    assert admitted() == ["new"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_from_windows_in_any_case_reads_like_a_clean_one(tmp_path, encoding):
    text = "- Name: Zoë\r\n  KEY: 0123 \r\n  Admin: Yes\r\n  max_requests:\r\n  tokens-per-minute: 20k\r\n"
    (path := tmp_path / "keys.yaml").write_bytes(text.encode(encoding))
    [key] = read_keys(path)
    assert (key.name, key.key.get_secret_value(), key.admin) == ("Zoë", "0123", True)
    assert (key.max_requests, key.tokens_per_minute) == (None, 20000)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hunter2", "must hold a list"),
        ("- hunter2", "Entry 1 .* needs a `name` and a `key`"),
        ("- hunter2: red", "has a field that is not one of name, key"),
        ("- key: hunter2", "name: Field required"),
        ("- {name: a, key: hunter2, max-requests: 0}", "max-requests: .* greater than or equal to 1"),
        ('- {name: "a\\0", key: hunter2}', "no control characters"),
        ("- {name: a, key: hunter2}\n- {name: b, key: hunter2}", "Entry 2 .* the same key as 'a'"),
        ("- {name: a, key: *hunter2}", "not valid YAML"),
        ("- name: a\n  key: hunter2\n  name: b", "keys.yaml .* line 3: it gives 'name' twice"),
        ("- {name: a, key: hunter2-plain, max-requests: 1}", "Entry 1 .* is also an --api-key"),
    ],
)
def test_a_bad_file_names_the_cause_and_no_key(tmp_path, text, message):
    (path := tmp_path / "keys.yaml").write_text(text)
    with pytest.raises(StartupError, match=message) as caught:
        read_keys(path, [SecretStr("hunter2-plain")])
    assert "hunter2" not in str(caught.value)
