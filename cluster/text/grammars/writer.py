"""Combines schemas, patterns and tools into one llguidance grammar."""

import json

import llguidance

from latentserve.cluster.errors import SERVER_FAULTS, ApiError
from latentserve.cluster.text.grammars.calls.tools import Calls
from latentserve.cluster.text.grammars.check import GrammarChecker
from latentserve.cluster.text.grammars.lark import quoted
from latentserve.cluster.text.grammars.reply import reply_grammar
from latentserve.cluster.text.grammars.xtml import xtml_grammar
from latentserve.cluster.text.reasoning import K3_TAGS, Thinking, ThinkTags
from latentserve.cluster.text.schemas.conversion import MAX_BYTES, TOO_LARGE, Part
from latentserve.cluster.text.tokenizer import Tokenizer


def from_regex(pattern: str) -> Part:
    return {"lark_grammar": json.loads(llguidance.grammar_from("regex", pattern))["grammars"][0]["lark_grammar"]}


def from_choices(choices: list[str], param: str) -> Part:
    if sum(map(len, choices)) + len(choices) * len('"" | ') > MAX_BYTES:
        raise ApiError(TOO_LARGE, param)
    return {"lark_grammar": f"start: CHOICE\nCHOICE: {' | '.join(map(quoted, choices))}"}


def from_ebnf(text: str, param: str) -> Part:
    try:
        return {"lark_grammar": llguidance.grammar_from("gbnf", text)}
    except SERVER_FAULTS:
        raise
    except Exception as error:  # llguidance's converter raises plain Exception.
        raise ApiError(f"The grammar cannot be read: {str(error)[:300]}", param) from error


class GrammarWriter:
    def __init__(self, tokenizer: Tokenizer, tags: ThinkTags) -> None:
        self.tokenizer = tokenizer
        self.tags = tags
        self.checker = GrammarChecker(tokenizer.file)

    def write(
        self, param: str, answer: Part | None, thinking: Thinking | None = None, calls: Calls | None = None
    ) -> str:
        """Returns a grammar for reasoning and then `answer` or `calls`. This compiles it, so call it in a thread.

        `thinking` is None if the prompt is not a chat.
        """
        if not self.tokenizer.guide:
            raise ApiError("llguidance cannot read this model's tokenizer, so replies cannot be constrained.", param)
        if thinking and self.tags is K3_TAGS:
            grammar = xtml_grammar(self.tokenizer, answer, thinking, calls)
        else:
            grammar = reply_grammar(self.tokenizer, self.tags, answer, thinking or Thinking.NEVER, calls)
        if len(grammar) > MAX_BYTES:
            raise ApiError(TOO_LARGE, param)
        if fault := self.checker.fault_of(grammar):
            raise ApiError(f"{param} cannot be enforced: {fault}", param)
        return grammar
