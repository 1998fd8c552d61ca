"""SmolVLM's published weights on a real server, with a real photograph."""

import base64
import io

import anthropic
import psutil
import pytest
import torch
import transformers
from matplotlib.cbook import get_sample_data
from PIL import Image
from servers import Server, wait_for

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Describe this picture."
TOKENS = 32


@pytest.fixture(scope="module")
def photograph():
    """A strip with a face in it. The processor cuts this shape into 5 tiles, and the whole photograph into 17."""
    file = io.BytesIO()
    with Image.open(get_sample_data("grace_hopper.jpg", asfileobj=False)) as whole:
        whole.crop((190, 0, 340, 600)).save(file, "JPEG", quality=95)
    return file.getvalue()


@pytest.fixture(scope="module")
def expected(photograph):
    """transformers' greedy description, and the length of its prompt."""
    processor = transformers.AutoProcessor.from_pretrained(MODEL, backend="pil")
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(photograph))], return_tensors="pt")
    length = inputs.input_ids.shape[1]
    [tokens] = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False)
    return processor.decode(tokens[length:], skip_special_tokens=True), length


@pytest.fixture(scope="module")
def server():
    with Server(MODEL, "--dtype", "float32", "--cache-tokens", 4096) as server:
        yield server


def asking(photograph):
    url = f"data:image/jpeg;base64,{base64.b64encode(photograph).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    return [{"role": "user", "content": content}]


def test_openais_client_gets_transformers_description(server, photograph, expected):
    greedy = {"model": MODEL, "temperature": 0}
    chat = server.strict.chat.completions.create(messages=asking(photograph), max_tokens=TOKENS, **greedy)
    assert (chat.choices[0].message.content, chat.usage.prompt_tokens) == expected
    file = server.strict.files.create(file=("photograph.jpg", photograph), purpose="vision")
    content = [{"type": "input_image", "file_id": file.id}, {"type": "input_text", "text": QUESTION}]
    asked = [{"role": "user", "content": content}]
    response = server.strict.responses.create(input=asked, max_output_tokens=TOKENS, **greedy)
    assert (response.output_text, response.usage.input_tokens) == expected
    assert response.usage.input_tokens_details.cached_tokens > expected[1] - 32


def test_anthropics_client_gets_transformers_description(server, photograph, expected):
    client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=120)
    source = {"type": "base64", "media_type": "image/jpeg", "data": base64.b64encode(photograph).decode()}
    asked = [{"role": "user", "content": [{"type": "image", "source": source}, {"type": "text", "text": QUESTION}]}]
    message = client.messages.create(model=MODEL, messages=asked, max_tokens=TOKENS, extra_body={"temperature": 0})
    assert (message.content[0].text, client.messages.count_tokens(model=MODEL, messages=asked).input_tokens) == expected


def test_a_stream_with_an_image_survives_a_killed_rank_unchanged(server, photograph):
    ask = {"model": MODEL, "messages": asking(photograph), "seed": 7, "max_tokens": 96}
    ask["extra_body"] = {"ignore_eos": True, "return_token_ids": True}
    undisturbed = server.client.chat.completions.create(**ask).choices[0].token_ids
    stream, tokens = server.client.chat.completions.create(**ask, stream=True), []
    rank = psutil.Process(server.group()["ranks"][0]["pid"])
    while len(tokens) < 8:
        tokens += next(stream).choices[0].token_ids
    assert server.group()["running"]
    rank.kill()
    assert tokens + [token for chunk in stream for token in chunk.choices[0].token_ids] == undisturbed
    assert wait_for(server.ready)[0]["ranks"][0]["pid"] != rank.pid
