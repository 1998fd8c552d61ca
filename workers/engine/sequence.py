"""One choice of one request, as the scheduler sees it."""

from collections import Counter, abc
from dataclasses import dataclass
from typing import Any

from latentserve.workers.kv_cache.manager import PagedSequence
from latentserve.workers.protocol.messages import BACKGROUND, Prefix, Submit


class Sequence(PagedSequence):
    def __init__(self, submit: Submit, capacity: int, number: int) -> None:
        max_length = min(capacity, len(submit.prompt) + submit.sampling.max_tokens)
        prefix = Prefix(submit.scope, submit.prompt + submit.generated, submit.images)
        super().__init__(prefix, len(submit.prompt), max_length, submit.priority)
        self.key = submit.key
        self.sampling = submit.sampling
        self.prompt = submit.prompt
        self.images = submit.images
        self.scope = submit.scope
        self.adapter = 0  # The number by which the ranks know its adapter, if it has one.
        self.tenant = submit.tenant
        self.arrival = (submit.arrived, number)
        self.cached: int | None = None  # Tokens that it found in the cache when it first started.
        self.started_at = 0  # The position from which it last started or resumed.
        self.returns = submit.returns
        # The longest hit that a fetch might give it. That is the last fetch's result, if pages were evicted since.
        self.fetchable = 0 if submit.recompute else len(self.tokens)
        self.fetched: Counter[str] = Counter()  # The tokens that were fetched for it, by tier.
        self.steps_in_flight = 0
        self.finished = False
        self.is_plain = submit.sampling.logprobs is None  # If so, the engine adds nothing to outputs after the first.
        self.next_routed = submit.sampling.experts_from  # The first position whose routed experts are still wanted.
        if self.next_routed is not None and submit.generated:
            self.next_routed = max(self.next_routed, len(self.tokens) - 1 - submit.forced)
        self.routed: list[Any] = []  # Arrays of the routed experts that have not been reported yet.

    def __lt__(self, other: "Sequence") -> bool:
        """Order sequences so that the greatest is the first to be preempted."""
        return (self.priority, self.arrival) < (other.priority, other.arrival)

    @property
    def is_background(self) -> bool:
        return self.priority == BACKGROUND

    @property
    def reusable_length(self) -> int:
        length = super().reusable_length
        return length if self.next_routed is None else min(length, self.next_routed)

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.prompt_length

    def decode_length(self) -> int:
        """Return 1 for a decode, whose token may be in flight. Return 0 in prefill, or if no token may follow."""
        planned = self.planned
        in_prefill = planned < self.prompt_length or planned + 1 < len(self.tokens)
        return 0 if in_prefill or planned + 1 >= self.max_length else 1

    def prefill_length(self) -> int:
        """The known tokens that are still to be computed, when it is not decoding."""
        return max(0, len(self.tokens) - self.planned)

    def scores_prompt(self) -> bool:
        return self.sampling.score_prompt and self.planned < self.prompt_length and not self.generated


@dataclass(slots=True)  # Not frozen, which would triple the cost of making one.
class Chunk:
    """The part of one sequence that a step computes. The defaults are a decode's."""

    sequence: Sequence
    start: int
    length: int
    logit_rows: int  # How many of its last tokens need logits.
    samples: bool = True  # Whether it reaches the sequence's end, and so yields tokens.
    is_decode: bool = True  # Whether it starts with the last sampled token. Prefill may be one token long too.
    drafts: abc.Sequence[int] = ()  # A decode's last tokens, which are not committed. They may be placeholders.
    draws: int = 1  # If it samples, at how many of its last tokens. All but one of these draws verify a draft.

    @property
    def end(self) -> int:
        return self.start + self.length

    def set_drafts(self, drafts: abc.Sequence[int], verified: bool) -> None:
        """Lengthen or shorten a decode. The cache rows of dropped drafts are overwritten later."""
        self.sequence.planned += len(drafts) - len(self.drafts)
        self.drafts = drafts
        self.length = self.logit_rows = 1 + len(drafts)
        self.draws = 1 if verified else self.length
