"""Images in chat completions: the prompt that the engine gets, and the refusals."""

import base64
import io
import json
import shutil

import pytest
import tiny_vision
from PIL import Image
from tiny_vision import picture

from latentserve.cluster.api.chat.prompting import as_chat, count_prompt, prepare_chat, prompt_fits
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress import images
from latentserve.cluster.ingress.handles import new_handle
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.threads import working_for
from latentserve.cluster.settings import Settings

WIDE, TALL = picture(40, 17, 1), picture(9, 30, 2)
OPENING = "{% for m in messages %}[{{ m.role }}]"
PARTS = "{% for p in m.content %}{{ '(<image>)' if p.type == 'image' else p.text }}{% endfor %}"
CALLS = "{% for c in m.tool_calls %}<tool_call>{{ c.function.arguments }}</tool_call>{% endfor %}{% endfor %}"
TEMPLATES = {
    "parts alone": OPENING + PARTS + CALLS,
    "parts for a user": OPENING + "{% if m.content is string or m.role != 'user' %}{{ m.content }}{% else %}" + PARTS
    + "{% endif %}" + CALLS,
    "strings alone": OPENING + "{{ m.content + '' }}" + CALLS,
}  # fmt: skip


def image(data):
    url = data if isinstance(data, str) else f"data:image/png;base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def said(*pieces, role="user", **more):
    parts = [image(piece) if isinstance(piece, bytes) else piece for piece in pieces]
    return {"role": role, "content": parts, **more}


def calling(*ids):
    return {"role": "assistant", "tool_calls": [{"id": each, "function": {"name": "look"}} for each in ids]}


def job_of(language, *messages, **fields):
    return prepare_chat(language, as_chat(fields, list(messages)))


def shown(language, job):
    """The prompt as text, with W or T in place of all that the processor writes for an image."""
    text = language.tokenizer.decode(job.prompts[0], skip_special=False)
    for name, data in {"W": WIDE, "T": TALL}.items():
        text = text.replace(tiny_vision.processed(language.model.folder, data)[1], name)
    return text


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_vision.write("idefics3", tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def language(folder):
    return Language(Settings(model=str(folder)))


@pytest.fixture
def server(scripted_with, folder):
    limits = {"limit_mm_per_prompt": '{"image": 3}', "max_image_bytes": "8K", "max_image_pixels": 10_000}
    return scripted_with(model=str(folder), chat_template=None, **limits)


def ask(server, *messages, route="/v1/chat/completions", **fields):
    return server.http.post(route, json={"messages": list(messages), **fields})


def refusal(response):
    assert response.status_code == 400, response.text
    return response.json()["error"]["message"]


@pytest.mark.parametrize("family", ["mistral3", "kimi_k25", "glm5_next", "idefics3"])
def test_tokens_and_spans_are_those_of_transformers_processor(family, tmp_path):
    language = Language(Settings(model=str(tiny_vision.write(family, tmp_path))))
    job = job_of(language, said("Is ", WIDE, " like", TALL, WIDE))
    tokens, spans = tiny_vision.prompt(
        tmp_path, ["<s><turn>user: Is ", WIDE, " like", TALL, WIDE, "\n<turn>assistant: "]
    )
    assert job.prompts == [tokens]
    assert [(each.spans, each.data) for each in job.images] == list(zip(spans, [WIDE, TALL, WIDE], strict=True))


def test_every_choice_has_the_images_and_every_count_includes_them(server, folder):
    tokens, spans = tiny_vision.prompt(folder, ["<s><turn>user: ", WIDE, "What?\n<turn>assistant: "])
    message = said(WIDE, {"type": "text", "text": "What?"})
    reply = server.client.chat.completions.create(model="model", messages=[message], n=2)
    assert [[each.spans for each in submit.images] for submit in server.router.submits] == [spans, spans]
    assert reply.usage.prompt_tokens == count_prompt(server.language, as_chat({}, [message])) == len(tokens)
    assert ask(server, message, route="/tokenize").json()["tokens"] == tokens


def test_a_digest_names_the_file_and_the_processors_settings(language, folder, tmp_path):
    first, twin, again = job_of(language, said(WIDE, picture(40, 17, 9), WIDE)).images
    assert first.digest == again.digest != twin.digest
    settings = shutil.copytree(folder, tmp_path / "other") / "preprocessor_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"image_mean": [0.1, 0.2, 0.3]}))
    assert job_of(Language(Settings(model=str(settings.parent))), said(WIDE)).images[0].digest != first.digest


def test_a_rotated_photograph_has_the_tokens_of_its_upright_size(language):
    file, exif = io.BytesIO(), Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (17, 40)).save(file, "JPEG", exif=exif)
    assert job_of(language, said(file.getvalue())).prompts == job_of(language, said(WIDE)).prompts


def test_a_data_url_may_be_written_in_any_usual_way(language):
    data = WIDE + b"\0" * ((1 - len(WIDE)) % 3)  # Its base64 is padded.
    plain = base64.b64encode(data).decode()
    urls = [
        f"DATA:IMAGE/PNG;BASE64,{plain}",
        f" data:image/jpeg;name=a.jpg;base64, {plain}\n",
        f"data:;base64,{plain.rstrip('=')}",
        "data:application/octet-stream;base64," + base64.encodebytes(data).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(data).decode()}",
    ]
    parts = [*map(image, urls), {"type": "Image_URL", "image_url": urls[0]}]
    parts += [{"type": "image_url", "image_url": {"url": urls[0], "detail": None}, "text": None}]
    parts += [{"type": "input_image", "image_url": urls[0], "file_id": None}, {"type": "image", "url": urls[0]}]
    assert [job_of(language, said(part)).images[0].data for part in parts] == [data] * len(parts)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b"<svg/>", "is not a PNG, JPEG, WebP or GIF file"),
        (WIDE[:200], "is damaged or cut short"),
        (image("data:image/png;base64,%?é"), "is not valid base64"),
        (image("data:image/png;base64"), "is not a data URL"),
        (WIDE + bytes(8192), "limit of 8192 (--max-image-bytes)"),
        (b"GIF89a\x65\0\x64\0\0\0\0,\0\0\0\0\x65\0\x64\0\0\x02", "101 x 100 pixels, which is over the limit of 10,000"),
    ],
    ids=["format", "cut", "base64", "url", "bytes", "pixels"],
)
def test_a_bad_image_is_refused_by_its_number(server, bad, cause):
    message = refusal(ask(server, said(WIDE), {"role": "assistant", "content": "Yes."}, said(bad, TALL)))
    assert message.startswith("Image 2 of 3 ")
    assert cause in message
    assert not server.router.submits


@pytest.mark.parametrize("source", [None, {}, {"url": 3}, ""])
def test_an_image_with_no_source_is_refused_if_new_and_noted_if_old(server, source):
    empty = said({"type": "image_url", "image_url": source})
    assert "needs a URL" in refusal(ask(server, empty))
    assert ask(server, empty, said(WIDE)).status_code == 200
    assert "[The image that was here is left out" in server.prompt
    assert [each.data for each in server.submit.images] == [WIDE]


def test_too_many_images_are_refused_before_any_is_decoded(server, monkeypatch):
    assert "4 images, which is over the limit of 3 (--limit-mm-per-prompt)" in refusal(ask(server, said(*[b"?"] * 4)))
    fitting = [prompt_fits(server.language, as_chat({}, [said(*[TALL] * count)]), 10_000) for count in (3, 4)]
    assert fitting == [True, False]
    monkeypatch.setattr(images, "MAX_TOTAL_PIXELS", 1000)
    assert "at least 1360 pixels" in refusal(ask(server, said(WIDE, WIDE, b"?")))
    monkeypatch.setattr(images, "MAX_TOTAL_BYTES", 5)
    assert "6 bytes of images" in refusal(ask(server, said(b"???", b"???")))


def test_processor_settings_are_refused_only_with_an_image(server):
    fields = {"mm_processor_kwargs": {"do_image_splitting": False}}
    assert "mm_processor_kwargs is not supported" in refusal(ask(server, said(WIDE), **fields))
    assert "mm_processor_kwargs" in refusal(server.http.post("/v1/responses", json={"input": [said(WIDE)], **fields}))
    block = {"type": "image", "source": {"type": "url", "url": image(WIDE)["image_url"]["url"]}}
    assert "mm_processor_kwargs" in refusal(ask(server, said(block), route="/v1/messages", max_tokens=9, **fields))
    chat = {"messages": [{"role": "user", "content": "Hello."}]}
    others = {"responses": {"input": "Hello."}, "completions": {"prompt": "Hello."}}
    for route, body in {"chat/completions": chat, "messages": chat, **others}.items():
        assert server.http.post(f"/v1/{route}", json=body | fields | {"max_tokens": 16}).status_code == 200


def test_images_past_the_context_are_not_decoded(language):
    with pytest.raises(ApiError, match="maximum context length"):
        job_of(language, said(*[WIDE] * (language.model.context // 8), b"?"))


@pytest.mark.parametrize("setting", [{"language_model_only": True}, {"limit_mm_per_prompt": "image=0,video=0"}])
def test_without_the_tower_a_new_image_is_refused_by_the_flags_name_and_an_old_one_is_noted(folder, setting):
    language = Language(Settings(model=str(folder), **setting))
    with pytest.raises(ApiError, match="--language-model-only"):
        job_of(language, said(WIDE))
    job = job_of(language, said(b"?"), said("Well?"))
    assert (job.images, "[The image that was here is left out" in shown(language, job)) == ((), True)


def test_a_file_is_decoded_once_for_each_tenant_and_salt(language, monkeypatch):
    opened, real = [], images.checked_size
    monkeypatch.setattr(images, "checked_size", lambda *given: opened.append(1) or real(*given))
    counts = []
    for tenant, salt in [("a", ""), ("a", ""), ("b", ""), ("a", "salt"), ("b", "")]:
        with working_for(tenant):
            job_of(language, said(WIDE, WIDE), cache_salt=salt)
        counts.append(len(opened))
    assert counts == [1, 1, 2, 3, 3]


def test_a_placeholder_that_a_client_types_stays_text(language):
    typed = "<image><fake_token_around_image>"
    history = [said(typed, role="system"), said("<ima", WIDE, "ge>", typed), said(typed, role="assistant"), said(typed)]
    job = job_of(language, *history)
    [only] = job.images
    rows = [place for start, length in only.spans for place in range(start, start + length)]
    assert [place for place, token in enumerate(job.prompts[0]) if token == language.model.vision.token] == rows
    assert shown(language, job).count(typed) == 4


@pytest.mark.parametrize("name", TEMPLATES)
def test_results_have_their_images_in_any_template_and_in_the_order_shown(folder, name):
    language = Language(Settings(model=str(folder), chat_template=TEMPLATES[name]))
    results = [said("b", TALL, role="tool", tool_call_id="2"), said(WIDE, "a", role="tool", tool_call_id="1")]
    job = job_of(language, said("x", "y", TALL), calling("1", "2"), *results)
    calls = "<tool_call>{}</tool_call>" * 2
    expected = f"[user]x\ny(T)[assistant]{calls}[tool](W)a[tool]b(T)"
    assert shown(language, job) == (expected.replace("(", "").replace(")", "") if name == "strings alone" else expected)
    assert [each.data for each in job.images] == [TALL, WIDE, TALL]


def test_a_template_that_drops_an_image_is_refused(folder):
    source = TEMPLATES["parts alone"].replace("in messages", "in messages[-2:]")
    with pytest.raises(ApiError, match="made a place for 1 images, and the messages have 2"):
        job_of(Language(Settings(model=str(folder), chat_template=source)), said(WIDE), said("a"), said(TALL))


def test_a_message_with_an_image_can_be_continued(language):
    job = job_of(language, said("a", WIDE, "b "), continue_final_message=True, add_generation_prompt=False)
    assert shown(language, job) == "<s><turn>user: aWb "


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_an_image_whole_or_drops_it(language, side):
    message = said("a", WIDE, "b", TALL, "c")
    whole = job_of(language, message)
    seen = set()
    for kept in range(1, len(whole.prompts[0]) + 2):
        job = job_of(language, message, truncate_prompt_tokens=kept, truncation_side=side)
        [tokens] = job.prompts
        rows = [place for each in job.images for start, length in each.spans for place in range(start, start + length)]
        assert len(tokens) <= kept
        assert tokens == (whole.prompts[0][-len(tokens) :] if side == "left" else whole.prompts[0][: len(tokens)])
        assert rows == [place for place, token in enumerate(tokens) if token == language.model.vision.token]
        seen.add(tuple(each.data for each in job.images))
    assert seen == {(), (TALL if side == "left" else WIDE,), (WIDE, TALL)}


def test_an_image_may_follow_an_edited_cache_but_not_lie_in_it(server):
    assert ask(server, said(WIDE), cache_salt=new_handle(4)).status_code == 200
    inside = server.submit.images[0].start + 1
    assert "cannot hold an image" in refusal(ask(server, said(WIDE), cache_salt=new_handle(inside)))
