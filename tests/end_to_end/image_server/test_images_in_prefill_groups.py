"""A prompt with images, computed by a prefill group and handed over."""

import base64

import pytest
import tiny_vision
from servers import Server
from tiny_vision import picture

pytestmark = pytest.mark.slow


def as_part(data):
    return {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{base64.b64encode(data).decode()}"}}


def test_a_reply_is_that_of_transformers_after_its_images_pages_are_handed_over(tmp_path):
    folder = tiny_vision.write("glm5_next", tmp_path)
    with Server(folder, "--dtype", "float32", "--prefill-groups", 1, "--prefill-threshold", 32) as server:
        for seed in 1, 2:  # The two prompts have the same tokens.
            files = [picture(56, 40), picture(48, 64, seed)]
            reply = server.client.chat.completions.create(
                model=server.model,
                messages=[{"role": "user", "content": list(map(as_part, files))}],
                temperature=0,
                max_tokens=200,
                extra_body={"ignore_eos": True, "return_token_ids": True},
            )
            tokens = reply.choices[0].token_ids
            pieces = [tiny_vision.tokenizer(folder).bos_token + "<turn>user: ", *files, "\n<turn>assistant: "]
            logits = tiny_vision.logits(folder, pieces, tokens[:-1])[-len(tokens) :]
            assert (logits.amax(1) - logits[range(len(tokens)), tokens]).max() < 1e-3
        groups = server.request("/v1/cluster")[1]["groups"]
        assert sum(group["hand_overs"] for group in groups) > 0
        assert not any(group["failed_hand_overs"] for group in groups)
