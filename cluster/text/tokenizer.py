"""A checkpoint's tokenizer."""

import itertools
import json
import math
from array import array
from collections.abc import Hashable, Iterable, Iterator
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from tokenizers.pre_tokenizers import ByteLevel

from latentserve.cluster.text.departure import check_client
from latentserve.cluster.text.window_cache import WindowCache, WindowStart
from latentserve.workers.protocol.added_tokens import misread_tokens
from latentserve.workers.protocol.startup import StartupError

WINDOW = 1 << 14  # Characters that are encoded at once. Encoding takes some hundreds of bytes for each.
OVERLAP = 1024  # Characters at a window's end, whose tokens may depend on what follows.
LONGEST_TOKEN = 256  # Characters.
MANY_TOKENS = 4096


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        # Not AutoTokenizer: DeepSeek's config names a Llama class, which would rebuild it and lose its spaces.
        from transformers import PreTrainedTokenizerFast

        if not (folder / "tokenizer.json").exists():
            raise StartupError(f"{folder} has no tokenizer.json.")
        try:
            self.wrapped = PreTrainedTokenizerFast.from_pretrained(folder)
        except Exception as error:  # tokenizers raises plain Exception.
            raise StartupError(f"The tokenizer in {folder} cannot be read: {' '.join(str(error).split())}") from error
        self.file = folder / "tokenizer.json"
        self.backend = self.wrapped.backend_tokenizer
        self.backend.no_truncation()
        self.backend.no_padding()
        self.special = frozenset(n for n, token in self.backend.get_added_tokens_decoder().items() if token.special)
        config = folder / "tokenizer_config.json"
        self.adds_start = config.exists() and bool(json.loads(config.read_bytes()).get("add_bos_token"))
        serialized = self.backend.to_str()
        # The decoder is given these ordinary tokens in place of each added token that it would misread.
        self.spellings = {token: self._spell(text) for token, text in misread_tokens(serialized).items()}
        try:
            self.guide: LLTokenizer | None = LLTokenizer(serialized)
        except ValueError:  # llguidance supports only byte-level and byte-fallback tokenizers.
            self.guide = None
        # An added `é` has the ID of the byte 0xE9, which other characters contain. Its neighbours tell them apart.
        self.ambiguous = {
            number: self._spell(token.content)
            for number, token in self.backend.get_added_tokens_decoder().items()
            if self.guide and len(data := self.guide.decode_bytes([number])) == 1 and not data.isascii()
        }
        self.windows = WindowCache()

    def model_config(self) -> dict[str, Any]:
        """Returns the config.json beside the tokenizer. A GGUF file's tokenizer has none, and gives an empty one."""
        config = self.file.with_name("config.json")
        return json.loads(config.read_bytes()) if config.exists() else {}

    def has_token(self, text: str) -> bool:
        return self.backend.token_to_id(text) is not None

    def encode(
        self, text: str, add_special: bool = True, stop_after: float = math.inf, owner: Hashable = None
    ) -> list[int]:
        """Tokenizes the text. With `add_special`, a model that wants a BOS token gets one, even if the text has its
        own.

        If the text has more than `stop_after` tokens, the result may be truncated, but is still longer than that.
        With an `owner`, a long text's windows are cached for that owner's later texts, such as a chat's next turn.
        """
        if len(text) <= WINDOW:
            tokens = self._encode(text, add_special)
        else:
            tokens = []
            for piece in self._pieces(text, owner):
                tokens += piece
                if len(tokens) > stop_after:
                    break
            if add_special:
                tokens = self._with_special(tokens)
        start = self.wrapped.bos_token_id
        if not add_special or start is None:
            return tokens
        if tokens[:2] == [start, start]:
            return tokens[1:]
        return [start, *tokens] if self.adds_start and tokens[:1] != [start] else tokens

    def decode(self, tokens: list[int], skip_special: bool = True) -> str:
        if self.spellings or self.ambiguous:
            tokens = self.spelled([token for token in tokens if not (skip_special and token in self.special)])
        if len(tokens) > MANY_TOKENS:  # Only the batch call lets other threads run meanwhile.
            return str(self.backend.decode_batch([tokens], skip_special_tokens=skip_special)[0])
        return str(self.backend.decode(tokens, skip_special_tokens=skip_special))

    def spelled(self, tokens: list[int]) -> list[int]:
        """Returns tokens for the same text that the backend decodes correctly."""
        tokens = [each for token in tokens for each in self.spellings.get(token, [token])]
        if self.ambiguous.keys().isdisjoint(tokens):
            return tokens
        pieces = list(map(self.bytes_of, tokens))
        # A byte that is no part of a character becomes one question mark, so every token keeps its offset.
        checked = b"".join(pieces).decode(errors="surrogateescape").encode(errors="replace")
        spelled = []
        for token, end in zip(tokens, itertools.accumulate(map(len, pieces)), strict=True):
            is_letter = token in self.ambiguous and checked[end - 1] == ord("?")
            spelled += self.ambiguous[token] if is_letter else [token]
        return spelled

    def continues_character(self, token: int) -> bool:
        return b"\x80" <= self.bytes_of(token) < b"\xc0"

    def bytes_of(self, token: int) -> bytes:
        """Returns the token's bytes, perhaps part of a character. A model's vocabulary may exceed its tokenizer's."""
        if self.guide and token < self.guide.vocab_size and token not in self.spellings:
            return self.guide.decode_bytes([token])
        return self.decode([token], skip_special=False).encode()

    def _spell(self, text: str) -> list[int]:
        """Encodes the text with one token for each byte."""
        [(characters, _)] = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str(text)
        return [token for token in map(self.backend.token_to_id, characters) if token is not None]

    def _encode(self, text: str, add_special: bool = False) -> list[int]:
        # Only the batch call lets other threads run meanwhile.
        tokens: list[int] = self.backend.encode_batch_fast([text], add_special_tokens=add_special)[0].ids
        return tokens

    def _pieces(self, text: str, owner: Hashable) -> Iterator[Iterable[int]]:
        """Yields the text's tokens, a window at a time."""
        start = 0
        size = WINDOW
        while start + size < len(text):
            check_client()
            window = text[start : start + size]
            if owner is None:
                characters, tokens = self._start_of(window)
            else:  # A copy of this tokenizer with another backend shares the cache.
                characters, tokens = self.windows.get((owner, self), window, self._start_of)
            yield tokens
            start += characters
            size = WINDOW if characters else 2 * size
        yield self._encode(text[start:])

    def _start_of(self, window: str) -> WindowStart:
        """Finds a split near the window's end that changes no token. Returns the characters and tokens before it."""
        tokens = self._encode(window)
        latest = len(window) - OVERLAP
        for place in range(latest, latest - LONGEST_TOKEN, -1):
            rest = self._encode(window[place:])
            if rest and tokens[-len(rest) :] == rest:
                return place, array("i", tokens[: -len(rest)])
        return 0, ()

    def _with_special(self, tokens: list[int]) -> list[int]:
        """Adds the special tokens that the tokenizer puts around any text."""
        sample = self.backend.encode("a")
        own = [place for place, sequence in enumerate(sample.sequence_ids) if sequence is not None]
        return [*sample.ids[: own[0]], *tokens, *sample.ids[own[-1] + 1 :]]
