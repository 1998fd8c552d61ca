"""What a web page can make its visitor's browser send to a server on the same machine."""

import json

import pytest

from latentserve.cluster.settings.sources import gather
from latentserve.workers.protocol.startup import StartupError

CHAT = json.dumps({"messages": [{"role": "user", "content": "Hi"}]})
PATHS = ["/v1/files", "/files", "/v1/models", "/v1/cluster", "/metrics", "/openapi.json", "/v1/health/x"]


def post(server, path="/v1/chat/completions", **headers):
    """A `text/plain` POST needs no preflight."""
    return server.http.post(path, content=CHAT, headers={"Content-Type": "text/plain"} | headers)


@pytest.fixture
def listing(scripted_with):
    return scripted_with(allowed_origins="https://app.example", allowed_hosts="HTTPS://LLM.example:8443/, *.corp.test")


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://localhost:3000", "http://127.0.0.1", ""])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/messages", "/v1/files"])
def test_a_page_of_another_origin_is_refused_before_any_work(scripted, origin, path):
    reply = post(scripted, path, Origin=origin)
    assert (reply.status_code, scripted.router.submits) == (403, [])
    assert "--allowed-origins" in reply.json()["error"]["message"]


@pytest.mark.parametrize("host", ["other.example", "other.example.:8000", "localhost.other.example", "127.0.0.1.x.io"])
def test_a_name_that_was_pointed_at_this_machine_is_refused(scripted, host):
    replies = [scripted.http.get(path, headers={"Host": host}) for path in PATHS]
    replies.append(post(scripted, Host=host, Origin=f"http://{host}"))
    assert {(reply.status_code, reply.json()["error"]["code"]) for reply in replies} == {(403, "host_not_allowed")}
    assert scripted.http.get("/health", headers={"Host": host}).status_code == 200


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "localhost.", "[::1]:8000", "[::1]", "192.0.2.1:80"])
def test_addresses_and_local_names_need_no_listing(scripted, host):
    assert (
        post(scripted, Host=host).status_code == post(scripted, Host=host, Origin=f"http://{host}").status_code == 200
    )


@pytest.mark.parametrize(
    ("destination", "status"), [("script", 403), ("image", 403), ("iframe", 403), ("document", 200)]
)
def test_another_site_may_link_to_the_server_but_not_embed_it(scripted, destination, status):
    headers = {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": destination}
    assert scripted.http.get("/v1/files", headers=headers).status_code == status


@pytest.mark.parametrize(("site", "status"), [("same-origin", 200), ("same-site", 403), ("cross-site", 403)])
def test_behind_a_proxy_that_changes_the_host_the_browser_says_whose_page_it_is(scripted, site, status):
    assert post(scripted, Origin="https://llm.example", **{"Sec-Fetch-Site": site}).status_code == status


def test_listed_hosts_and_origins_are_served(listing):
    hosts = ["llm.example", "llm.example:80", "a.corp.test", "corp.test.other.example", "xllm.example"]
    assert [post(listing, Host=host).status_code for host in hosts] == [200, 200, 200, 403, 403]
    assert [post(listing, Origin=f"https://{name}.example").status_code for name in ("app", "other")] == [200, 403]


def test_a_key_is_enough_unless_hosts_are_listed(scripted_with):
    page = {"Host": "other.example", "Origin": "https://app.example"}
    assert post(scripted_with(api_key="key"), **page).status_code == 200
    assert post(scripted_with(api_key="key", allowed_hosts="llm.example"), **page).status_code == 403


@pytest.mark.parametrize("text", ["llm.example/v1", "llm*", ".example"])
def test_a_host_that_no_client_would_send_is_refused(text):
    with pytest.raises(StartupError, match="is not a host name"):
        gather({"allowed_hosts": text})
