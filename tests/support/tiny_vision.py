"""Small seeded checkpoints that take images, written and scored by transformers.

A prompt is a list of pieces: text, and the bytes of image files.
"""

import functools
import io
import itertools
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from without_torchvision import imported

from latentserve.workers.check import small_models

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
PIXTRAL = TOWER | {"model_type": "pixtral", "image_size": 64}
GLM = {"depth": 2, "num_heads": 2, "hidden_size": 32, "intermediate_size": 48, "patch_size": 4}
GLM |= {"out_hidden_size": 80, "projection_intermediate_size": 40}
TILES = {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}}
TILE_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
TILE_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
IDEFICS3 = SimpleNamespace(
    prefix="Idefics3", text="llama", config={"vision_config": TOWER | {"image_size": 16}, "scale_factor": 2},
    processor="Idefics3", settings=TILES, tokens=TILE_TOKENS, written="<image>",
)  # fmt: skip
MISTRAL3 = SimpleNamespace(
    prefix="Mistral3", text="mistral", config={"vision_config": PIXTRAL}, processor="Pixtral",
    settings={"size": {"longest_edge": 64}, "patch_size": 4}, tokens=["[IMG]", "[IMG_BREAK]", "[IMG_END]"],
    written="[IMG]",
)  # fmt: skip
# The first of `tokens` is the placeholder, and `written` is what the chat template writes for an image.
MODELS = {
    "idefics3": IDEFICS3,
    "mistral3": MISTRAL3,
    "kimi_k25": SimpleNamespace(
        prefix="Kimi_K25", text="kimi", processor="Kimi_K25", settings={"patch_size": 4},
        config={"vision_config": TOWER | {"pos_emb_height": 6, "pos_emb_width": 6}, "projection_hidden_size": 32},
        tokens=["<|media_pad|>", "<|media_begin|>", "<|media_content|>", "<|media_end|>"],
        written="<|media_begin|>image<|media_content|><|media_pad|><|media_end|>",
    ),
    "glm5_next": SimpleNamespace(
        prefix="Glm5Next", text="glm5-next", config={"vision_config": GLM}, processor="Glm5Next",
        settings={"patch_size": 4, "min_image_tokens": 4, "max_image_tokens": 64},
        tokens=["<|image|>", "<|begin_of_image|>", "<|end_of_image|>"],
        written="<|begin_of_image|><|image|><|end_of_image|>",
    ),
    "smolvlm": SimpleNamespace(**vars(IDEFICS3) | {"prefix": "SmolVLM", "processor": "SmolVLM"}),
    "mistral_large4": SimpleNamespace(**vars(MISTRAL3) | {"prefix": "MistralLarge4", "text": "mistral-large4"}),
}  # fmt: skip
FAMILIES = [name for name, model in MODELS.items() if hasattr(transformers, f"{model.prefix}Config")]
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}: "
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type in ('image', 'image_url') %}WRITTEN{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}{{ '\\n' }}{% endfor %}{% if add_generation_prompt %}<turn>assistant: {% endif %}"
)


def write(family, folder, processor=None, **saving):
    """`processor` changes the image processor's settings, and `saving` goes to `save_pretrained`."""
    model = MODELS[family]
    tokenizer = tiny.byte_tokenizer(TEMPLATE.replace("WRITTEN", model.written))
    tokenizer.add_special_tokens({"additional_special_tokens": model.tokens})
    tokenizer.save_pretrained(folder)
    settings = model.settings | {"image_processor_type": f"{model.processor}ImageProcessor"} | (processor or {})
    (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    whole = {"image_seq_len": 4} if "<image>" in model.tokens else {}
    whole |= {"patch_size": 4, "spatial_merge_size": 2} if model.processor == "Pixtral" else {}
    (folder / "processor_config.json").write_text(json.dumps(whole))
    kind, own = tiny.CONFIGS[model.text]
    token_key = "image_token_index" if model.processor == "Pixtral" else "image_token_id"
    config = getattr(transformers, f"{model.prefix}Config")(
        text_config=small_models.config_of(kind, own),
        tie_word_embeddings=False,
        **json.loads(json.dumps(model.config)) | {token_key: tokenizer.convert_tokens_to_ids(model.tokens[0])},
    )
    torch.manual_seed(0)
    built = small_models.randomize(getattr(transformers, f"{model.prefix}ForConditionalGeneration")(config))
    for module in built.modules():
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            module.weight.data.normal_(std=module.weight[0].numel() ** -0.5)
    built.save_pretrained(folder, **saving)
    return folder


def picture(width, height, seed=0):
    """A PNG file of noise."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def family_of(folder):
    return json.loads(Path(folder, "config.json").read_text())["model_type"]


def processed(folder, *files):
    """Return transformers' inputs for a tower, and its text for the placeholder of the first image."""
    model, images = MODELS[family_of(folder)], [Image.open(io.BytesIO(data)).convert("RGB") for data in files]
    whole = json.loads(Path(folder, "processor_config.json").read_text())
    if model.processor == "Kimi_K25":
        own = imported("kimi_k25.image_processing_kimi_k25").Kimi_K25ImageProcessor.from_pretrained(folder)
    else:
        own = getattr(transformers, f"{model.processor}ImageProcessorPil").from_pretrained(folder)
    if model.processor == "Pixtral":
        processor = imported("pixtral.processing_pixtral").PixtralProcessor(own, tokenizer(folder), **whole)
        inputs = processor(images, "[IMG]" * len(images), return_tensors="pt")
        return {name: inputs[name] for name in ("pixel_values", "image_sizes")}, processor.replace_image_token(
            inputs, 0
        )
    if "<image>" in model.tokens:
        inputs = dict(own([images], return_row_col_info=True, return_tensors="pt"))
        text = transformers.Idefics3Processor(own, tokenizer(folder), **whole).replace_image_token(inputs, 0)
        return {name: inputs[name] for name in ("pixel_values", "pixel_attention_mask")}, text
    # These two processors cannot be built without one for videos.
    kind = getattr(imported(f"{family_of(folder)}.processing_{family_of(folder)}"), f"{model.processor}Processor")
    inputs = dict(own(images, return_tensors="pt"))
    return inputs, kind.replace_image_token(
        SimpleNamespace(image_processor=own, image_token=model.tokens[0]), inputs, 0
    )


@functools.cache
def tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@functools.cache
def oracle(folder):
    return small_models.oracle(folder)


def prompt(folder, pieces):
    """Return the tokens, and for each image the (start, length) runs of positions that take its rows."""
    model, own = MODELS[family_of(folder)], tokenizer(folder)
    placeholder = own.convert_tokens_to_ids(model.tokens[0])
    tokens, spans = [], []
    for piece in pieces:
        text = piece if isinstance(piece, str) else model.written.replace(model.tokens[0], processed(folder, piece)[1])
        runs = []
        for token, run in itertools.groupby(own.encode(text, add_special_tokens=False)):
            start = len(tokens)
            tokens += run
            runs += [(start, len(tokens) - start)] if token == placeholder else []
        spans += [] if isinstance(piece, str) else [tuple(runs)]
    return tokens, spans


@torch.inference_mode()
def rows(folder, data):
    """What the tower and the projector make of one image: [rows, hidden]."""
    return oracle(folder).model.get_image_features(**processed(folder, data)[0], return_dict=True).pooler_output[0]


@torch.inference_mode()
def logits(folder, pieces, more_tokens=()):
    """The logits at every position of the prompt, and of the tokens that follow it."""
    model, (tokens, spans) = oracle(folder), prompt(folder, pieces)
    embedded = model.get_input_embeddings()(torch.tensor([*tokens, *more_tokens]))
    for data, runs in zip((piece for piece in pieces if isinstance(piece, bytes)), spans, strict=True):
        embedded[[start + offset for start, length in runs for offset in range(length)]] = rows(folder, data)
    return model(inputs_embeds=embedded[None]).logits[0]


def greedy(folder, pieces, count):
    tokens = []
    for _ in range(count):
        tokens.append(int(logits(folder, pieces, tokens)[-1].argmax()))
    return tokens
