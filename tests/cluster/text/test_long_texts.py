"""A long text is encoded a window at a time, to the tokens that one call would give."""

import random
from unittest import mock

import pytest

from latentserve.cluster.text import tokenizer as module
from latentserve.cluster.text import window_cache
from latentserve.cluster.text.tokenizer import Tokenizer

PARTS = [
    "word",
    " the",
    " ",
    "   ",
    "\n\n",
    "1234567",
    "你好",
    "👩‍👩‍👧",
    "'s",
    "é",
    "<|im_end|>",
    "<s>",
    "...",
    "a" * 90,
]
TEXTS = {
    "mixed": "".join(random.Random(0).choices(PARTS, k=4000)),
    "digits": "1234567" * 3000,
    "one word": "".join(random.Random(0).choices("etaoin", k=20_000)),
    "one letter": "a" * 20_001,
    "spaces": " " * 20_001 + "end",
}


@pytest.fixture(scope="module", params=["v3", "demo"])
def tokenizer(request, checkpoint):
    return Tokenizer(checkpoint(request.param))


@pytest.mark.parametrize("add_special", [False, True])
@pytest.mark.parametrize("name", TEXTS)
def test_windows_change_no_token(tokenizer, monkeypatch, name, add_special):
    whole = tokenizer.encode(TEXTS[name], add_special)
    monkeypatch.setattr(module, "WINDOW", 3001)
    assert tokenizer.encode(TEXTS[name], add_special) == whole


def test_a_text_that_grows_is_encoded_only_from_its_last_window_and_only_for_its_owner(tokenizer, monkeypatch):
    text = TEXTS["mixed"]
    whole = tokenizer.encode(text)
    monkeypatch.setattr(module, "WINDOW", 3001)
    tokenizer.encode(text[:-500], owner="ann")
    encode = mock.Mock(wraps=tokenizer._encode)
    monkeypatch.setattr(tokenizer, "_encode", encode)

    def characters_encoded(owner):
        encode.reset_mock()
        assert tokenizer.encode(text, owner=owner) == whole
        return sum(len(call.args[0]) for call in encode.call_args_list)

    assert characters_encoded("ann") < len(text) / 2 and characters_encoded("bob") >= len(text)


def test_the_cache_of_windows_keeps_its_latest_tokens_and_no_text(monkeypatch):
    monkeypatch.setattr(window_cache, "CACHED_TOKENS", 10)
    cache, encode = window_cache.WindowCache(), mock.Mock(side_effect=lambda text: (len(text), list(text.encode())))
    for window in ("first", "next", "first", "last", "first", "next"):
        assert cache.get("ann", window, encode) == (len(window), list(window.encode()))
    assert [call.args[0] for call in encode.call_args_list] == ["first", "next", "last", "next"]
    assert "first" not in repr(vars(cache))


def test_encoding_stops_soon_after_the_limit(tokenizer):
    assert 100 < len(tokenizer.encode("1" * 10**7, stop_after=100)) <= module.WINDOW + 2
