"""Images reach the engine from every protocol: inline, as uploads, from listed hosts and from the store."""

import base64
import contextlib
import http.server
import threading
import time

import anthropic
import batching
import openai
import pytest
import tiny_vision
from tiny_vision import picture

from latentserve.cluster.api.chat import downloads, media
from latentserve.cluster.settings import Settings

CAT, DOG = picture(40, 20), picture(20, 30, seed=1)
MAX_BYTES = 10_000
KEYS = "- {name: first, key: key-first}\n- {name: second, key: key-second}\n"
CALL = {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"}
USE = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]}


class Files(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        name, _, target = self.path[1:].partition("?")
        target = self.path if name == "loop" else target
        body = {"cat": CAT, "dog": DOG, "large": CAT + bytes(MAX_BYTES), "page": b"<html>"}.get(name)
        if name == "slow":
            time.sleep(0.3)
        with contextlib.suppress(ConnectionError):
            self.send_response(302 if target else 200 if body else 404)
            self.send_header("Location", target)
            self.end_headers()
            self.wfile.write(body or b"")

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def file_host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Files) as host:
        host.asked, host.url = [], f"http://127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=[0.01], daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def listed():
    with file_host() as host:
        yield host


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.write("idefics3", tmp_path_factory.mktemp("seeing"))


@pytest.fixture
def seeing(scripted_with, folder, listed):
    listed.asked.clear()
    (keys := folder.parent / "seeing-keys.yaml").exists() or keys.write_text(KEYS)
    limits = {"limit_mm_per_prompt": {"image": 3}, "max_image_bytes": MAX_BYTES, "allowed_media_domains": listed.url}
    return scripted_with(model=str(folder), chat_template=None, api_key="key", api_key_file=str(keys), **limits)


@pytest.fixture
def claude(seeing):
    return anthropic.Anthropic(base_url=seeing.url, api_key="key", max_retries=0, _strict_response_validation=True)


def encoded(data):
    return base64.b64encode(data).decode()


def inline(data):
    return f"data:image/png;base64,{encoded(data)}"


def user(*content):
    return {"role": "user", "content": list(content)}


def input_image(url=None, **fields):
    return {"type": "input_image", "image_url": url, **fields}


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def block(**source):
    return {"type": "image", "source": source}


def upload(server, data):
    return server.client.files.create(file=("a.png", data), purpose="vision").id


def chat(server, *urls):
    return server.client.chat.completions.create(model="model", messages=[user(*map(image_url, urls))])


def respond(server, *items, **fields):
    return server.client.responses.create(model="model", input=list(items), **fields)


def seen(server):
    return [image.data for image in server.submit.images]


def run_thread(server, thread):
    assistant = server.client.beta.assistants.create(model="model")
    return server.client.beta.threads.runs.create_and_poll(assistant_id=assistant.id, thread_id=thread)


@pytest.mark.parametrize("source", ["inline", "file", "url"])
def test_every_protocol_gives_transformers_prompt_and_counts_it(seeing, claude, folder, listed, source):
    tokens, spans = tiny_vision.prompt(folder, ["<s><turn>user: ", CAT, "What?\n<turn>assistant: "])
    url, file = inline(CAT) if source == "inline" else f"{listed.url}/cat", upload(seeing, CAT)
    text = {"type": "text", "text": "What?"}
    if source == "file":
        parts = {"type": "file", "file": {"file_id": file}}, input_image(file_id=file), block(type="file", file_id=file)
        parts += ({"type": "image_file", "image_file": {"file_id": file}},)
    else:
        own = {"type": "url", "url": url} if source == "url" else {"type": "base64", "data": encoded(CAT)}
        parts = image_url(url), input_image(url), block(**own), image_url(url)
    for_chat, for_response, for_claude, for_thread = ([user(part, text)] for part in parts)
    client = seeing.client
    counts = [
        client.chat.completions.create(model="model", messages=for_chat).usage.prompt_tokens,
        respond(seeing, *for_response).usage.input_tokens,
        run_thread(seeing, client.beta.threads.create(messages=for_thread).id).usage.prompt_tokens,
        seeing.http.post("/tokenize", json={"messages": for_chat}).json()["count"],
        client.responses.input_tokens.count(model="model", input=for_response).input_tokens,
        claude.messages.count_tokens(model="model", messages=for_claude).input_tokens,
    ]
    claude.messages.create(model="model", max_tokens=9, messages=for_claude)
    for route, body in [(batching.CHAT, {"messages": for_chat}), ("/v1/responses", {"input": for_response})]:
        assert not batching.run(client, batching.jsonl([batching.row("a", route, **body)]), route)[2]
    assert counts == [len(tokens)] * 6
    submitted = [(each.prompt, [(i.spans, i.data) for i in each.images]) for each in seeing.router.submits]
    assert submitted == [(tokens, [(spans[0], CAT)])] * 6


def test_a_tools_images_reach_the_model(seeing, claude):
    output = {"type": "function_call_output", "call_id": "a", "output": [input_image(inline(CAT))]}
    click = {"type": "computer_call", "call_id": "b", "action": {"type": "screenshot"}}
    screenshot = {"type": "computer_screenshot", "file_id": upload(seeing, DOG)}
    shown = {"type": "computer_call_output", "call_id": "b", "output": screenshot}
    respond(seeing, user("Look."), CALL, output, click, shown)
    assert seen(seeing) == [CAT, DOG]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [block(type="base64", data=encoded(DOG))]}
    document = {"type": "document", "source": {"type": "content", "content": [block(type="url", url=inline(CAT))]}}
    claude.messages.create(model="model", max_tokens=9, messages=[user("Look."), USE, user(result, document)])
    assert seen(seeing) == [DOG, CAT]


def test_consecutive_messages_with_an_image_are_one_turn(seeing, claude):
    cat = block(type="base64", data=encoded(CAT))
    for messages in ([user(cat), user("What?")], [user(cat, "What?")]):
        claude.messages.create(model="model", max_tokens=9, messages=messages)
    assert seeing.router.submits[0].prompt == seeing.submit.prompt


def test_clearing_a_result_clears_its_image_and_fetches_nothing_twice(seeing, claude, listed):
    cat, dog = (block(type="url", url=f"{listed.url}/{name}") for name in ("cat", "dog"))
    messages = [user(cat), USE, user({"type": "tool_result", "tool_use_id": "a", "content": [dog, cat]})]
    edit = {"type": "clear_tool_uses_20250919", "trigger": {"value": 1}, "keep": {"value": 0}}
    claude.beta.messages.create(model="model", max_tokens=9, messages=messages, context_management={"edits": [edit]})
    assert seen(seeing) == [CAT] and sorted(listed.asked) == ["/cat", "/dog"]


def test_stored_images_are_seen_on_later_turns_and_listed(seeing):
    asked = user(input_image(inline(CAT)), input_image(file_id=upload(seeing, DOG)))
    talk = seeing.client.conversations.create().id
    first = respond(seeing, asked, conversation=talk)
    before = seeing.submit
    listed = list(seeing.client.responses.input_items.list(first.id))
    for items, way in [([], {"previous_response_id": first.id}), ([], {"conversation": talk}), (listed, {})]:
        respond(seeing, *items, user("And?"), **way)
        assert seen(seeing) == [CAT, DOG] and seeing.submit.images == before.images


def test_a_stored_chat_lists_its_image_and_no_note(seeing):
    content = [image_url(inline(CAT)), {"type": "text", "text": "What?"}]
    stored = seeing.client.chat.completions.create(model="model", messages=[user(*content)], store=True)
    [message] = seeing.http.get(f"/v1/chat/completions/{stored.id}/messages").json()["data"]
    assert (message["content"], message["content_parts"]) == ("What?", content)


def test_a_stored_image_that_went_bad_does_not_end_its_conversation(seeing, listed):
    file = upload(seeing, DOG)
    bad = [input_image(file_id=file), input_image(inline(b"damaged")), input_image(f"{listed.url}/gone"), input_image()]
    talk = seeing.client.conversations.create(items=[user(*bad, input_image(inline(CAT)))]).id
    seeing.client.files.delete(file)
    with pytest.raises(openai.BadRequestError, match=r"Image 1 of 4 .*does not exist"):
        respond(seeing, conversation=talk)
    respond(seeing, user("And?"), conversation=talk)
    assert seen(seeing) == [CAT] and seeing.prompt.count("left out") == 4
    with pytest.raises(openai.BadRequestError, match="does not exist") as raised:
        respond(seeing, user(bad[0]), user("And?"), conversation=talk)
    assert raised.value.param == "input"


def test_an_upload_that_is_no_image_is_refused_when_new_and_noted_later(seeing):
    asked = user({"type": "input_file", "file_id": upload(seeing, b"%PDF-1.7")})
    with pytest.raises(openai.BadRequestError, match="PNG"):
        respond(seeing, asked)
    respond(seeing, asked, user("And?"))
    assert "The file that was here is left out" in seeing.prompt


def test_a_bad_image_fails_its_run_and_not_its_thread(seeing):
    threads = seeing.client.beta.threads
    thread = threads.create(messages=[user(image_url(inline(b"damaged")))]).id
    assert "image" in run_thread(seeing, thread).last_error.message
    threads.messages.create(thread, role="user", content=[image_url(inline(CAT))])
    assert run_thread(seeing, thread).status == "completed" and seen(seeing) == [CAT]
    assert threads.messages.list(thread).data[1].content[0].image_url.url == inline(CAT)


def test_truncation_drops_the_turns_whose_images_are_over_the_limit(seeing):
    old, new = (input_image(file_id=upload(seeing, data)) for data in (DOG, CAT))
    items = [*[user(old), {"role": "assistant", "content": "Yes."}] * 12, user(new)]
    with pytest.raises(openai.BadRequestError, match="--limit-mm-per-prompt"):
        respond(seeing, *items)
    respond(seeing, *items, truncation="auto")
    assert seen(seeing) == [DOG, DOG, CAT]


def test_a_file_is_its_own_tenants_alone(seeing):
    first, second = (seeing.client.with_options(api_key=f"key-{name}") for name in ("first", "second"))
    asked = [user(input_image(file_id=first.files.create(file=("a.png", CAT), purpose="user_data").id))]
    first.responses.create(model="model", input=asked)
    with pytest.raises(openai.BadRequestError, match="does not exist"):
        second.responses.create(model="model", input=asked)


def test_anthropics_client_uploads_lists_and_deletes_files(seeing, claude):
    files = [claude.files.upload(file=("cat.png", CAT), expires_in_seconds=3600) for _ in range(2)]
    file = claude.files.retrieve_metadata(files[0].id)
    assert (file.mime_type, file.size_bytes) == ("image/png", len(CAT))
    assert (file.expires_at - file.created_at).seconds == 3600
    assert [each.id for each in claude.files.list(limit=1)][:2] == [files[1].id, file.id]
    claude.messages.create(model="model", max_tokens=9, messages=[user(block(type="file", file_id=file.id))])
    assert seen(seeing) == [CAT] and claude.files.delete(file.id).type == "file_deleted"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        claude.files.retrieve_metadata(file.id)


def test_a_models_card_says_whether_it_takes_images(claude, scripted):
    blind = claude.with_options(base_url=scripted.url)
    assert claude.models.retrieve("model").capabilities.image_input.supported
    assert not blind.models.retrieve("model").capabilities.image_input.supported


def test_a_redirect_is_followed_only_to_a_listed_host(seeing, listed):
    chat(seeing, f"{listed.url}/to?/dog")
    assert seen(seeing) == [DOG]
    with file_host() as other:
        for url in (f"{other.url}/cat", f"{listed.url}/to?{other.url}/cat"):
            with pytest.raises(openai.BadRequestError, match=r"Image 2 of 2 .*--allowed-media-domains"):
                chat(seeing, inline(CAT), url)
        assert other.asked == []


def test_nothing_is_fetched_by_default_or_for_a_text_model_or_past_the_count(seeing, scripted_with, folder, listed):
    url = f"{listed.url}/cat"
    unlisted = scripted_with(model=str(folder), chat_template=None)
    for server, urls, reason in [
        (unlisted, [url], "domains"),
        (scripted_with(), [url], "vision"),
        (seeing, [url] * 4, "4"),
    ]:
        with pytest.raises(openai.BadRequestError, match=reason):
            chat(server, *urls)
    assert listed.asked == []


def test_a_local_path_is_never_read(seeing, listed, tmp_path):
    (path := tmp_path / "cat.png").write_bytes(CAT)
    for url in (str(path), path.as_uri(), f"{listed.url}/to?{path.as_uri()}"):
        with pytest.raises(openai.BadRequestError, match="no local file"):
            chat(seeing, url)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("gone", "status 404"),
        ("large", "--max-image-bytes"),
        ("loop", "redirects"),
        ("slow", "within"),
        ("page", "PNG"),
    ],
)
def test_a_failed_download_is_a_400_with_its_cause(seeing, listed, monkeypatch, name, reason):
    if name == "slow":
        monkeypatch.setattr(downloads, "SECONDS", 0.05)
    with pytest.raises(openai.BadRequestError, match=reason):
        chat(seeing, f"{listed.url}/{name}")


def test_a_requests_downloads_share_a_deadline(seeing, listed, monkeypatch):
    monkeypatch.setattr(media, "ALL_SECONDS", 0.05)
    slow = input_image(f"{listed.url}/slow")
    with pytest.raises(openai.BadRequestError, match="seconds that a request's images have"):
        respond(seeing, user(slow))
    respond(seeing, user("And?"), conversation=seeing.client.conversations.create(items=[user(slow)]).id)
    assert "left out" in seeing.prompt


def test_a_body_that_is_too_large_says_how_to_send_images(seeing):
    with pytest.raises(openai.APIStatusError, match=r"413.*32 MiB.*file IDs"):
        chat(seeing, *[inline(bytes(9 << 20))] * 3)


def test_an_upload_is_held_to_the_limit_on_bytes(seeing):
    with pytest.raises(openai.BadRequestError, match="--max-image-bytes"):
        respond(seeing, user(input_image(file_id=upload(seeing, CAT + bytes(MAX_BYTES)))))


def test_a_listed_host_matches_whole_labels_and_its_port():
    domains = Settings(allowed_media_domains="CDN.example, *.corp.test, [::1]:9000, bücher.test").allowed_media_domains
    allowed = ["https://cdn.example./a", "http://Cdn.Example:81", "http://a.b.corp.test", "http://[::1]:9000"]
    refused = [
        "http://xcdn.example",
        "http://cdn.example.test",
        "http://xcorp.test",
        "http://[::1]",
        "ftp://cdn.example",
    ]
    for url in [*allowed, "http://bücher.test"]:
        downloads.check_url(downloads.URL(url), domains)
    for url in [*refused, "http://cdn.example@other.test", "http://other.test .corp.test"]:
        with pytest.raises(ValueError, match=r"(?i)host|url"):
            downloads.check_url(downloads.URL(url), domains)
    with pytest.raises(ValueError, match="is not a host"):
        Settings(allowed_media_domains="*")
