"""Logit processors for one request: biases, penalties, a minimum length, allowed tokens and a grammar.

All of it is rebuilt from the tokens when a request is submitted again.
"""

import functools
import math
from array import array
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentserve.kernels.transfer import beside
from latentserve.workers.protocol.grammar_limits import explain
from latentserve.workers.protocol.messages import Sampling, Submit
from latentserve.workers.sampling.budget import TOO_SLOW, GrammarBudget

DIVISOR, COST = range(2)


class SharedTerms:
    """What is the same for all the choices of a prompt. Each part may be as large as the vocabulary."""

    def __init__(self, submit: Submit, budget: GrammarBudget | None = None) -> None:
        self.sampling = submit.sampling
        self.prompt = submit.prompt
        self.budget = budget or GrammarBudget()
        self.allowed_bits: np.ndarray | None = None

    @functools.cached_property
    def bias(self) -> tuple[np.ndarray, np.ndarray]:
        """Tokens, and what is added to each."""
        pairs = self.sampling.logit_bias
        return np.array([token for token, _ in pairs], np.int64), np.array([bias for _, bias in pairs], np.float32)

    @functools.cached_property
    def repeated(self) -> np.ndarray:
        """The prompt's tokens in order, each once, if there is a penalty for repeating them."""
        penalised = self.prompt if self.sampling.repetition_penalty != 1 else []
        return np.unique(np.array(penalised, np.int64))

    def allowed(self, vocabulary: int) -> np.ndarray:
        """Return a bitmask of the request's `allowed_tokens`, or of all tokens if it lists none."""
        if self.allowed_bits is None:
            is_allowed = np.full(vocabulary, not self.sampling.allowed_tokens)
            is_allowed[list(self.sampling.allowed_tokens)] = True
            self.allowed_bits = np.packbits(is_allowed, bitorder="little")
        return self.allowed_bits


class LogitProcessor:
    def __init__(self, submit: Submit, matcher: Any = None, shared: SharedTerms | None = None) -> None:
        """`matcher` is llguidance's, at the start of the request's grammar."""
        self.sampling = submit.sampling
        self.matcher = matcher
        self.shared = shared or SharedTerms(submit)
        self.biased, self.biases = self.shared.bias
        self.repeated = self.shared.repeated
        self.budget = self.shared.budget
        self.generated = 0
        self.tokens = array("q")  # The distinct generated tokens, if they are penalised.
        self.terms = array("f")  # A divisor and a cost for each of those tokens.
        self.offsets: dict[int, int] = {}  # Where a token's terms start.
        self._count(submit.generated)
        if matcher:
            matcher.consume_tokens(submit.generated)  # This runs off the step loop, so the budget is not charged.

    @staticmethod
    def needed(sampling: Sampling) -> bool:
        is_masked = sampling.min_tokens or sampling.grammar or sampling.allowed_tokens
        return bool(is_masked or sampling.logit_bias or penalised(sampling))

    @property
    def grammar_error(self) -> str | None:
        """Why the grammar cannot go on, if it cannot."""
        if self.matcher and self.matcher.is_error():
            return explain(self.matcher.get_error().partition("\n")[0])
        return TOO_SLOW if self.budget.exhausted else None

    def advance(self, tokens: list[int]) -> None:
        self._count(tokens)
        if self.matcher and not self.budget.exhausted:
            with self.budget.spending():
                self.matcher.consume_tokens(tokens)

    def forced_tokens(self) -> list[int]:
        """Return the next tokens that the grammar forces."""
        if not self.matcher or self.budget.exhausted:
            return []
        with self.budget.spending():
            return self.matcher.compute_ff_tokens()

    def allowed(self, vocabulary: int) -> np.ndarray | None:
        """Return a bitmask of the allowed tokens, lowest bit first, or None if all are allowed."""
        too_short = self.generated < self.sampling.min_tokens
        if not (self.matcher or too_short or self.sampling.allowed_tokens):
            return None
        if self.matcher and not self.budget.exhausted:  # If exhausted, the request fails before this token is sent.
            self.budget.earn(1)
            with self.budget.spending():
                bits = np.frombuffer(self.matcher.compute_bitmask(), np.uint8)[: -(-vocabulary // 8)]
        else:
            bits = self.shared.allowed(vocabulary)  # A request cannot have both a grammar and allowed tokens.
        if not too_short:
            return bits
        without_stops = bits.copy()
        for token in self.sampling.stop_tokens:
            without_stops[token // 8] &= 0xFF ^ (1 << token % 8)
        return without_stops if without_stops.any() else bits  # A complete grammar must be allowed to end.

    def _count(self, tokens: list[int]) -> None:
        self.generated += len(tokens)
        if penalised(self.sampling):
            for token in tokens:
                self._penalise(token)

    def _penalise(self, token: int) -> None:
        cost = self.sampling.frequency_penalty
        if token not in self.offsets:
            self.offsets[token] = len(self.terms)
            self.tokens.append(token)
            self.terms.extend((1 if self._is_in_prompt(token) else self.sampling.repetition_penalty, 0))
            cost += self.sampling.presence_penalty
        self.terms[self.offsets[token] + COST] += cost

    def _is_in_prompt(self, token: int) -> bool:
        place = self.repeated.searchsorted(token)
        return bool(place < len(self.repeated) and self.repeated[place] == token)


def penalised(sampling: Sampling) -> bool:
    return bool(sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty)


def process_logits(logits: Tensor, processors: dict[int, LogitProcessor]) -> None:
    """Change the rows of logits [rows, vocabulary] that have a processor, in place."""
    if processors:
        apply_biases(logits, processors)
        apply_prompt_penalties(logits, processors)
        apply_penalties(logits, processors)
        apply_masks(logits, processors)


def apply_biases(logits: Tensor, processors: dict[int, LogitProcessor]) -> None:
    """Add the logit biases. Each set is scattered into one row of a table, however many choices share it."""
    vocabulary = logits.shape[1]
    active = {row: processor for row, processor in processors.items() if len(processor.biased)}
    if not active:
        return
    distinct = {processor.shared: processor for processor in active.values()}
    numbers = {shared: number for number, shared in enumerate(distinct)}
    places = np.concatenate([each.biased + number * vocabulary for number, each in enumerate(distinct.values())])
    biases = np.concatenate([each.biases for each in distinct.values()])
    table = logits.new_zeros(len(distinct), vocabulary).put_(beside(logits, places), beside(logits, biases))
    added = table.index_select(0, beside(logits, np.array([numbers[each.shared] for each in active.values()])))
    logits.index_add_(0, beside(logits, np.array(list(active))), added)


def apply_prompt_penalties(logits: Tensor, processors: dict[int, LogitProcessor]) -> None:
    vocabulary = logits.shape[1]
    active = {row: processor for row, processor in processors.items() if len(processor.repeated)}
    if not active:
        return
    places = beside(logits, np.concatenate([each.repeated + row * vocabulary for row, each in active.items()]))
    penalties = np.array([each.sampling.repetition_penalty for each in active.values()], np.float32)
    divisor = beside(logits, penalties.repeat([len(each.repeated) for each in active.values()]))
    logits.put_(places, discouraged(logits.take(places), divisor))


def apply_penalties(logits: Tensor, processors: dict[int, LogitProcessor]) -> None:
    """Apply the penalties for the generated tokens."""
    vocabulary = logits.shape[1]
    active = {row: processor for row, processor in processors.items() if processor.tokens}
    if not active:
        return
    places = beside(logits, np.concatenate([np.add(each.tokens, row * vocabulary) for row, each in active.items()]))
    terms = beside(logits, np.concatenate([each.terms for each in active.values()]))
    divisor, cost = terms.view(-1, 2).T
    logits.put_(places, discouraged(logits.take(places), divisor) - cost)


def discouraged(values: Tensor, divisor: Tensor) -> Tensor:
    return torch.where(values > 0, values / divisor, values * divisor)


def apply_masks(logits: Tensor, processors: dict[int, LogitProcessor]) -> None:
    vocabulary = logits.shape[1]
    masks = {}
    for row, processor in processors.items():
        if (bits := processor.allowed(vocabulary)) is not None:
            masks[row] = bits
    if not masks:
        return
    # A row of the table for each byte: -inf where a bit is clear, and 0 where it is set.
    is_set = np.arange(256)[:, None] >> np.arange(8) & 1
    table = beside(logits, np.where(is_set, np.float32(0), np.float32(-math.inf)))
    mask_bytes = beside(logits, np.concatenate(list(masks.values())))
    added = table.index_select(0, mask_bytes.int()).view(len(masks), -1)
    logits.index_add_(0, beside(logits, np.array(list(masks))), added[:, :vocabulary])
