"""The rules for a reply's calls, from just after the first call's opening marker."""

from typing import Any

from latentserve.cluster.text import custom_input
from latentserve.cluster.text.formats import KIMI, Format
from latentserve.cluster.text.grammars.calls.pairs import PairRules
from latentserve.cluster.text.grammars.calls.tools import PARAM, Arguments, Calls, Input, head_of
from latentserve.cluster.text.grammars.lark import Lark
from latentserve.cluster.text.grammars.quoting import quoted_grammar
from latentserve.cluster.text.schemas.conversion import Part, from_schema


def section_rule(lark: Lark, calls: Calls) -> str:
    form = calls.format
    if form.pairs:
        pairs = PairRules(lark, form)
        call = lark.rule([each for name, tool in calls.tools.items() for each in pairs.calls(name, tool)])
    else:
        call = lark.rule([json_call(lark, form, name, tool) for name, tool in calls.tools.items()])
    terms = [call]
    # Amid text, a further call with no section around it is found like the first.
    if not calls.single and (form.begin or not calls.amid_text):
        terms.append(f"({lark.sequence(form.between + form.open)} {call})*")
    return lark.rule([" ".join([*terms, lark.sequence(form.padding + form.end)])])


def json_call(lark: Lark, form: Format, name: str, tool: Arguments | Input) -> str:
    """Returns the expression for a call with JSON arguments, from just after its opening marker."""
    before, after = (custom_input.BEFORE, custom_input.AFTER) if isinstance(tool, Input) else ("", "")
    head = lark.sequence(*head_of(form, name), before)
    if form is KIMI and isinstance(tool, Arguments):
        tool = tool._replace(schema=with_sorted_properties(tool.schema))
    return f"{head} {lark.part(json_part(tool))} {lark.sequence(after + form.tail + form.close)}"


def with_sorted_properties(value: Any) -> Any:
    """Kimi's prompt sorts properties by name. A grammar in another order would forbid those that the model skipped."""
    if isinstance(value, list):
        return list(map(with_sorted_properties, value))
    if not isinstance(value, dict):
        return value
    schema = {key: with_sorted_properties(each) for key, each in value.items()}
    if isinstance(schema.get("properties"), dict):
        schema["properties"] = dict(sorted(schema["properties"].items()))
    return schema


def json_part(tool: Arguments | Input) -> Part:
    """Returns the grammar of a function's arguments, or of only the JSON string with a custom tool's input."""
    if isinstance(tool, Arguments):
        return from_schema(tool.schema | {"type": "object"}, PARAM, tool.strict)
    if tool.syntax:
        return quoted_grammar(tool.syntax, tool.definition, PARAM)
    return from_schema({"type": "string"}, PARAM, strict=True)
