"""A history with damaged rounds gives the prompt of the history that was meant, and a prefix is continued as it is."""

import json
import random
import re

import pytest
from families import FAMILIES, calling, result

from latentserve.cluster.api.anthropic.prompting import History
from latentserve.cluster.api.anthropic.requests import MessagesRequest
from latentserve.cluster.api.chat.prompting import prepare_chat
from latentserve.cluster.api.responses.history import as_chat
from latentserve.cluster.text.prompts.chat import Chat, Ending, said
from latentserve.cluster.text.reasoning import Thinking
from latentserve.cluster.text.template import Template

HELLO = said("user", "Hello")
NO_RESULT = "[No result was given for this call.]"
# As Llama 3.1's, it has no format of calls that the server knows.
PLAIN = "{% for m in messages %}({{ m.role }}){{ m.content | trim }}{% endfor %}{{ '(assistant)' if add_generation_prompt }}"  # noqa: E501


def damaged_round(rng, first_number):
    """The calls as IDs and numbers, the results likewise, and the numbers of the calls that have a result."""
    numbers = list(range(first_number, first_number + rng.randint(1, 4)))
    naming = rng.choice(["unique", "as in every round", "all alike", "empty"])
    ids = {
        "unique": [f"id{number}" for number in numbers],
        "as in every round": [f"call_{place}" for place in range(len(numbers))],
        "all alike": ["same"] * len(numbers),
        "empty": [""] * len(numbers),
    }[naming]
    calls = list(zip(ids, numbers, strict=True))
    count = rng.choice([len(calls), rng.randint(0, len(calls))])
    # Without IDs to tell them apart, only their order says whose the results are.
    return calls, rng.sample(calls, count) if len(set(ids)) == len(ids) and all(ids) else calls[:count]


def by_chat(speaker, rounds, rng):
    messages = []
    for calls, results in rounds:
        parts = [[call] for call in calls] if results and rng.random() < 0.3 and calls[0][0] else [calls]
        messages += [HELLO, *(calling(*((call_id, "f", {"n": f"Q{n}"}) for call_id, n in part)) for part in parts)]
        answers = [result(call_id, f"A{number}") for call_id, number in results]
        if rng.random() < 0.3 and answers:
            answers.insert(rng.randrange(len(answers)), said("user", "Hurry."))
        messages += answers
    return speaker.ask(messages).prompt


def by_responses(speaker, rounds, _):
    items = []
    for calls, results in rounds:
        items.append({"type": "message", "role": "user", "content": "Hello"})
        for call_id, number in calls:
            function = {"name": "f", "arguments": json.dumps({"n": f"Q{number}"})}
            items.append({"type": "function_call", "status": "completed", "call_id": call_id} | function)
        items += [{"type": "function_call_output", "call_id": each, "output": f"A{n}"} for each, n in results]
    return speaker.ask(as_chat(items)).prompt


def by_messages(speaker, rounds, _):
    messages = []
    for calls, results in rounds:
        uses = [{"type": "tool_use", "id": each, "name": "f", "input": {"n": f"Q{n}"}} for each, n in calls]
        answers = [{"type": "tool_result", "tool_use_id": each, "content": f"A{n}"} for each, n in results]
        messages += [HELLO, said("assistant", uses), *([said("user", answers)] if answers else [])]
    request = MessagesRequest.model_validate({"model": "m", "max_tokens": 1, "messages": messages})
    job = prepare_chat(speaker.language, History(speaker.language, request).whole)
    return speaker.tokenizer.decode(job.prompts[0], skip_special=False)


def answers_in(prompt):
    """For each call, the result that a model would take for its own: by the ID if there is one, or else by place."""
    call = r"(?:(functions\.f:\d+)<\|tool_call_argument_begin\|>\D+)?Q(\d+)"
    answer = rf"(?:(functions\.f:\d+) )?(A\d+|{re.escape(NO_RESULT)})"
    waiting = {}
    answers = {}
    for call_id, number, result_id, text in re.findall(f"{call}|{answer}", prompt):
        if number:
            assert (call_id or number) not in waiting
            waiting[call_id or number] = int(number)
        else:
            answers[waiting.pop(result_id or next(iter(waiting)))] = text
    return answers


@pytest.mark.parametrize("send", [by_chat, by_responses, by_messages])
@pytest.mark.parametrize("name", FAMILIES)
def test_each_call_of_a_damaged_history_has_its_own_result(speaker, name, send):
    rng = random.Random(name)
    for _ in range(25):
        rounds = [damaged_round(rng, 10 * place) for place in range(rng.randint(1, 3))]
        expected = {number: NO_RESULT for calls, _ in rounds for _, number in calls}
        expected |= {number: f"A{number}" for _, results in rounds for _, number in results}
        assert answers_in(send(speaker(name), rounds, rng)) == expected, rounds


def rendered(speaker, source, messages, **fields):
    template = Template(speaker("glm").tokenizer, source)
    return template.render(Chat(messages, **fields))[0]


def test_results_that_are_written_as_text_are_in_their_calls_order(speaker):
    history = [HELLO, calling(("a", "f", {}), ("b", "g", {})), result("b", "Second."), result("a", "First.")]
    prompt = rendered(speaker, PLAIN, history)
    assert prompt.index("First.") < prompt.index("Second.")


def test_v32_opens_the_reply_after_a_call_with_no_result(speaker):
    prompt = speaker("v3.2").ask([HELLO, calling(("a", "f", {}), ("b", "g", {})), result("b", "B")]).prompt
    assert prompt.endswith(f"<result>{NO_RESULT}</result>\n<result>B</result>\n</function_results>\n\n</think>")


def test_a_result_that_names_its_tool_needs_no_id(speaker):
    results = [said("tool", "G", name="g"), said("tool", "F", name="f")]
    assert "(tool)F(tool)G" in speaker("glm").ask([HELLO, calling(("", "f", {}), ("", "g", {})), *results]).prompt


def test_results_whose_ids_all_differ_from_their_calls_answer_them_in_order(speaker):
    history = [HELLO, calling(("a", "f", {}), ("b", "g", {})), result("1", "F"), result("2", "G")]
    assert "functions.f:0 F(tool)functions.g:1 G" in speaker("k2.5").ask(history).prompt


def test_a_result_that_is_sent_again_answers_no_later_call(speaker):
    history = [HELLO, calling(("a", "f", {})), result("a", "A"), calling(("b", "g", {})), result("a", "Again")]
    assert f"functions.g:1 {NO_RESULT}(user)<tool_response>\nAgain" in speaker("k2.5").ask(history).prompt


def test_a_template_that_opens_replies_only_after_a_user_opens_one_after_a_reply(speaker):
    source = PLAIN.replace("if add_generation_prompt", "if add_generation_prompt and messages[-1].role == 'user'")
    assert rendered(speaker, source, [HELLO, said("assistant", "Hi")]).endswith("Hi(user)(assistant)")


@pytest.mark.parametrize("prefix", ["def f():\n", "  indented", "\n\n", " both \t\n"])
def test_a_template_that_trims_keeps_the_whitespace_of_a_prefix(speaker, prefix):
    prompt = rendered(speaker, PLAIN, [HELLO, said("assistant", prefix)], ending=Ending.CONTINUE)
    assert prompt == f"(user)Hello(assistant){prefix}"


@pytest.mark.parametrize(
    ("reasoning", "content", "thinking"),
    [
        ("", "{open}Hm, ", Thinking.OPENED),
        ("{open}Hm, ", "", Thinking.OPENED),
        ("Hm, ", "", Thinking.OPENED),
        ("Hm, ", "{open}Hm, ", Thinking.OPENED),
        ("", "{open}Hm, {close}So ", Thinking.NEVER),
        ("", "Hm, {close}So ", Thinking.NEVER),
        ("Hm, ", "So ", Thinking.NEVER),
        ("Hm, ", "{close}So ", Thinking.NEVER),
        ("Hm, {close}", "So ", Thinking.NEVER),
        ("{open}Hm, {close}", "{close}So ", Thinking.NEVER),
        ("Hm, ", "{open}Hm, {close}So ", Thinking.NEVER),
    ],
)
@pytest.mark.parametrize("name", ["r1", "v3.1", "v3.2", "glm", "k2", "k2.5", "mistral", "hermes"])
def test_a_prefix_with_reasoning_has_each_marker_once(speaker, name, reasoning, content, thinking):
    opening, closing = FAMILIES[name].think
    reasoning, content = (text.format(open=opening, close=closing) for text in (reasoning, content))
    exchange = speaker(name).ask([HELLO, said("assistant", content, reasoning_content=reasoning, prefix=True)])
    reply = exchange.prompt.partition("Hello")[2]
    ending = "" if thinking is Thinking.OPENED else rf"\n?{re.escape(closing)}\n*So "
    assert re.search(rf"{re.escape(opening)}\n?Hm, {ending}\Z", reply) and exchange.job.parsing.thinking is thinking
    tokens = exchange.job.prompts[0]
    counts = [tokens.count(exchange.tokenizer.backend.token_to_id(marker)) for marker in (opening, closing)]
    assert counts == [1, int(thinking is Thinking.NEVER)]
