"""The page in a browser, in front of real servers."""

import os
import re
import signal
import urllib.request

from PIL import Image
from selenium.webdriver import Keys
from servers import Server, wait_for

STORY = "Write a very long story about a lighthouse keeper."


def words(text):
    """Without what Markdown's layout changes."""
    return re.sub(r"[^A-Za-z]", "", text)


def test_the_view_shows_the_ranks_and_links_to_the_dashboard(server, browser):
    page = browser.open(server.url)
    assert page.texts(".rank small") == [f"{rank['node']} · pid {rank['pid']}" for rank in server.group()["ranks"]]
    with urllib.request.urlopen(page.find("#dashboard").get_attribute("href"), timeout=120) as dashboard:
        assert b"Ray Dashboard" in dashboard.read()
    assert "/v1/cluster" not in server.log and page.errors() == []


def test_stopping_a_reply_frees_the_engine_and_the_next_turn_is_cached(server, browser):
    page = browser.open(server.url)
    for stop in (page.find("#stop").click, lambda: page.press(Keys.ESCAPE)):
        page.send(STORY)
        wait_for(lambda: len(page.text(".text")) > 100, pause=0.02)
        stop()
        assert page.reply() and page.text(".figures").endswith("stopped")
        wait_for(server.idle)
    assert int(re.search(r"(\d+) of \d+ prompt tokens cached", page.text(".figures"))[1]) > 0


def test_a_reply_goes_on_unchanged_after_a_rank_is_killed(server, browser):
    messages = [{"role": "user", "content": STORY}]
    expected = server.client.chat.completions.create(model=server.model, messages=messages, max_tokens=250)
    before = server.group()
    page = browser.open(server.url)
    page.set_options(max_tokens=250)
    page.send(STORY)
    wait_for(lambda: len(page.text(".text")) > 40, pause=0.02)
    os.kill(before["ranks"][1]["pid"], signal.SIGKILL)
    assert page.find("#stop").is_displayed()
    wait_for(lambda: page.text(".restarts") == str(before["restarts"] + 1), 180)
    assert words(page.reply()) == words(expected.choices[0].message.content)
    assert f" {expected.usage.completion_tokens} tokens" in page.text(".figures") and page.text("#problem") == ""
    wait_for(lambda: page.texts(".rank .state") == ["ready"] * 2)
    assert page.text(".rank small").endswith(f"pid {server.group()['ranks'][1]['pid']}")


def test_a_model_sees_the_image_that_was_kept(browser, tmp_path):
    for colour in ("blue", "red"):
        Image.new("RGB", (64, 16), colour).save(tmp_path / f"{colour}.png")  # A square would take 17 tiles, not 5.
    with Server("HuggingFaceTB/SmolVLM-256M-Instruct", "--dtype", "float32", "--cache-tokens", 4096) as server:
        page = browser.open(server.url)
        assert page.find("#attach").is_displayed()
        page.find("#files").send_keys(f"{tmp_path}/blue.png\n{tmp_path}/red.png")
        wait_for(lambda: len(page.texts("#attachments button")) == 2)
        page.find("[title='Remove blue.png']").click()
        page.set_options(temperature=0, max_tokens=12)
        assert "red" in page.ask("What color is this image?").lower()
        assert page.find(".user img").get_property("naturalWidth") == 64 and page.errors() == []
    wait_for(lambda: page.text("#state") == "offline")
