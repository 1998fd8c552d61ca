"""Tokenizes a rendered chat. Only markers without a seam (see quoting.py) become control tokens."""

import copy
import functools
import math
import re
import secrets
import string
from collections.abc import Callable, Hashable

import tokenizers

from latentserve.cluster.text.prompts.quoting import any_of, cut_at, find_all
from latentserve.cluster.text.tokenizer import Tokenizer

BARRED_MARKER = re.compile(r"<[|｜].+[|｜]>")  # noqa: RUF001 (DeepSeek's markers do have those bars.)


def control_tokens(tokenizer: Tokenizer, structure: str) -> dict[str, int]:
    """The special tokens, and the other added tokens that are markers. `structure` is text that the server writes."""
    added = tokenizer.backend.get_added_tokens_decoder()
    return {token.content: number for number, token in added.items() if is_control(token, structure)}


def is_control(token: tokenizers.AddedToken, structure: str) -> bool:
    text = token.content
    if token.special or BARRED_MARKER.fullmatch(text):
        return bool(text.strip())
    # Words, runs of spaces and bare punctuation are ordinary text, even where a template has them too.
    is_ordinary = re.fullmatch(r"[\w\s]+", text) or not text.strip(string.punctuation + string.whitespace)
    return not is_ordinary and text in structure


class PromptEncoder:
    def __init__(
        self, tokenizer: Tokenizer, controls: dict[str, int], seam: str, divide: Callable[[str, str], str] | None = None
    ) -> None:
        """`divide` takes a prompt and a boundary, and puts the boundary wherever no token may span the text."""
        self.tokenizer = tokenizer
        self.divide = divide
        self.controls = controls
        self.control_ids = frozenset(controls.values()) - {unknown_token(tokenizer)}
        self.seam = seam
        # A marker of one character has its seam after it.
        self.markers = re.compile(f"{any_of(controls)}(?<!{any_of(c for c in controls if len(c) == 1)}(?={seam}))")
        self.alias = f"\ue000{secrets.token_hex(8)}"
        self.boundary = f"{self.alias}\ue001"

    def encode(
        self, prompt: str, add_special: bool = False, stop_after: float = math.inf, owner: Hashable = None
    ) -> list[int]:
        """Tokenizes the prompt, with quoted markers as plain text. The arguments are those of `Tokenizer.encode`."""
        if self.divide:
            prompt = self.divide(prompt, self.boundary)
        text = prompt.replace(self.seam, "")
        own_markers = self._count_markers(prompt)
        if not self.divide and (len(text) == len(prompt) or self._count_markers(text) == own_markers):
            tokens = self.tokenizer.encode(text, False, stop_after, owner)
            # A normalizer can make a marker out of other characters.
            if sum(map(self.control_ids.__contains__, tokens)) <= own_markers:
                return self.tokenizer.encode(text, True, stop_after, owner) if add_special else tokens
        tokens = self._encode_with_aliases(prompt, stop_after, owner)
        return self._with_special(tokens) if add_special else tokens

    def _count_markers(self, text: str) -> int:
        return sum(1 for _ in find_all(self.markers, text))

    def _encode_with_aliases(self, prompt: str, stop_after: float, owner: Hashable) -> list[int]:
        tokenizer, meanings = self._aliased
        starts = (match.start() for match in find_all(self.markers, prompt))
        text = self.alias.join(cut_at(prompt, starts)).replace(self.seam, "")
        tokens = tokenizer.encode(text, False, stop_after + text.count(self.boundary), owner)
        return [real for token in tokens for real in meanings.get(token, [token])]

    @functools.cached_property
    def _aliased(self) -> tuple[Tokenizer, dict[int, list[int]]]:
        """A tokenizer in which control tokens have secret aliases, and a map from its IDs to the real tokens.

        One pass over the whole prompt then splits the text around a quoted marker as it splits any other text.
        """
        real = self.tokenizer.backend
        backend = tokenizers.Tokenizer(real.model)  # The vocabulary is shared, not copied.
        backend.normalizer = real.normalizer
        backend.pre_tokenizer = real.pre_tokenizer
        added = {number: self._renamed(token) for number, token in real.get_added_tokens_decoder().items()}
        backend.add_tokens([*added.values(), tokenizers.AddedToken(self.boundary, normalized=False)])
        # Some vocabularies reach a control token from plain text, by their merges.
        in_vocabulary = {number: real.model.id_to_token(number) for number in self.control_ids}
        meanings = {number: self._spelled(piece) for number, piece in in_vocabulary.items() if piece}
        aliases = {token.content: number for number, token in backend.get_added_tokens_decoder().items()}
        meanings |= {aliases[token.content]: [number] for number, token in added.items()}
        meanings[aliases[self.boundary]] = []
        tokenizer = copy.copy(self.tokenizer)
        tokenizer.backend = backend
        return tokenizer, meanings

    def _renamed(self, token: tokenizers.AddedToken) -> tokenizers.AddedToken:
        if token.content not in self.controls:
            return token
        name = self.alias + token.content
        return tokenizers.AddedToken(name, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)

    def _spelled(self, piece: str) -> list[int]:
        return [token.id for character in piece for token in self.tokenizer.backend.model.tokenize(character)]

    def _with_special(self, tokens: list[int]) -> list[int]:
        """Adds the special tokens that the tokenizer puts around any text, but no second BOS token."""
        bare = self.tokenizer.encode("a", add_special=False)
        whole = self.tokenizer.encode("a")
        start = whole.index(bare[0])
        before = [] if tokens[:start] == whole[:start] else whole[:start]
        return [*before, *tokens, *whole[start + len(bare) :]]


def unknown_token(tokenizer: Tokenizer) -> int | None:
    """Returns the token for characters that the vocabulary lacks, if there is one. Any client text may produce it."""
    lacking = "\U0010fffd"
    found = tokenizer.special.intersection(tokenizer.encode(lacking, add_special=False))
    return min(found, default=None)
