"""Who gets the page. tests/clients has the tests that open it in a browser."""

import re

import httpx2
import pytest

FIREFOX = {"Accept": "text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8"}
JAVA = "text/html, image/gif, image/jpeg, *; q=.2, */*; q=.2"


@pytest.fixture
def stranger(scripted_with):
    """A client with no key."""
    with httpx2.Client(base_url=scripted_with(api_key="secret", root_path="/llm").url) as client:
        yield client


@pytest.mark.parametrize("path", ["/", "/v1", "/v1/", "/llm", "/llm/", "/llm/v1"])
def test_a_browser_gets_the_page_and_its_files_at_any_base_url(stranger, path):
    page = stranger.get(path, headers=FIREFOX, follow_redirects=True)
    assert page.headers["content-type"] == "text/html; charset=utf-8" and page.url.path == path.rstrip("/") + "/"
    assert page.headers["content-security-policy"].startswith("default-src 'none'")
    files = [stranger.get(page.url.join(url)) for url in re.findall(r'(?:src|href)="(.*?)"', page.text)]
    kinds = {file.headers["content-type"].partition(";")[0] for file in files}
    assert kinds == {"image/svg+xml", "text/css", "text/javascript"}


@pytest.mark.parametrize("accept", ["*/*", "", "application/json", "application/json, text/html", JAVA])
def test_other_clients_get_the_health_check(stranger, accept):
    assert stranger.get("/", headers={"Accept": accept}).json()["status"] == "ok"


def test_a_browser_gets_nothing_else_without_a_key(stranger):
    assert stranger.get("/health", headers=FIREFOX).json()["status"] == "ok"
    for path in ("/v1/cluster", "/v1/models", "/page/files.py", "/page/%2E%2E/files.py"):
        assert stranger.get(path, headers=FIREFOX).status_code == 401
    assert stranger.post("/page/main.js").status_code == 401
