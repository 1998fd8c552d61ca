"""Tokenizers and generation configs as fine-tuning leaves them, from the ingress's text to rank 0's grammars."""

import json
from pathlib import Path

import pytest
import tiny
import transformers
from llguidance import LLMatcher
from tokenizers import AddedToken

from latentserve.cluster.text.detokenizer import Detokenizer
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.workers.inspection import prepare
from latentserve.workers.protocol.startup import Options
from latentserve.workers.sampling.grammars import Grammars

FIRST_ADDED = 259


def template(end):
    return "{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}" + end + "\n{% endfor %}"


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Writes a folder without weights, whose configs both end on token 0."""

    def write(*added, rows=300, **attributes):
        tokenizer = tiny.byte_tokenizer()
        tokenizer.add_tokens(list(added))
        for name, value in attributes.items():
            setattr(tokenizer, name, value)
        tokenizer.save_pretrained(folder)
        transformers.LlamaConfig(vocab_size=rows, bos_token_id=0, eos_token_id=0).save_pretrained(folder)
        transformers.GenerationConfig(eos_token_id=0).save_pretrained(folder)
        return folder

    folder = tmp_path / "model"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return write


def special(text):
    return AddedToken(text, special=True)


def update(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def facts_of(folder):
    return prepare(Options(str(folder)), weights=False)


def tokenizer_of(folder):
    return Tokenizer(Path(facts_of(folder).folder))


def accepts(folder, pattern, tokens):
    """Whether rank 0's masks let a model draw these tokens and then end."""
    facts = facts_of(folder)
    matcher = Grammars(facts).matcher(LLMatcher.grammar_from_regex(pattern))
    for token in [*tokens, facts.end_tokens[-1]]:
        if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
            return False
        matcher.consume_token(token)
    return True


def test_the_tokenizers_end_token_ends_a_reply(save):
    assert facts_of(save(special("<|im_end|>"), eos_token="<|im_end|>")).end_tokens == (0, FIRST_ADDED)


@pytest.mark.parametrize("named", ["<|im_end|>", {"content": "<|im_end|>", "lstrip": False}], ids=["text", "object"])
@pytest.mark.parametrize("newer_config", [{}, {"added_tokens_decoder": {}}])
def test_the_end_token_of_special_tokens_map_ends_a_reply(save, named, newer_config):
    folder = save(special("<|im_end|>"))
    update(folder / "special_tokens_map.json", eos_token=named)
    update(folder / "tokenizer_config.json", **newer_config)
    assert FIRST_ADDED in facts_of(folder).end_tokens


@pytest.mark.parametrize("end", [special("<|end|>"), "<|end|>"], ids=["special", "ordinary"])
@pytest.mark.parametrize("written", ["<|end|>", " <|end|>", "</answer><|end|>"])
def test_the_token_with_which_the_template_ends_a_turn_ends_a_reply(save, end, written):
    folder = save(end, "</answer>", "\n\n", chat_template=template(written + "\n"))
    assert facts_of(folder).end_tokens == (0, 1, FIRST_ADDED)


def test_a_turn_has_its_own_end_though_the_template_closes_the_conversation_with_another(save):
    folder = save("<|end|>", chat_template=template("<|end|>") + "{{ eos_token }}")
    assert facts_of(folder).end_tokens == (0, 1, FIRST_ADDED)


def test_a_template_that_ends_a_turn_with_text_adds_no_end_token(save):
    assert facts_of(save("\n\n", chat_template=template("\n"))).end_tokens == (0, 1)


@pytest.mark.parametrize("strange", [-1, None, 300, [None, 9999]])
def test_an_end_token_that_cannot_be_drawn_is_left_out(save, strange):
    folder = save()
    for name in ("config.json", "generation_config.json"):
        update(folder / name, eos_token_id=strange)
    assert facts_of(folder).end_tokens == (1,)


def test_a_spare_row_of_the_embedding_can_end_a_grammar(save):
    update((folder := save()) / "config.json", eos_token_id=299)
    assert accepts(folder, "[0-9]+", tokenizer_of(folder).encode("12"))


def test_a_token_added_with_no_resize_is_spelled_out_and_grammars_work(save):
    folder = save(special("[PAD]"), "word", rows=FIRST_ADDED, pad_token="[PAD]")
    tokens = tokenizer_of(folder).encode("a [PAD] word")
    assert tokens == tiny.byte_tokenizer().encode("a [PAD] word")
    assert accepts(folder, r"a \[PAD\] word", tokens)
    assert tokenizer_of(folder).wrapped.chat_template == tiny.TEMPLATE


@pytest.mark.parametrize("file", ["added_tokens.json", "tokenizer_config.json"])
def test_grammars_know_a_token_that_tokenizer_json_lacks(save, file):
    folder = save()
    listed = {"added_tokens_decoder": {str(FIRST_ADDED): {"content": "word", "special": False}}}
    update(folder / file, **{"word": FIRST_ADDED} if file == "added_tokens.json" else listed)
    assert tokenizer_of(folder).encode("word") == [FIRST_ADDED]
    assert accepts(folder, "[a-z]+", [FIRST_ADDED])


@pytest.mark.parametrize("added", ["café", "ü", "ą", "Ġx", "naïve é", "中é", special("<é>")], ids=str)
def test_an_added_token_comes_out_as_its_text(save, added):
    folder = save(added)
    tokenizer, word = tokenizer_of(folder), str(added)
    [token] = tokenizer.encode(word)
    tokens = tokenizer.encode(text := f"中{word}{word} 文{word}")
    assert tokenizer.bytes_of(token) == word.encode()
    assert tokenizer.decode(tokens, skip_special=False) == text
    assert tokenizer.decode([token]) == (word if isinstance(added, str) else "")
    stream = Detokenizer(tokenizer, prompt=[token])
    assert "".join(map(stream.push, tokens)) + stream.flush() == text
    assert accepts(folder, f"{word}+|[a-z]", [token]) == isinstance(added, str)


@pytest.mark.parametrize(("letter", "other"), [("é", "高"), ("©", "é"), ("ł", "à"), ("Â°", "±")])
def test_an_added_letter_that_is_also_a_byte_of_another_is_told_by_its_neighbours(save, letter, other):
    tokenizer = tokenizer_of(save(*letter))
    assert set(tokenizer.encode(letter)) & set(tokenizer.encode(other))
    letter = letter[-1]
    tokens = tokenizer.encode(text := f"{letter}{other}{letter} caf{letter} {letter * 40}{other}{letter}")
    stream = Detokenizer(tokenizer, prompt=tokenizer.encode(letter))
    assert tokenizer.decode(tokens) == "".join(map(stream.push, tokens)) + stream.flush() == text


def test_vocab_json_and_merges_txt_make_a_tokenizer(save):
    folder = save()
    tiny.byte_tokenizer().backend_tokenizer.model.save(str(folder))
    (folder / "tokenizer.json").unlink()
    config = {"tokenizer_class": "GPT2Tokenizer", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    text = " Two  wörds</s>"
    assert tokenizer_of(folder).encode(text) == transformers.AutoTokenizer.from_pretrained(folder).encode(text)


def test_a_processors_chat_template_json_is_read(save):
    folder = save(chat_template=None)
    update(folder / "chat_template.json", chat_template=tiny.TEMPLATE)
    assert tokenizer_of(folder).wrapped.chat_template == tiny.TEMPLATE


def test_do_sample_false_makes_greedy_the_default(save):
    update((folder := save()) / "generation_config.json", do_sample=False, temperature=0.6)
    assert facts_of(folder).generation["temperature"] == 0


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["absent", "invalid"])
def test_config_json_gives_the_defaults_without_a_generation_config(save, damage):
    damage((folder := save()) / "generation_config.json")
    update(folder / "config.json", temperature=0.3, top_k=50)
    assert facts_of(folder).generation == {"temperature": 0.3}
