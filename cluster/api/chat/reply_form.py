"""How the reply to a chat is parsed, and the grammar that constrains it."""

from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.api.chat.tools import Custom, Function, NamedChoice, forces_call
from latentserve.cluster.ingress.choice import ParseOptions
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.text.grammars.calls.tools import Arguments, Calls
from latentserve.cluster.text.reasoning import Thinking

MAX_PREFIX = 1 << 13  # Characters at the end of a prefix that the parsers read. Each choice reads them again.


def parse_options(
    language: Language, request: ChatRequest, tools: dict[str, Function | Custom], thinking: Thinking
) -> ParseOptions:
    template = language.template
    return ParseOptions(
        thinking=thinking,
        tool_format=template.format if tools else None,
        schemas={name: tool.parameters for name, tool in tools.items()},
        single_call=isinstance(request.tool_choice, NamedChoice) or not request.parallel_tool_calls,
        forced_call=forces_call(request.tool_choice),
        custom_tools=frozenset(name for name, tool in tools.items() if isinstance(tool, Custom)),
        prefix=prefix_of(request)[-MAX_PREFIX:],
        banned=marker_tokens(language) if forbids_calls(request) else frozenset(),
        reasoning_budget=None if thinking is Thinking.NEVER else template.switch.budget(request.reasoning_wish()),
        think_tags=template.switch.tags,
    )


def prefix_of(request: ChatRequest) -> str:
    if not request.continues:
        return ""
    message = request.messages[-1].for_template()
    return message["content"] or message.get("reasoning_content") or ""


def forbids_calls(request: ChatRequest) -> bool:
    """Whether `tool_choice` bans calls. Front ends also send "none" with no tools or calls, where it means nothing."""
    has_calls = any(message.tool_calls or message.function_call for message in request.messages)
    return request.tool_choice == "none" and bool(request.all_tools or has_calls)


def marker_tokens(language: Language) -> frozenset[int]:
    """Returns the tokens that only tool calls use, or none if a call could begin without any of them."""
    form = language.template.format
    known = {marker: language.tokenizer.backend.token_to_id(marker) for marker in form.markers}
    size = language.model.vocabulary
    tokens = {marker: token for marker, token in known.items() if token is not None and token < size}
    serves = all(any(marker in opening for marker in tokens) for opening in (form.first_marker, form.open))
    return frozenset(tokens.values()) if serves else frozenset()


def write_grammar(
    language: Language, request: ChatRequest, tools: dict[str, Function | Custom], parsing: ParseOptions
) -> str | None:
    constraint = request.constraint()
    param, answer = constraint if constraint and not parsing.forced_call else ("tools", None)
    amid_text = not (answer or parsing.forced_call)
    bars_markers = forbids_calls(request) and not parsing.banned and language.tokenizer.guide
    if amid_text and not (bars_markers or restricts_calls(request, tools)):
        return None
    # In free text, only the tools that ask for it are constrained by their schemas, since agents bring hundreds.
    arguments = {
        name: Arguments({}) if amid_text and is_loose(tool) else tool.arguments() for name, tool in tools.items()
    }
    calls = Calls(language.template.format, arguments, parsing.single_call, amid_text)
    return language.grammars.write(param, answer, parsing.thinking, calls if tools or amid_text else None)


def restricts_calls(request: ChatRequest, tools: dict[str, Function | Custom]) -> bool:
    """Whether a reply that is free to call or not still needs a grammar."""
    has_custom = any(isinstance(tool, Custom) for tool in tools.values())
    has_strict = not all(map(is_loose, tools.values()))
    shows_others = request.tool_choice != "none" and len(tools) < len(request.all_tools)
    return shows_others or has_custom or has_strict


def is_loose(tool: Function | Custom) -> bool:
    return isinstance(tool, Function) and not tool.strict
