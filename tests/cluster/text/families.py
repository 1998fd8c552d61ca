"""Each family's way of conversing, stated in a small template, and the ingress's path for one request without HTTP."""

import json
import random
import shutil
from contextlib import ExitStack
from typing import NamedTuple
from unittest import mock

import tiny
from transformers.utils.chat_template_utils import render_jinja_template

from latentserve.cluster.api.chat.prompting import prepare_chat
from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.ingress.language import Language
from latentserve.cluster.ingress.outputs import Delta
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.grammar_limits import new_matcher
from latentserve.workers.protocol.messages import Output

# ruff: noqa: RUF001
THINK = ["<think>", "</think>"]
DEEPSEEK = [
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁sep｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁calls▁end｜>",
]
KIMI = ["<|tool_calls_section_begin|>", "<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"]
KIMI += ["<|tool_calls_section_end|>"]
GLM = ["<tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "</tool_call>"]
LISTS_TOOLS = "{{ tools | tojson if tools }}"


def template(start, calls, result="{{ m.content }}", end="<think>"):
    return (
        f"{start}{{% for m in messages %}}({{{{ m.role }}}})"
        f"{{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ m.content or '' }}}}{{% endif %}}"
        f"{{% if m.tool_calls %}}{calls}{{% endif %}}{{% endfor %}}(assistant){end}"
    )


def each_call(text):
    return f"{{% for c in m.tool_calls %}}{{% set f = c.function %}}{text}{{% endfor %}}"


def kimi_template(start, call_id):
    call = f"{KIMI[1]}{call_id}{KIMI[2]}{{{{ f.arguments }}}}{KIMI[3]}"
    return template(start, KIMI[0] + each_call(call) + KIMI[4], "{{ m.tool_call_id }} {{ m.content }}")


# As R1's does, it writes the markers before calls and before results only in the first round.
R1 = (
    "{% set seen = namespace(call=false, result=false) %}{% for m in messages %}"
    "{% set after_result = not loop.first and loop.previtem.role == 'tool' %}"
    "{% if m.role == 'tool' %}{{ '' if seen.result else '<｜tool▁outputs▁begin｜>' }}{% set seen.result = true %}"
    "<｜tool▁output▁begin｜>{{ m.content }}<｜tool▁output▁end｜>"
    "{% elif m.tool_calls %}{% for c in m.tool_calls %}"
    "{{ '\\n' if seen.call else '<｜Assistant｜>' + (m.content or '') + '<｜tool▁calls▁begin｜>' }}"
    "{% set seen.call = true %}<｜tool▁call▁begin｜>function<｜tool▁sep｜>"
    "{{ c.function.name + '\\n```json\\n' + c.function.arguments + '\\n```' }}<｜tool▁call▁end｜>"
    "{% endfor %}<｜tool▁calls▁end｜><｜end▁of▁sentence｜>"
    "{% elif m.role == 'assistant' %}{{ '<｜tool▁outputs▁end｜>' if after_result else '<｜Assistant｜>' }}"
    "{{ m.content.split('</think>')[-1] }}<｜end▁of▁sentence｜>"
    "{% else %}{{ '<｜User｜>' if m.role == 'user' }}{{ m.content }}{% endif %}{% endfor %}"
    "{{ '<｜tool▁outputs▁end｜>' if messages[-1].role == 'tool' else '<｜Assistant｜><think>' }}"
)
V3_1_CALL = f"{DEEPSEEK[1]}{{{{ f.name }}}}{DEEPSEEK[2]}{{{{ f.arguments }}}}{DEEPSEEK[3]}"
GLM_CALL = (
    "<tool_call>{{ f.name }}{% for key, value in f.arguments.items() %}<arg_key>{{ key }}</arg_key>"
    "<arg_value>{{ value if value is string else value | tojson }}</arg_value>{% endfor %}</tool_call>"
)
# As GLM-5.3's does, it always opens the think block, and takes any effort but `low` and `high` for `max`.
GLM_5_3 = template(
    "(effort {{ reasoning_effort if reasoning_effort in ['low', 'high'] else 'max' }})" + LISTS_TOOLS,
    each_call(GLM_CALL),
)
LING_CALL = (
    "{{ '\\n' if not loop.first }}<tool_call>{{ f.name + '\\n' }}{% for key, value in f.arguments.items() %}"
    "<arg_key>{{ key }}</arg_key>\n<arg_value>{{ value if value is string else value | tojson }}</arg_value>"
    "{% endfor %}{{ '\\n' }}</tool_call>"
)
# As Mistral's do, it knows two efforts, takes reasoning as a part, and is strict about the order of turns.
MISTRAL = (
    "{% set effort = reasoning_effort | default('none') %}"
    "{{ raise_exception('No such effort.') if effort not in ['none', 'high'] }}(effort {{ effort }})"
    f"{LISTS_TOOLS}{{% for m in messages %}}{{% set before = '' if loop.first else loop.previtem.role %}}"
    "{% if before not in {'system': [''], 'user': ['', 'system', 'assistant'], 'assistant': ['user', 'tool'],"
    " 'tool': ['assistant', 'tool']}[m.role] or (m.role == 'assistant' and not (m.content or m.tool_calls)) %}"
    "{{ raise_exception('Out of turn.') }}{% endif %}({{ m.role }})"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content or [] %}"
    "{{ part.text if part.type == 'text' else '[THINK]' + part.thinking + '[/THINK]' }}{% endfor %}{% endif %}"
    "{% for c in m.tool_calls %}{{ raise_exception('A bad ID.') if c.id | length != 9 }}"
    "[TOOL_CALLS]{{ c.function.name }}[ARGS]{{ c.function.arguments }}{% endfor %}{% endfor %}"
)
HERMES_CALL = (
    "{{ '\\n' if not loop.first }}<tool_call>{{ '\\n' + {'name': f.name, 'arguments': f.arguments} | tojson }}\n"
    "</tool_call>"
)
HERMES = template(LISTS_TOOLS, each_call(HERMES_CALL), end="{# The model writes <think> itself. #}")


class Family(NamedTuple):
    source: str | None
    first_marker: str
    tokens: list[str]  # The markers that its tokenizer has as special tokens.
    object_arguments: bool = False
    think: list[str] = THINK
    signs: tuple[str, ...] = ()  # The tokens by which the server knows a family that has no template.


FAMILIES = {
    "r1": Family(R1, DEEPSEEK[0], DEEPSEEK),
    "v3.1": Family(template("", DEEPSEEK[0] + each_call(V3_1_CALL) + DEEPSEEK[4]), DEEPSEEK[0], DEEPSEEK),
    "v3.2": Family(None, "<｜DSML｜function_calls>", ["｜DSML｜"]),
    "v4.1": Family(None, "<｜DSML｜ calls>", ["｜DSML｜"], signs=("<｜System｜>", "<｜latest_reminder｜>")),
    "glm": Family(template(LISTS_TOOLS, each_call(GLM_CALL)), GLM[0], GLM, object_arguments=True),
    "ling": Family(template(LISTS_TOOLS + "<|role_end|>", each_call(LING_CALL)), GLM[0], GLM, object_arguments=True),
    "k2": Family(kimi_template(LISTS_TOOLS, "functions.{{ f.name }}:{{ loop.index0 }}"), KIMI[0], KIMI),
    "k2.5": Family(kimi_template("{{ tools_ts_str or tools | tojson if tools }}", "{{ c.id }}"), KIMI[0], KIMI),
    "mistral": Family(MISTRAL, "[TOOL_CALLS]", ["[TOOL_CALLS]", "[ARGS]"], think=["[THINK]", "[/THINK]"]),
    "hermes": Family(HERMES, GLM[0], [GLM[0], GLM[-1]], object_arguments=True),
}


def written_calls(family, calls):
    """As that family writes them, by its template alone. `calls` are names and arguments."""
    if family.source is None:
        return dsml(calls, family.first_marker)
    listed = []
    for number, (name, arguments) in enumerate(calls):
        given = arguments if family.object_arguments else json.dumps(arguments, ensure_ascii=False)
        call_id = f"functions.{name}:{number}" if family.first_marker == KIMI[0] else f"{number:09}"
        listed.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": given}})
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "", "tool_calls": listed}]
    [text], _ = render_jinja_template([messages], chat_template=family.source, bos_token="", eos_token="")
    text = text[text.index(family.first_marker) :]
    last = family.tokens[-1]
    return text if last == "[ARGS]" else text[: text.rindex(last) + len(last)]


def dsml(calls, begin="<｜DSML｜function_calls>"):
    mark = "｜DSML｜ " if " " in begin else "｜DSML｜"
    lines = [begin]
    for name, arguments in calls:
        parameters = [
            f'<{mark}parameter name="{key}" string="{json.dumps(isinstance(value, str))}">'
            f"{value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)}</{mark}parameter>"
            for key, value in arguments.items()
        ]
        lines += [f'<{mark}invoke name="{name}">', "\n".join(parameters), f"</{mark}invoke>"]
    return "\n".join([*lines, begin.replace("<", "</")])


def write_checkpoint(family, special, config, folder):
    """All that an ingress reads. Without `special`, the markers are plain text."""
    tokenizer = tiny.byte_tokenizer(family.source)
    tokenizer.add_tokens(list(family.signs), special_tokens=True)
    if special:
        tokenizer.add_tokens(family.tokens + family.think, special_tokens=True)
    tokenizer.save_pretrained(folder)
    shutil.copy(config, folder)
    tiny.configure(folder, vocab_size=512, max_position_embeddings=1 << 16)
    return folder


class Speaker:
    def __init__(self, family, folder, **settings):
        self.family = family
        settings = Settings(model=str(folder), max_context=1 << 16, **settings)
        self.language = Language(settings)
        self.language.grammars.checker.fault_of = lambda _: ""  # `matcher` compiles it, and needs no process.
        self.tokenizer = self.language.tokenizer
        self.generator = Generator(settings, self.language, mock.Mock(longest=1 << 16))

    def ask(self, messages=({"role": "user", "content": "Hello"},), **fields):
        request = ChatRequest.model_validate({"messages": list(messages), **fields})
        return Exchange(self, request, prepare_chat(self.language, request))


class Exchange:
    def __init__(self, speaker, request, job):
        self.speaker = speaker
        self.tokenizer = speaker.tokenizer
        self.request = request
        self.job = job
        self.prompt = self.tokenizer.decode(job.prompts[0], skip_special=False)
        self.compiled = job.grammar and new_matcher(self.tokenizer.guide, job.grammar)
        assert not (error := self.compiled and self.compiled.get_error()), error

    def accepts(self, reply):
        matcher = self.compiled.deep_copy()
        tokens = self.tokenizer.encode(reply, add_special=False)
        count = matcher.try_consume_tokens(tokens)
        assert not matcher.get_error()
        return count == len(tokens) and matcher.is_accepting()

    def choice(self):
        [choice] = self.speaker.generator._choices(self.job, self.request, RequestContext("", ExitStack()))
        return choice

    def deltas(self, reply, rng=None, finish="stop"):
        """One for each token. With `rng`, the text reaches the parsers in chunks of random lengths."""
        tokens = self.tokenizer.encode(reply, add_special=False) if isinstance(reply, str) else reply
        choice = self.choice()
        if rng:
            choice.detokenizer = Chunked(choice.detokenizer, rng)
        outputs = [Output(choice.submit.key, 0, [token]) for token in tokens]
        for output in [*outputs, Output(choice.submit.key, 0, [1] if finish == "stop" else [], finish)]:
            if not choice.finished:
                choice.read(output, delta := Delta(0))
                yield delta

    def read(self, reply, rng=None, finish="stop"):
        total = Delta(0)
        for delta in self.deltas(reply, rng, finish):
            total.add(delta)
        return total

    def calls(self, reply):
        """Which must be the same however the reply is cut."""
        found = [calls_of(self.read(reply, rng)) for rng in (None, *map(random.Random, range(3)))]
        assert found[1:] == found[:-1]
        return found[0]


class Chunked:
    def __init__(self, detokenizer, rng):
        self.detokenizer = detokenizer
        self.rng = rng
        self.share = rng.choice([0.01, 0.1, 0.5])
        self.held = ""

    def push(self, token):
        text = self.held + self.detokenizer.push(token)
        cut = self.rng.randint(0, len(text)) if self.rng.random() < self.share else 0
        self.held = text[cut:]
        return text[:cut]

    def flush(self):
        return self.held + self.detokenizer.flush()


def calls_of(delta):
    return [(call.name, json.loads(call.arguments)) for call in delta.calls]


def tool(name, parameters, strict=False):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def having(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def calling(*calls, content="", **more):
    """An assistant's message. Each call is an ID, a name and arguments."""
    functions = [(each[0], {"name": each[1], "arguments": json.dumps(each[2], ensure_ascii=False)}) for each in calls]
    listed = [{"id": call_id, "type": "function", "function": function} for call_id, function in functions]
    return {"role": "assistant", "content": content, "tool_calls": listed, **more}


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}
