"""`LLM.chat` with Pillow images, against transformers."""

import io

import pytest
import tiny_vision
from PIL import ExifTags, Image

from latentserve.cluster.api.chat.image_parts import image_part
from latentserve.cluster.sdk import LLM, SamplingParams
from latentserve.cluster.sdk.images import as_sent
from latentserve.workers.protocol.pictures import open_picture


@pytest.mark.parametrize("mode", ["RGB", "CMYK", "L"])
def test_a_pillow_image_is_seen_as_its_file_would_be(mode):
    file, exif = io.BytesIO(), Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.open(io.BytesIO(tiny_vision.picture(20, 30))).convert(mode).save(file, "JPEG", exif=exif)
    sent = open_picture(image_part(as_sent({"type": "image", "image": Image.open(file)}), "image_url").read())
    assert sent.size == (30, 20) and sent.tobytes() == open_picture(file.getvalue()).tobytes()


@pytest.mark.slow
def test_a_chat_with_an_image_follows_transformers(tmp_path):
    folder, data = tiny_vision.write("mistral3", tmp_path), tiny_vision.picture(40, 20)
    content = [{"type": "image_pil", "image_pil": Image.open(io.BytesIO(data))}, {"type": "text", "text": "What?"}]
    greedy = SamplingParams(temperature=0, max_tokens=5, ignore_eos=True)
    with LLM(folder, max_model_len=512, dtype="float32") as llm:
        [result] = llm.chat([{"role": "user", "content": content}], greedy, use_tqdm=False)
    expected = tiny_vision.greedy(folder, ["<s><turn>user: ", data, "What?\n<turn>assistant: "], 5)
    assert result.outputs[0].token_ids == expected
