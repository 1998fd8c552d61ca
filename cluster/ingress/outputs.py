"""What generation gives back, in no protocol's shape. Each protocol renders it in its own."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from latentserve.cluster.text.calls import Call, merge
from latentserve.workers.protocol.messages import Logprob, RoutedExperts


class FinishReason(Enum):
    STOP = auto()  # An end token, a stop token or a stop string.
    TOOL_CALLS = auto()  # A stop after at least one tool call.
    LENGTH = auto()
    ABORT = auto()  # An admin has ended the request.


CUT_SHORT = (FinishReason.LENGTH, FinishReason.ABORT)


class VersionSpan(NamedTuple):
    """The weights with the label `version` drew a choice's tokens from `start` up to `end`."""

    version: str
    start: int
    end: int


@dataclass(slots=True)
class Delta:
    """What one choice has added."""

    index: int
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    scores: list[Logprob] = field(default_factory=list)
    experts: list[RoutedExperts] = field(default_factory=list)
    finish: FinishReason | None = None
    stop_string: str | None = None  # The stop string that ended the choice, if any did.
    versions: list[VersionSpan] = field(default_factory=list)  # Only with --training-api.

    def add(self, other: "Delta") -> None:
        self.text += other.text
        self.reasoning += other.reasoning
        merge(self.calls, other.calls)
        self.tokens += other.tokens
        self.scores += other.scores
        self.experts += other.experts
        self.finish = other.finish
        self.stop_string = other.stop_string
        for span in other.versions:
            self.add_span(span)

    def add_span(self, span: VersionSpan) -> None:
        if self.versions and self.versions[-1].version == span.version:
            span = span._replace(start=self.versions.pop().start)
        self.versions.append(span)


@dataclass(slots=True)
class Usage:
    """A request's tokens. A prompt counts once, however many choices it has."""

    prompt: int = 0
    cached: int = 0  # The prompt tokens that hit the prefix cache.
    generated: int = 0
    reasoning: int = 0  # The generated tokens that are reasoning.
    drafted: int = 0
    accepted: int = 0  # The draft tokens that were accepted.
    predicted: int = 0  # The draft tokens that came from the request's predicted output.
    predicted_accepted: int = 0

    @property
    def total(self) -> int:
        return self.prompt + self.generated
