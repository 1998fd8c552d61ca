"""Tokenizers rebuilt from a file's lists, against the ones that those lists came from."""

import array
import json
import random

import pytest
import transformers
from tokenizers import pre_tokenizers

from latentserve.cluster.text.template import Chat, Template
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.checkpoint import hub
from latentserve.workers.checkpoint.gguf.splitting import SPLITTINGS
from latentserve.workers.checkpoint.gguf.vocabulary import Vocabulary, sampling_defaults
from latentserve.workers.checkpoint.locate import DEMO_ORIGINAL, SMALL_FILES
from latentserve.workers.models.gguf.metadata import Metadata

pytestmark = pytest.mark.usefixtures("own_cache")
WORDS = ["Hello", " world", "I'LL", "don't", "camelCase", "x += 1;", "1234567", "3.14", " ", "    ", "\t", "\n", "\r\n"]
WORDS += [
    "你好",
    "こんにちは",
    "한국어",
    " привет",
    "مرحبا",
    "हिन्दी",
    "e\u0301",
    "🦙",
    "\u00a0",
    "²",
    "<|im_start|>",
    "</s>",
]
TEXTS = ["".join(random.Random(seed).choices(WORDS, k=seed % 12)) for seed in range(500)]
BYTES = sorted(pre_tokenizers.ByteLevel.alphabet())


def vocabulary(tokens, kinds, others=None, **keys):
    keys |= {"tokens": tokens, "token_type": array.array("i", kinds)}
    values = {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | (others or {})
    return Vocabulary(Metadata("model.gguf", values), len(tokens))


def test_smollm2_is_known_by_its_merges_and_has_its_original_ids_and_template():
    original = Tokenizer(hub.download(DEMO_ORIGINAL, SMALL_FILES))
    model = json.loads(original.backend.to_str())["model"]
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    kinds = [3 if number in original.special else 1 for number in range(len(tokens))]
    template = {"tokenizer.chat_template": original.wrapped.chat_template}
    merges = [" ".join(pair) for pair in model["merges"]]
    found = vocabulary(tokens, kinds, template, model="gpt2", merges=merges, bos_token_id=1)
    rebuilt = Tokenizer(found.folder())
    for text in TEXTS:
        assert rebuilt.encode(text) == (ids := original.encode(text))
        assert rebuilt.decode(ids) == original.decode(ids)
    chat = Chat([{"role": "user", "content": "Hello"}])
    assert Template(rebuilt).render(chat) == Template(original).render(chat)
    assert {tokens[number] for number in found.end_tokens()} == {"<|endoftext|>", "<|im_end|>", "<reponame>"}


def test_sentencepiece_has_the_ids_of_transformers_llama_tokenizer():
    pieces = ["▁w", "ll", "or", "He", "llo", "Hello", "▁wor", "ld", "▁world", "▁▁", "▁▁▁▁", *"▁Helowrd1"]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    merges = [("▁", "w"), ("l", "l"), ("o", "r"), ("H", "e"), ("ll", "o"), ("He", "llo"), ("▁w", "or"), ("l", "d")]
    merges += [("▁wor", "ld"), ("▁", "▁"), ("▁▁", "▁▁")]
    original = transformers.LlamaTokenizer({token: n for n, token in enumerate(tokens)}, merges, add_bos_token=True)
    kinds = [2, 3, 3] + [6] * 256 + [1] * len(pieces)
    scores = array.array("f", range(0, -len(tokens), -1))
    rebuilt = Tokenizer(vocabulary(tokens, kinds, model="llama", scores=scores).folder())
    for text in (f"Hello{text}" for text in TEXTS if "</s>" not in text):
        assert rebuilt.encode(text) == (ids := original.encode(text))
        assert rebuilt.decode(ids) == text


# The words that each original's patterns make of this text, with bars between them.
SAMPLE = "I'LL useHTTP 12345 你好World!?\n  x"
CUTS = {
    "default": "I|'|LL| useHTTP| |123|45| 你好World|!?|\n | x",
    "deepseek-coder": "I|'|LL| useHTTP| |1|2|3|4|5| |你好|World|!?|\n| | x",
    "deepseek-llm": "I|'|LL| useHTTP| |1|2|3|4|5| |你好|World|!?|\n| | x",
    "deepseek-v3": "I|'LL| useHTTP| |123|45| |你好|World|!?\n| | x",
    "glm4": "I|'LL| useHTTP| |123|45| 你好World|!?\n| | x",
    "gpt-2": "I|'|LL| useHTTP| 12345| 你好World|!?|\n | x",
    "kimi-k2": "I'LL| use|HTTP| |123|45| |你好|World|!?\n| | x",
    "llama-bpe": "I|'LL| useHTTP| |123|45| 你好World|!?\n| | x",
    "qwen2": "I|'LL| useHTTP| |1|2|3|4|5| 你好World|!?\n| | x",
    "tekken": "I|'LL| use|HTTP| |1|2|3|4|5| 你好World|!?\n| | x",
}


@pytest.mark.parametrize("kind", SPLITTINGS)
def test_each_kind_cuts_words_as_its_original_and_loses_no_text(kind):
    tokenizer = Tokenizer(vocabulary(BYTES, [1] * 256, model="gpt2", pre=kind, merges=[]).folder())
    words = [SAMPLE[start:end] for _, (start, end) in tokenizer.backend.pre_tokenizer.pre_tokenize_str(SAMPLE)]
    assert kind not in CUTS or "|".join(words) == CUTS[kind]
    text = "".join(WORDS)
    assert tokenizer.decode(tokenizer.encode(text)) == (text.replace("e\u0301", "é") if "qwen" in kind else text)


def test_added_tokens_the_start_and_the_ends_follow_the_file():
    tokens = [*BYTES, "</s>", "<think>", "<|begin|>", "<|user|>", "<|observation|>", "<|eot_id|>", "[PAD262]"]
    kinds = [1] * 257 + [4, 3, 3, 3, 3, 5]
    keys = {"model": "gpt2", "pre": "llama-bpe", "merges": [], "bos_token_id": 258, "eot_token_id": 259}
    templates = {"tokenizer.chat_template": "plain", "tokenizer.chat_template.tool_use": "tools"}
    found = vocabulary(tokens, kinds, templates, **keys, eom_token_id=260, eos_token_id=2**32 - 1)
    tokenizer = Tokenizer(found.folder())
    assert found.end_tokens() == {259, 260, 261}  # Qwen's "</s>" is plain text too.
    assert tokenizer.encode("<think><|user|>") == tokenizer.encode("<|begin|><think><|user|>") == [258, 257, 259]
    assert tokenizer.decode([258, 257, 259, 262]) == "<think>"
    assert tokenizer.wrapped.chat_template == {"default": "plain", "tool_use": "tools"}
    assert Tokenizer(vocabulary(tokens, kinds, **keys, add_bos_token=0).folder()).encode("<think>") == [257]


def test_markers_that_llama_cpp_knows_by_name_are_control_tokens_whatever_the_file_calls_them():
    tokens = [
        *BYTES,
        "<|im_end|>",
        "<|eot|>",
        "<|fim_prefix|>",
        "<|fim_pad|>",
        "<|repo_name|>",
        "<|file_sep|>",
        "<sep>",
    ]
    kinds = [1] * 257 + [4, 4, 4, 1, 4, 3]
    found = vocabulary(tokens, kinds, model="gpt2", pre="qwen2", merges=[], fim_sep_token_id=262)
    tokenizer = Tokenizer(found.folder())
    assert found.end_tokens() == {256, 257, 259, 260, 262}
    assert tokenizer.encode("".join(tokens[256:])) == list(range(256, 263))
    assert tokenizer.decode(list(range(256, 263))) == "<|file_sep|>"


def test_the_end_of_a_channel_does_not_end_the_reply():
    found = vocabulary(["<|end|>", "<|return|>", "<|call|>"], [3] * 3, model="gpt2", pre="gpt-2", merges=[])
    assert found.end_tokens() == {1, 2}


def test_a_file_may_ask_for_an_end_token_after_the_text():
    keys = {"model": "gpt2", "pre": "gpt-2", "merges": [], "eos_token_id": 256, "add_eos_token": 1}
    tokenizer = Tokenizer(vocabulary([*BYTES, "<stop>"], [1] * 256 + [3], **keys).folder())
    assert tokenizer.encode("a") == [*tokenizer.encode("a", add_special=False), 256]


def test_sampling_defaults_come_from_the_file():
    values = {"general.sampling.temp": array.array("f", [0.6])[0], "general.sampling.top_k": 20}
    assert sampling_defaults(Metadata("model.gguf", values)) == {"temperature": 0.6, "top_k": 20}
