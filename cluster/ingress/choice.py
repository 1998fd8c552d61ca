"""One choice's tokens as they come, turned into reasoning, text and tool calls."""

from collections.abc import Set
from dataclasses import dataclass, field, replace

from latentserve.cluster.ingress.outputs import Delta, FinishReason, VersionSpan
from latentserve.cluster.text.answer import AnswerParser, Reader
from latentserve.cluster.text.call_reader import CallReader
from latentserve.cluster.text.calls import Call, merge
from latentserve.cluster.text.detokenizer import Detokenizer
from latentserve.cluster.text.formats import Format
from latentserve.cluster.text.reasoning import K3_TAGS, ReasoningParser, Thinking, ThinkTags
from latentserve.cluster.text.tokenizer import Tokenizer
from latentserve.cluster.text.xtml_reply import ChannelParser, ResponseReader, stand_ins
from latentserve.workers.protocol.messages import Logprob, Opening, Output, RoutedExperts, Submit

ENDINGS = {"stop": FinishReason.STOP, "abort": FinishReason.ABORT}


@dataclass(frozen=True, slots=True)
class ParseOptions:
    """How a choice's tokens become text."""

    stops: list[str] = field(default_factory=list)
    keep_stop: bool = False
    hidden: Set[int] = frozenset()  # Tokens that have no text.
    thinking: Thinking = Thinking.NEVER
    tool_format: Format | None = None  # None if there may be no calls.
    schemas: dict[str, dict] = field(default_factory=dict)  # Each tool's parameter schema, by name.
    single_call: bool = False
    forced_call: bool = False  # Stop strings do not apply to a forced call.
    prompt_only: bool = False  # The one token that the engine samples is dropped.
    custom_tools: Set[str] = frozenset()
    prefix: str = ""  # The end of what the reply has already said in the prompt.
    banned: Set[int] = frozenset()  # Tokens that would begin a call where there may be none.
    reasoning_budget: int | None = None  # Tokens.
    think_tags: ThinkTags = field(default_factory=ThinkTags)


class Choice:
    """One choice of a reply. Each token passes through the detokenizer, the reasoning parser and the answer parser."""

    def __init__(self, submit: Submit, tokenizer: Tokenizer, options: ParseOptions) -> None:
        self.submit = submit
        self.options = options
        self.opening = Opening(0.0, 0, [], "")
        self.generated: list[int] = []
        self.next_routed = submit.sampling.experts_from or 0  # The first position whose experts no delta has had.
        self.reasoning_tokens = 0
        self.finished = False
        self.tokenizer = tokenizer
        self.detokenizer, self.reasoning_parser, reader = self._parsers()
        self.answer_parser = AnswerParser(
            options.stops, options.keep_stop, reader, options.single_call, options.custom_tools
        )
        if options.prefix and options.thinking is Thinking.NEVER:
            self.answer_parser.continue_from(options.prefix.rpartition(options.think_tags.close)[2])

    @property
    def generated_tokens(self) -> int:
        return len(self.generated)

    def read(self, output: Output, delta: Delta) -> Output:
        """Parses the engine's `output` into `delta`, and returns that output.

        If the reasoning budget runs out, the closing think tag replaces the remaining tokens. An amended output is then
        returned instead, and the choice must be submitted to the engine again.
        """
        if output.opening and not self.generated:
            self.opening = output.opening
        if self.options.prompt_only:
            if output.experts:
                self._add_experts(output.experts, delta)
            self._finish(FinishReason.LENGTH, delta)
            return output
        stopped = output.finish == "stop"
        for count, token in enumerate(output.tokens, 1):
            is_last = count == len(output.tokens)
            self._add_token(token, (output.scores or [])[count - 1 : count], stopped and is_last, delta)
            if output.version:
                delta.add_span(VersionSpan(output.version, self.generated_tokens - 1, self.generated_tokens))
            if output.experts:
                self._add_experts(output.experts, delta)
            if self.finished:
                return output
            if not (is_last and output.finish) and (closing := self._closing_if_due()):
                return self._close_reasoning(output, count, closing, delta)
        if output.finish:
            self._write(*self.reasoning_parser.push(self.detokenizer.flush()), delta)
            self._write(*self.reasoning_parser.flush(ended=stopped), delta)
            self._finish(ENDINGS.get(output.finish, FinishReason.LENGTH), delta)
        return output

    def _parsers(self) -> tuple[Detokenizer, ReasoningParser | ChannelParser, Reader | None]:
        options = self.options
        if options.think_tags == K3_TAGS:
            detokenizer = Detokenizer(self.tokenizer, self.submit.prompt, options.hidden, stand_ins(self.tokenizer))
            channels = ChannelParser(options.thinking is Thinking.OPENED, is_continued=bool(options.prefix))
            return detokenizer, channels, ResponseReader(options.schemas)
        thought_reader = None if options.thinking is Thinking.NEVER else self._call_reader()
        reasoning_parser = ReasoningParser(options.thinking, options.think_tags, thought_reader, options.prefix)
        return Detokenizer(self.tokenizer, self.submit.prompt, options.hidden), reasoning_parser, self._call_reader()

    def _call_reader(self) -> CallReader | None:
        options = self.options
        if not options.tool_format:
            return None
        is_enforced = self.submit.sampling.grammar is not None
        return CallReader(options.tool_format, options.schemas, options.think_tags.close, exact=is_enforced)

    def _add_token(self, token: int, scores: list[Logprob], is_stop_token: bool, delta: Delta) -> None:
        self.generated.append(token)
        if self.reasoning_parser.reasoning:
            self.reasoning_tokens += 1
        delta.tokens.append(token)
        delta.scores += scores
        if not is_stop_token or self.options.keep_stop:
            reasoning, answer = self.reasoning_parser.push(self.detokenizer.push(token))
            self._write(reasoning, answer, delta)

    def _add_experts(self, experts: RoutedExperts, delta: Delta) -> None:
        """Takes the rows before the latest token. Those after it may belong to tokens that a stop string drops."""
        start = self.next_routed
        self.next_routed = end = max(start, len(self.submit.prompt) + self.generated_tokens - 1)
        size = len(experts.data) // max(1, experts.shape[0])
        data = experts.data[(start - experts.start) * size : (end - experts.start) * size]
        delta.experts.append(RoutedExperts(start, (end - start, *experts.shape[1:]), experts.dtype, data))

    def _closing_if_due(self) -> list[int]:
        budget = self.options.reasoning_budget
        if budget is None or self.reasoning_tokens < budget or not self.reasoning_parser.reasoning:
            return []
        if self.detokenizer.held or self.reasoning_parser.holds_marker:  # Half a character, or half a marker.
            return []
        closing = self.tokenizer.encode(self.options.think_tags.close, add_special=False)
        has_room = self.generated_tokens + len(closing) < self.submit.sampling.max_tokens
        return closing if has_room else []

    def _close_reasoning(self, output: Output, kept: int, closing: list[int], delta: Delta) -> Output:
        self.submit = replace(self.submit, forced=len(closing))
        certain = [Logprob(0.0, [])] if output.scores else []
        for token in closing:
            self._add_token(token, certain, False, delta)
        scores = output.scores and output.scores[:kept] + certain * len(closing)
        return output._replace(tokens=output.tokens[:kept] + closing, scores=scores, finish=None)

    def _write(self, reasoning: str, answer: str, delta: Delta) -> None:
        if self.finished:
            return
        delta.reasoning += reasoning
        if self.reasoning_parser.ended_by_call:
            self.answer_parser.expect_think_end()
        if answer:
            may_stop = self.generated_tokens > self.submit.sampling.min_tokens
            add_answer(delta, *self.answer_parser.push(answer, may_stop))
        if self.answer_parser.done:
            self._finish(FinishReason.STOP, delta)

    def _finish(self, reason: FinishReason, delta: Delta) -> None:
        if self.finished:
            return
        parser = self.answer_parser
        add_answer(delta, *parser.flush(ended=reason is FinishReason.STOP))
        if parser.done or reason is FinishReason.STOP:
            reason = FinishReason.TOOL_CALLS if parser.count else FinishReason.STOP
        delta.stop_string = parser.stop
        delta.finish = reason
        self.finished = True


def add_answer(delta: Delta, text: str, calls: list[Call]) -> None:
    delta.text += text
    merge(delta.calls, calls)
