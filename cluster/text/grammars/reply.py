"""The grammar of a whole reply: any reasoning, and then an answer, calls, or text with calls in it.

The parsers read text, and do not see which tokens spelled it. So free text never spells the opening of a call.
"""

from latentserve.cluster.text.grammars.calls.mentions import MentionRules
from latentserve.cluster.text.grammars.calls.sections import section_rule
from latentserve.cluster.text.grammars.calls.tools import Calls
from latentserve.cluster.text.grammars.lark import ANY_TEXT, Lark, Text, one_of
from latentserve.cluster.text.reasoning import Thinking, ThinkTags
from latentserve.cluster.text.schemas.conversion import Part
from latentserve.cluster.text.tokenizer import Tokenizer

SPACE = Text(r"/\s*/")
NEWLINES = Text(r"/\n{0,2}/")
# This matches text that may end inside code: an odd number of backtick runs, or a fence that could hold other fences.
IN_CODE = Text(r"/[^`]*(?:`+[^`]+`+[^`]+)*`+[^`]*|(?s:.*)(?:````|~~~)(?s:.*)/")
# After a marker, this matches how a sentence continues and how no call does.
PROSE = Text(r"/ ?[^\w\s{<]| \w/")


def reply_grammar(
    tokenizer: Tokenizer, tags: ThinkTags, answer: Part | None, thinking: Thinking, calls: Calls | None
) -> str:
    lark = Lark(tokenizer, [tags.open, tags.close, *(calls.format.markers if calls else [])])
    if calls and not calls.tools:
        return lark.grammar(without_calls(lark, tags, calls))
    rules = ReplyRules(lark, tags, answer, calls)
    if thinking is Thinking.NEVER:
        return lark.grammar(rules.body(ANY_TEXT))
    if thinking is Thinking.OPENED:
        return lark.grammar(rules.thought())
    opening = lark.sequence(SPACE if calls and calls.amid_text else "", tags.open)
    unreasoned = rules.body(ANY_TEXT - (SPACE + one_of([tags.open]) + ANY_TEXT))
    return lark.grammar(f"{opening} {rules.thought()} | {unreasoned}")


def without_calls(lark: Lark, tags: ThinkTags, calls: Calls) -> str:
    """Returns an expression for any text and reasoning that has no marker that could begin a call."""
    text = lark.terminal(ANY_TEXT.without(dict.fromkeys([calls.format.first_marker, calls.format.open]))).expression
    think_tokens = [lark.sequence(tag) for tag in (tags.open, tags.close) if tag in lark.tokens]
    return f"{text} (({' | '.join(think_tokens)}) {text})*" if think_tokens else text


class ReplyRules:
    def __init__(self, lark: Lark, tags: ThinkTags, answer: Part | None, calls: Calls | None) -> None:
        self.lark = lark
        self.tags = tags
        self.answer = answer
        self.calls = calls
        if not calls:
            return
        form = calls.format
        self.section = section_rule(lark, calls)
        opening = lark.sequence(form.padding + form.open) if form.begin else ""
        self.mentions = MentionRules(lark, calls, self.section)
        # "called" is all that follows the first marker of calls.
        if calls.amid_text:
            self.mentions.write("quoting", [], may_end=True)
            prose = self.mentions.after_marker("quoting", PROSE + ANY_TEXT)
            lark.rule([f"{opening} {self.section} {self.body(ANY_TEXT)}", *prose], "called")
        else:
            lark.rule([f"{opening} {self.section}"], "called")

    def body(self, start: Text) -> str:
        """Returns the rule for what follows the reasoning. Free text must match `start` up to its first call."""
        lark = self.lark
        calls = self.calls
        alternatives = [lark.part(self.answer)] if self.answer else []
        lead: Text | str = ""
        if calls and calls.amid_text:
            lead = lark.terminal(start.without(dict.fromkeys([calls.format.first_marker, calls.format.open])))
            alternatives.append(lead.expression)
            alternatives += self.mentions.from_text("quoting", lark.terminal(lead & IN_CODE))
        elif calls and calls.format.padding:  # In a multi-line format, a blank line may precede the calls.
            lead = NEWLINES
        if calls:
            alternatives.append(f"{lark.sequence(lead, calls.format.first_marker)} called")
        return lark.rule(alternatives)

    def thought(self) -> str:
        """Returns the rule for the reasoning, from just after its opening tag, and all that follows it."""
        is_free = bool(self.calls and self.calls.amid_text)
        after = self.body(ANY_TEXT) if is_free else f"{NEWLINES.expression} {self.body(ANY_TEXT)}"
        if not self.calls:
            return f"{self.lark.sequence(ANY_TEXT.without([self.tags.close]), self.tags.close)} {after}"
        self.mentions.write("thought", [(self.tags.close, after)], may_end=is_free)
        return "thought"
