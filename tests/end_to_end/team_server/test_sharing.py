"""Named keys on a live server, whose two ingress replicas take requests by turns."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import yaml
from servers import wait_for
from team import KEYS, PLAIN_KEYS

from latentserve.cluster.client import ClientError
from latentserve.cluster.sdk import connect

pytestmark = pytest.mark.slow
PROMPT = list(range(3, 51))


def complete(client, max_tokens=1, stream=False, **fields):
    fields = {"ignore_eos": True} | fields
    return client.completions.create(
        model="first", prompt=PROMPT, max_tokens=max_tokens, stream=stream, extra_body=fields
    )


def status_for(server, key, path="/v1/models", body=None, method=None):
    return server.request(path, body, method, {"Authorization": f"Bearer {key}"})[0]


def test_every_key_is_admitted_and_only_admins_change_the_cluster(server):
    keys = [*PLAIN_KEYS, "key-of-ops", "key-of-red", "wrong"]
    resize = "/v1/cluster", {"groups": 1, "model": "first"}, "PUT"
    assert [status_for(server, key, *resize) for key in keys] == [200, 200, 200, 403, 401]


def test_a_change_of_the_file_reaches_every_replica(server):
    def statuses(key):
        return {status_for(server, key) for _ in range(12)}

    server.keys_file.write_text(yaml.safe_dump([*KEYS, {"name": "guest", "key": "key-of-guest"}]))
    wait_for(lambda: statuses("key-of-guest") == {200})
    server.keys_file.write_text(yaml.safe_dump(KEYS))
    assert wait_for(lambda: statuses("key-of-guest") == {401}) and statuses("key-of-red") == {200}


def test_a_key_has_its_own_objects_prefixes_and_edits(server):
    red, blue = server.client_of("red"), server.client_of("blue")
    with pytest.raises(openai.NotFoundError):
        blue.responses.retrieve(red.responses.create(input="Hello", max_output_tokens=2).id)
    usages = [complete(client, cache_salt="shared").usage for client in (red, red, blue, server.client)]
    assert [usage.prompt_tokens_details.cached_tokens for usage in usages] == [0, 32, 0, 0]
    reds, opss = (connect(server.url, f"key-of-{name}", model="first") for name in ("red", "ops"))
    handle = reds.store(reds.retrieve(PROMPT, "shared"), PROMPT)
    assert opss.retrieve(PROMPT, "shared") is None and reds.retrieve(PROMPT, handle) is not None
    with pytest.raises(ClientError, match="no longer held"):
        opss.create_request([*PROMPT, 1], handle).generate({"max_tokens": 1})


@contextlib.contextmanager
def paused(server):
    """Requests for `first` pile up meanwhile. It must be shorter than a heartbeat's timeout."""
    rank = psutil.Process(server.groups_of("first")[0]["ranks"][0]["pid"])
    rank.suspend()
    try:
        yield
    finally:
        rank.resume()


def test_a_limit_on_requests_in_flight_holds_across_replicas(server):
    def statuses():
        """A request that is admitted is then refused for its empty prompt."""
        return {status_for(server, "key-of-small", "/v1/completions", {"prompt": ""}) for _ in range(8)}

    with paused(server):
        stream = complete(server.client_of("small"), stream=True)
        assert wait_for(lambda: statuses() == {429})
    assert list(stream) and wait_for(lambda: statuses() == {400})


def test_urgent_requests_and_another_keys_go_ahead_of_a_backlog(server):
    def finish(request, stream):
        list(stream)
        order.append(request)

    order, clients = [], {name: server.client_of(name) for name in ("red", "blue")}
    requests = [("red", 0)] * 4 + [("red", 2)] + [("red", 0)] * 12 + [("blue", 0), ("red", -1)]
    with paused(server):
        streams = [complete(clients[name], 150, stream=True, priority=priority) for name, priority in requests]
        wait_for(lambda: server.request("/v1/cluster")[1]["router"]["waiting"] == len(requests) - 4)
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(finish, requests, streams))
    # They run in five waves of up to four, and a busy client may see two neighbouring waves mixed.
    assert {("blue", 0), ("red", -1)} <= set(order[:12]) and ("red", 2) in order[12:]
