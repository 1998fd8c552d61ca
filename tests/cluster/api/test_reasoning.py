"""Every spelling of on, off and how much has one meaning, whatever switch the template has."""

import openai
import pytest

from latentserve.cluster.api.chat.requests import ChatRequest
from latentserve.cluster.text.prompts.chat import Chat, said
from latentserve.cluster.text.reasoning import Thinking
from latentserve.cluster.text.template import Template
from latentserve.cluster.text.thinking import ReasoningWish
from latentserve.cluster.text.tokenizer import Tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
ON = [
    {"reasoning_effort": "High"},
    {"reasoning": {"effort": "low"}},
    {"reasoning": {"enabled": True}},
    {"thinking": {"type": "enabled"}},
    {"thinking": {"type": "adaptive"}},
    {"thinking": True, "reasoning_effort": "none"},
    {"enable_thinking": True},
    {"thinking_token_budget": 20},
    {"chat_template_kwargs": {"enable_thinking": True}},
]
OFF = [
    {"reasoning_effort": "none"},
    {"reasoning": {"effort": "none"}},
    {"reasoning": {"enabled": False}},
    {"thinking": {"type": "disabled"}, "reasoning_effort": "high"},
    {"enable_thinking": False},
    {"thinking_budget": 0},
    {"chat_template_kwargs": {"enable_thinking": "false"}, "thinking": True},
]
COUNT = "one two three four five six seven eight nine ten"
LEVELS = "{{ raise_exception('No.') if reasoning_effort | default('none') not in ['none', 'high'] }}"


def ask(server, *replies, messages=HELLO, **fields):
    server.say(*replies)
    return server.client.chat.completions.create(model="model", messages=messages, extra_body=fields)


@pytest.mark.parametrize("fields", ON + OFF, ids=str)
def test_each_spelling_reaches_a_template_that_reads_one_and_beats_the_servers_default(scripted_with, fields):
    for server in (scripted_with(), scripted_with(force_think=True)):
        ask(server, **fields)
        assert server.prompt.endswith("<think>" if fields in ON else "assistant\n")


@pytest.mark.parametrize(
    ("ending", "force", "enabled", "expected", "thinking"),
    [
        ("<think>\n{# R1 #}", False, False, "<think>\n\n</think>\n\n", Thinking.NEVER),
        ("{# R1-0528 only strips </think> #}", True, False, "<think>\n\n</think>\n\n", Thinking.NEVER),
        ("{# R1-0528 only strips </think> #}", True, None, "<think>\n", Thinking.OPENED),
        ("<think>", False, False, "<think></think>", Thinking.NEVER),
        ("{# K2-Thinking has <think></think> in earlier turns #}", False, False, "<think></think>", Thinking.NEVER),
        ("{{ '<think>' if enable_thinking is not false else '</think>' }}", False, False, "</think>", Thinking.NEVER),
        ("", False, False, "", Thinking.NEVER),
        ("", False, True, "", Thinking.NEVER),
        (LEVELS + "{{ reasoning_effort }}", False, True, "high", Thinking.NEVER),
        (LEVELS + "{{ reasoning_effort }}", False, False, "none", Thinking.NEVER),
    ],
)
def test_a_template_without_that_switch_obeys_too(checkpoint, ending, force, enabled, expected, thinking):
    template = Template(Tokenizer(checkpoint("v3")), "{{ messages[0].content }}" + ending, force)
    assert template.render(Chat([said("user", "")], reasoning=ReasoningWish(enabled))) == (expected, thinking)


def test_an_effort_is_a_budget_unless_the_template_tells_it_from_high(checkpoint):
    def switch(source):
        return Template(Tokenizer(checkpoint("v3")), "{{ messages[0].content }}" + source).switch

    low = ReasoningWish(True, "low")
    assert [switch(source).budget(low) for source in ("", "{{ reasoning_effort }}", LEVELS)] == [2048, None, 2048]
    for source in (LEVELS, "{{ 'high' if reasoning_effort == 'high' else 'max' }}"):
        assert (switch(source).options(low)["reasoning_effort"], switch(source).budget(low)) == ("high", 2048)
    assert [switch("").budget(low._replace(budget=budget)) for budget in (7, -1)] == [7, None]


def test_what_keeps_earlier_reasoning_reaches_the_template_in_every_spelling():
    for thinking in ({"keep": "all"}, {"clear_thinking": False}):
        options = ChatRequest(messages=HELLO, thinking=thinking).template_options()
        assert options == {"preserve_thinking": True, "clear_thinking": False, "drop_thinking": False}


@pytest.mark.parametrize(
    "fields",
    [
        {"thinking_token_budget": 4},
        {"thinking": {"type": "enabled", "budget_tokens": 4}},
        {"reasoning": {"max_tokens": 4}, "logprobs": True},
        {"thinking_budget": 4, "guided_choice": ["Ten."]},
    ],
    ids=str,
)
def test_a_budget_closes_the_think_block_and_the_answer_follows(scripted, fields):
    reply = ask(scripted, COUNT + "</think>Ten.", "Ten.", **fields)
    choice = reply.choices[0]
    assert (choice.message.reasoning, choice.message.content) == ("one two three four", "Ten.")
    assert scripted.language.tokenizer.decode(scripted.submit.generated) == "one two three four</think>"
    if choice.logprobs:
        assert len(choice.logprobs.content) == reply.usage.completion_tokens


@pytest.mark.parametrize("budget", range(1, 9))
def test_a_budget_cuts_no_character_and_closes_no_block_twice(scripted, budget):
    message = ask(scripted, "🦩 a</think>Yes.", "Yes.", thinking_token_budget=budget).choices[0].message
    assert message.reasoning in ("🦩", "🦩 a") and message.content == "Yes."


def test_each_choice_has_its_own_budget_and_a_full_reply_just_ends(scripted):
    reply = ask(scripted, COUNT, "one</think>A", "B", n=2, thinking_token_budget=5)
    assert [choice.message.content for choice in reply.choices] == ["B", "A"]
    [choice] = ask(scripted, COUNT, thinking_token_budget=5, max_tokens=6).choices
    assert (choice.message.reasoning, choice.finish_reason) == ("one two three four five six", "length")


def test_a_model_that_thinks_against_its_prompt_is_stopped(scripted):
    message = ask(scripted, f"<think>{COUNT}", "Ten.", reasoning_effort="none").choices[0].message
    assert (message.content, getattr(message, "reasoning", "")) == ("Ten.", "")


def test_excluded_reasoning_is_still_counted(scripted):
    reply = ask(scripted, "Hm.</think>Yes.", reasoning={"effort": "high", "exclude": True})
    assert "Hm" not in reply.choices[0].to_json() and reply.usage.completion_tokens_details.reasoning_tokens


@pytest.mark.parametrize(
    ("begun", "ending", "reasoning", "content"),
    [
        ({"content": "It is", "prefix": True}, "assistant\nIt is", None, " so</think> ten."),
        ({"content": "It is", "partial": True}, "assistant\nIt is", None, " so</think> ten."),
        ({"content": "", "reasoning_content": "Hm,", "prefix": True}, "assistant\n<think>Hm,", " so", " ten."),
        ({"reasoning_content": "", "reasoning": "Hm,", "prefix": True}, "assistant\n<think>Hm,", " so", " ten."),
        (
            {"content": "It is", "reasoning_content": "Hm.", "prefix": True},
            "assistant\n<think>Hm.</think>It is",
            None,
            " so</think> ten.",
        ),
    ],
)
def test_a_last_message_that_is_a_prefix_is_continued(scripted, begun, ending, reasoning, content):
    messages = [*HELLO, {"role": "assistant"} | begun]
    reply = ask(scripted, " so</think> ten.", messages=messages, tools=[{"function": {"name": "f"}}])
    message = reply.choices[0].message
    assert scripted.prompt.endswith(ending)
    assert (getattr(message, "reasoning", None), message.content.strip()) == (reasoning, content.strip())
    assert reasoning or message.content == content


def test_an_empty_prefix_leaves_the_model_to_think_as_asked(scripted):
    messages = [*HELLO, {"role": "assistant", "content": "", "prefix": True}]
    message = ask(scripted, "Hm.</think>Ten.", messages=messages, thinking=True).choices[0].message
    assert scripted.prompt.endswith("Hello<|im_end|>\n<|im_start|>assistant\n<think>")
    assert (message.reasoning, message.content) == ("Hm.", "Ten.")


def test_a_prefix_with_calls_is_refused(scripted):
    begun = {"role": "assistant", "tool_calls": [{"function": {"name": "f"}}], "prefix": True}
    with pytest.raises(openai.BadRequestError, match="cannot be a prefix"):
        ask(scripted, messages=[*HELLO, begun])


def test_a_continued_message_keeps_its_next_space_beside_tools(scripted):
    messages = [*HELLO, {"role": "assistant", "content": "It is"}]
    reply = ask(scripted, " ten.", messages=messages, continue_final_message=True, tools=[{"function": {"name": "f"}}])
    assert reply.choices[0].message.content == " ten."
