"""Grammars, compiled by llguidance for a checkpoint's tokens. The ingress checks one, and rank 0 follows it."""

import contextlib
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from latentserve.workers.protocol.added_tokens import misread_tokens
from latentserve.workers.protocol.grammar_limits import explain, new_matcher
from latentserve.workers.protocol.startup import ModelFacts

CACHED = 128
CACHED_SECONDS = 4.0  # This caps the cached grammars' total compile time, the only measure of their memory.


class GrammarError(ValueError):
    """The message says what is wrong with the grammar."""


@dataclass(slots=True)
class Compiled:
    lock: threading.Lock = field(default_factory=threading.Lock)  # A request's choices all come at once.
    matcher: Any = None
    seconds: float = 0.0


@dataclass(frozen=True, slots=True)
class TokenTable:
    """A vocabulary in the form that llguidance's `TokenizerWrapper` takes."""

    tokens: list[bytes]
    special_token_ids: list[int]
    eos_token_id: int
    encode: Callable[[bytes], list[int]]
    bos_token_id: None = None

    def __call__(self, text: bytes) -> list[int]:
        return self.encode(text)


def read_tokens(model: ModelFacts) -> Any:
    """Build llguidance's tokenizer, and correct it where it misreads a token or lacks an end token."""
    from llguidance import LLTokenizer, TokenizerWrapper

    text = Path(model.folder, "tokenizer.json").read_text(encoding="utf-8")
    ends = list(model.end_tokens)
    if not ends:
        raise ValueError("it names no end token")
    misread = misread_tokens(text)
    if not misread:
        with contextlib.suppress(ValueError):  # An end token may be one of the embedding's spare rows.
            return LLTokenizer(text, n_vocab=model.vocabulary, eos_token=ends)
    own = LLTokenizer(text, n_vocab=model.vocabulary)
    numbers = range(model.vocabulary)
    tokens = [misread[number].encode() if number in misread else own.decode_bytes([number]) for number in numbers]
    table = TokenTable(tokens, list(filter(own.is_special_token, numbers)), ends[0], own.tokenize_bytes)
    return LLTokenizer(TokenizerWrapper(table), eos_token=ends)


class Grammars:
    def __init__(self, model: ModelFacts) -> None:
        """Reading the tokenizer holds the GIL for up to a second, so it is done once, at start."""
        self.compiled: OrderedDict[str, Compiled] = OrderedDict()  # The most recently used entry comes last.
        self.lock = threading.Lock()
        self.tokens: Any = None
        try:
            self.tokens = read_tokens(model)
        except (ImportError, OSError, ValueError) as error:  # Requests without a grammar can still be served.
            self.why_unavailable = f"llguidance cannot read this model's tokenizer ({error})."

    def matcher(self, grammar: str) -> Any:
        """Return a new matcher at the grammar's start. Compiling releases the GIL."""
        if self.tokens is None:
            raise GrammarError(self.why_unavailable)
        compiled = self._entry(grammar)
        with compiled.lock:
            if compiled.matcher is None:
                began = time.thread_time()
                compiled.matcher = new_matcher(self.tokens, grammar)
                compiled.seconds = time.thread_time() - began
            if compiled.matcher.is_error():
                raise GrammarError(f"The grammar cannot be enforced: {explain(compiled.matcher.get_error())}")
            return compiled.matcher.deep_copy()

    def _entry(self, grammar: str) -> Compiled:
        with self.lock:
            entry = self.compiled.pop(grammar, None) or Compiled()
            while len(self.compiled) >= CACHED or sum(each.seconds for each in self.compiled.values()) > CACHED_SECONDS:
                self.compiled.popitem(last=False)
            self.compiled[grammar] = entry
        return entry
