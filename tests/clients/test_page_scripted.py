"""The page in a browser, in front of a model that writes what each test needs."""

import asyncio
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import pytest
from scripted import THINKER, ScriptedRouter, ScriptedServer
from selenium.webdriver import Keys
from selenium.webdriver.support.select import Select
from servers import wait_for

from latentserve.cluster.api.routes import create_api
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.models import Models
from latentserve.cluster.settings import Settings

MARKUP = '<img src=x onerror="document.title=1"><script>document.title=1</script> [a](javascript:b) ![c](/d) &amp;'
CODE = 'if a < b and c:\n\n    print("**x** `y`")'
MARKDOWN = f"""## Steps
1. **Open** the `file`
   - in ***any*** editor
2. Compute 2*3*4 and a_b_c

| name | size |
|---|--:|
| a \\| b | 7 |

> Quoted

````python
{CODE}
```
````
Done."""
GIVE_FILE = """const [kind, name, type] = arguments, data = new DataTransfer();
data.items.add(new File(["bytes"], name, {type}));
const options = {clipboardData: data, dataTransfer: data, bubbles: true};
document.activeElement.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));"""


def cluster_with(state, *ranks):
    ranks = [{"rank": 0, "node": "node", "pid": 1, "downloaded_bytes": 0, "loaded": 0} | rank for rank in ranks]
    group = {"number": 0, "model": "model", "role": "decode", "state": state, "ranks": ranks, "restarts": 0}
    group |= {"running": 3, "waiting": 5, "cache_tokens_in_use": 1024, "cache_tokens_total": 4096}
    return {"models": [{"names": ["model"]}], "groups": [group], "router": {"waiting": 2}, "caches": []}


@pytest.fixture(scope="module")
def servers(checkpoint, tmp_path_factory):
    def start(**settings):
        given = {"model": str(checkpoint("demo")), "served_model_name": "model", "chat_template": THINKER}
        return ScriptedServer(Settings(data_dir=str(tmp_path_factory.mktemp("store")), **given | settings))

    servers = {"open": start(), "locked": start(api_key="secret", root_path="/llm")}
    yield servers
    for server in servers.values():
        server.stop()


def describe(server, cluster):
    async def ask(method, timeout):
        if isinstance(cluster, Exception):
            raise cluster
        return cluster

    server.router.ask = ask


@pytest.fixture
def scripted(servers):
    servers["open"].reset()
    describe(servers["open"], cluster_with("ready"))
    return servers["open"]


@pytest.fixture
def page(browser, scripted):
    return browser.open(scripted.url)


def test_a_conversation_by_keyboard_keeps_its_history_until_a_new_chat(page, scripted):
    scripted.say("One.", "Two.", "Three.")
    page.press("a")
    page.press(Keys.ENTER, holding=Keys.SHIFT)
    page.press("b", Keys.ENTER)
    assert page.reply() == "One."
    page.press("c", Keys.ENTER)
    assert page.reply() == "Two."
    assert re.findall(r"\n([^<]*)<\|im_end", scripted.prompt) == ["a\nb", "One.", "c"]
    page.press(Keys.TAB, Keys.TAB, holding=Keys.SHIFT)
    page.press(Keys.ENTER)
    page.press("d", Keys.ENTER)
    assert page.reply() == "Three." and page.texts(".user") == ["d"] and "One." not in scripted.prompt
    assert page.errors() == []


def test_reasoning_is_folded_and_the_options_reach_the_model(page, scripted):
    scripted.say("Let me see.</think>Four.")
    page.set_options(system="Be brief.", temperature=0, max_tokens=50, reasoning_effort="high")
    assert page.ask("2 + 2?") == "Four."
    assert "system\nBe brief." in scripted.prompt
    assert (scripted.submit.sampling.temperature, scripted.submit.sampling.max_tokens) == (0, 50)
    assert not page.find(".reasoning div").is_displayed()
    page.find("summary").send_keys(Keys.ENTER)
    assert page.find(".reasoning div").text == "Let me see."


def test_markdown_is_laid_out_and_code_is_copied_as_written(page, scripted):
    scripted.say(MARKDOWN)
    page.ask("How?")
    expected = {
        "h4": ["Steps"],
        "ol > li > p": ["Open the file", "Compute 2*3*4 and a_b_c"],
        "ol ul li": ["in any editor"],
        ":is(strong, em, p code)": ["Open", "file", "any", "any"],
        ":is(th, td)": ["name", "size", "a | b", "7"],
        "blockquote": ["Quoted"],
        "pre": [f"{CODE}\n```"],
        "> p": ["Done."],
    }
    assert {selector: page.texts(f".text {selector}") for selector in expected} == expected
    page.find(".copy").send_keys(Keys.ENTER)
    page.find("#prompt").send_keys(Keys.CONTROL, "v")
    assert page.find("#prompt").get_property("value") == f"{CODE}\n```"


def test_markup_stays_text_wherever_it_comes_from(page, scripted):
    scripted.say(f"{MARKUP}</think>{MARKUP}\n```<b>\n{MARKUP}")
    cluster = cluster_with("down")
    cluster["groups"][0]["error"] = MARKUP
    describe(scripted, cluster)
    page.set_options(reasoning_effort="high")
    page.ask(MARKUP)
    wait_for(lambda: page.text(".group .error"))
    assert page.texts(".user, .reasoning div, .text p, pre, .group .error") == [MARKUP] * 5
    assert page.texts(":is(#messages, #groups) :is(img, script, a, b)") == []
    assert page.driver.title == "latentserve" and page.errors() == []


@pytest.mark.parametrize("text", ["> " * 2000 + "x", "- " * 2000 + "x", "**a " * 1500, "`" * 3000 + "a`"], ids=range(4))
def test_a_reply_that_repeats_a_mark_is_still_shown(page, scripted, text):
    scripted.say(f"{text}\n\nThe end.")
    assert page.ask("Go.").endswith("The end.") and page.errors() == []


def test_the_figures_count_tokens_and_time_the_stream(page, scripted, monkeypatch):
    async def slowly(outputs, sink):
        for output in outputs:
            sink.put([output])
            await asyncio.sleep(0.1)

    monkeypatch.setattr(scripted.router, "_send", slowly)
    scripted.say("Yes.", " a" * 29)
    page.ask("word " * 40)
    cached = len(scripted.submit.prompt) // 16 * 16
    page.ask("More.")
    speed, tokens, _, cache = page.text(".figures").split(" · ")
    assert (tokens, cache) == ("30 tokens", f"{cached} of {len(scripted.submit.prompt)} prompt tokens cached")
    assert 0 < float(speed.removesuffix(" tokens/s")) < 60  # The script sends 30 a second at most.


@pytest.mark.parametrize("fault", ["refusal", "error event"])
def test_a_message_that_fails_goes_back_to_the_form(page, scripted, fault):
    scripted.say(RuntimeError("The engine broke."))
    text = "word " * 9000 if fault == "refusal" else "Hello."
    page.driver.execute_script("arguments[0].value = arguments[1]", page.find("#prompt"), text)
    page.ask("")
    assert ("context" if fault == "refusal" else "The engine broke.") in page.find("#problem").text
    assert page.find("#prompt").get_property("value") == text and page.texts("article") == []


def test_a_chat_that_outgrows_the_context_goes_on_as_a_new_one(page, scripted):
    for text in ("one " * 5000, "two " * 5000):
        page.driver.execute_script("arguments[0].value = arguments[1]", page.find("#prompt"), text)
        page.ask("")
    assert "New chat" in page.text("#problem")
    page.find("#clear").click()
    assert page.ask("") == "Yes." and "two two" in scripted.prompt and "one" not in scripted.prompt


def test_the_picker_chooses_the_model_and_whether_images_can_be_pasted_or_dropped(browser, scripted, monkeypatch):
    settings = Settings(model=scripted.settings.model, served_model_name="<b>second</b>")
    language = Language(settings)
    second = Generator(settings, language, ScriptedRouter(language))
    monkeypatch.setattr("scripted.api_of", lambda first: create_api(Models(first.settings, [first, second])))
    server = ScriptedServer(scripted.settings)
    try:
        server.language.images = True  # The list of models says so. No image is sent.
        describe(server, cluster_with("ready"))
        page = browser.open(server.url)
        assert page.texts("#model option") == ["model", "<b>second</b>"]
        for given in [("paste", "a.png", "image/png"), ("drop", "b.gif", "image/gif"), ("drop", "c.txt", "text/plain")]:
            page.driver.execute_script(GIVE_FILE, *given)
        wait_for(lambda: len(page.texts("#attachments button")) == 2)
        assert page.text("#problem") == "c.txt is not an image."
        Select(page.find("#model")).select_by_index(1)
        for name in ("a.png", "b.gif"):
            page.find(f"[title='Remove {name}']").click()
        assert not page.find("#attach").is_displayed()
        assert page.ask("Who?") == "Yes." and second.router.submits and not server.router.submits
    finally:
        server.stop()


def test_a_server_with_no_key_answers_its_page_behind_a_proxy(browser, scripted):
    class Proxy(BaseHTTPRequestHandler):
        """Strips its prefix and sends the server's address as Host, as the manual's nginx settings do."""

        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            headers = {name: value for name, value in self.headers.items() if name != "Host"}
            url = scripted.url + (self.path.partition("/a/b")[2] or "/outside")
            reply = httpx2.request(self.command, url, content=body, headers=headers)
            self.send_response(reply.status_code)
            self.send_header("Content-Type", reply.headers["content-type"])
            self.end_headers()
            self.wfile.write(reply.content)

        do_POST = do_GET

    with ThreadingHTTPServer(("127.0.0.1", 0), Proxy) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        page = browser.open(f"http://127.0.0.1:{proxy.server_port}/a/b/")
        assert (page.ask("Well?"), page.text("#problem")) == ("Yes.", "")
        proxy.shutdown()


def test_a_text_model_offers_no_images(page, tmp_path):
    (tmp_path / "a.png").touch()
    page.find("#files").send_keys(str(tmp_path / "a.png"))
    assert not page.find("#attach").is_displayed() and page.text("#problem") == "This model takes no images."


def test_the_view_follows_a_load_and_an_outage(page, scripted):
    ranks = {"stage": "downloading", "downloaded_bytes": 25e8}, {"rank": 1, "stage": "loading", "loaded": 0.42}
    describe(scripted, cluster_with("loading", *ranks))
    wait_for(lambda: page.text("#state") == "loading")
    assert page.texts("dd") == ["3", "5", "0"] and not page.find("#dashboard").is_displayed()
    for part in ("2 waiting for a group", "1,024 of 4,096 tokens", "2.50 GB downloaded", "42%"):
        assert part in page.find("#cluster").text
    describe(scripted, ApiError("The router is away.", status=503))
    wait_for(lambda: page.text("#offline") == "The router is away.")
    describe(scripted, cluster_with("ready"))
    wait_for(lambda: (page.text("#state"), page.text("#offline")) == ("ready", ""))


def test_it_asks_for_a_key_until_one_is_right_and_then_remembers_it(browser, servers):
    describe(server := servers["locked"], cluster_with("ready"))
    page = browser.open(f"{server.url}/llm", state="connecting")
    wait_for(page.find("#login").is_displayed)
    page.press("wröng€", Keys.ENTER)
    wait_for(lambda: "did not accept" in page.find("#key-problem").text)
    page.press(" secret ", Keys.ENTER)
    wait_for(lambda: page.text("#state") == "ready")
    assert browser.open(f"{server.url}/llm/").ask("Well?") == "Yes."


def test_on_a_phone_nothing_overflows_and_a_long_reply_stays_in_view(browser, scripted):
    page = browser.open(scripted.url, 360, 640)
    scripted.say("x" * 200 + "\n```\n" + "y " * 100 + "\n```\n" + "line\n" * 60)
    page.ask("z" * 100)
    edges = "const {right, bottom} = arguments[0].getBoundingClientRect(); return right <= 360 && bottom <= 640"
    for selector in (".figures", "figure", "#send", "#show-cluster"):
        wait_for(lambda selector=selector: page.driver.execute_script(edges, page.find(selector)), 5)
    assert page.find("#scroller").get_property("scrollWidth") <= 360
    assert not page.find("#cluster").is_displayed()
    page.find("#show-cluster").click()
    assert page.find(".group").is_displayed() and not page.find("#prompt").is_displayed()
