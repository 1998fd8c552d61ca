"""No field that another server or protocol uses to change the answer is dropped, on any route.

The names and neutral values are those of vLLM 0.36, SGLang 1.0, llama.cpp's server, Ollama, TGI and transformers.
"""

import pytest
from batching import jsonl, row, run
from openai.types.chat.completion_create_params import CompletionCreateParamsBase as ChatParams
from openai.types.responses.response_create_params import ResponseCreateParamsBase as ResponseParams
from scripted import calling

from latentserve.cluster.api.anthropic.requests import MessagesRequest
from latentserve.cluster.api.assistants.requests import RunRequest
from latentserve.cluster.api.chat.requests import ChatRequest, CompletionRequest
from latentserve.cluster.api.foreign_fields import FOREIGN
from latentserve.cluster.api.responses.requests import ResponseRequest
from latentserve.cluster.spellings import speller_of

HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
RUNS = "/v1/threads/runs"
BODIES = {
    CHAT: {"messages": HELLO},
    TEXT: {"prompt": "Hello"},
    RESPONSES: {"input": "Hello", "store": False},
    MESSAGES: {"messages": HELLO},
    RUNS: {"thread": {"messages": HELLO}, "stream": True},
    "/v1/responses/input_tokens": {"input": "Hello"},
    "/v1/messages/count_tokens": {"messages": HELLO},
    "/tokenize": {"messages": HELLO},
}
GENERATING = [CHAT, TEXT, RESPONSES, MESSAGES, RUNS]
NUMBER = {"type": "integer"}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}


def post(scripted, path, fields, reply="Yes."):
    body = BODIES[path] | fields
    if path == RUNS:
        body["assistant_id"] = scripted.http.post("/v1/assistants", json={}).json()["id"]
    scripted.say(reply)
    return scripted.http.post(path, json=body)


def served(scripted, path, fields, reply="Yes."):
    response = post(scripted, path, fields, reply)
    assert response.status_code == 200, response.text
    return response


def refusal(scripted, path, fields, reply="Yes."):
    response = post(scripted, path, fields, reply)
    assert response.status_code == 400, f"{fields} was served"
    return response.json()["error"]["message"]


@pytest.mark.parametrize("path", [CHAT, TEXT, RESPONSES, MESSAGES])
def test_every_spelling_of_a_form_is_enforced(scripted, path):
    forms = [
        {"regex": "[0-9]+"},
        {"ebnf": "root ::= [0-9]+"},
        {"grammar": "root ::= [0-9]+"},
        {"grammar": {"type": "regex", "value": "[0-9]+"}},
        {"json_schema": NUMBER},
        {"json_schema": '{"type": "integer"}'},
        {"format": NUMBER},
        {"structured_outputs": {"json": NUMBER}},
        {"sampling_params": {"regex": "[0-9]+"}},
        {"extra_body": {"guided_regex": "[0-9]+"}},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}},
        {"response_format": {"type": "json_object", "schema": NUMBER}},
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": NUMBER}}},
        {"output_config": {"format": {"type": "json_schema", "schema": NUMBER}}},
        {"output_format": {"type": "json_schema", "schema": NUMBER}},
    ]
    for fields in forms:
        assert "forbids" not in served(scripted, path, fields, "42").text, fields
        assert "forbids" in post(scripted, path, fields, "Hello!").text, fields


@pytest.mark.parametrize("path", GENERATING)
def test_other_names_for_a_sampling_field_reach_the_engine(scripted, path):
    limits = ["max_output_tokens", "max_completion_tokens", "max_tokens", "max_new_tokens", "n_predict"]
    cases = [
        *(({name: 7}, "max_tokens", 7) for name in limits),
        ({"repeat_penalty": 1.3}, "repetition_penalty", 1.3),
        ({"repeat_penalty": 1.0, "repetition_penalty": 1.2}, "repetition_penalty", 1.2),
        ({"options": {"num_predict": 7, "num_ctx": 4096}}, "max_tokens", 7),
        ({"options": {"temperature": 0.25}}, "temperature", 0.25),
        ({"parameters": {"typical_p": 0.5}}, "typical_p", 0.5),
        ({"extra_body": {"sampling_params": {"sampling_seed": 5}}}, "seed", 5),
        ({"do_sample": False}, "temperature", 0),
        ({"min_new_tokens": 2}, "min_tokens", 2),
    ]
    for fields, name, value in cases:
        served(scripted, path, fields)
        assert getattr(scripted.submit.sampling, name) == value, fields


@pytest.mark.parametrize("path", GENERATING)
def test_stop_sequences_end_the_reply(scripted, path):
    text = served(scripted, path, {"stop_sequences": [" two"]}, "Uno two tres").text
    assert "Uno" in text and "tres" not in text


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, RUNS])
def test_the_model_reads_a_system_prompt_and_a_switch_by_any_name(scripted, path):
    for name in ("system", "instructions"):
        served(scripted, path, {name: "Be brief.", "think": True})
        assert scripted.prompt.startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello")
        assert scripted.prompt.endswith("<think>")


@pytest.mark.parametrize("path", BODIES)
def test_what_cannot_be_honoured_is_refused_by_name(scripted, path):
    asked = {
        "stop_regex": "[0-9]", "lora_path": "sql", "n_probs": 5, "mirostat": 2, "dry_multiplier": 0.8,
        "xtc_probability": 0.5, "top_n_sigma": 1, "lora": [{"id": 0, "scale": 1}], "samplers": ["temperature", "top_k"],
        "separate_reasoning": False, "custom_logit_processor": "x", "repetition_detection": {"min_count": 3},
        "bad_words": ["a"], "num_beams": 4, "no_repeat_ngram_size": 3, "top_a": 0.2, "plugins": [{"id": "web"}],
        "web_search_options": {"search_context_size": "low"}, "mcp_servers": [{"name": "s"}], "adapter_id": "sql",
    }  # fmt: skip
    for name, value in asked.items():
        assert f"{name} is not supported" in refusal(scripted, path, {name: value})
    assert "options.mirostat is not supported" in refusal(scripted, path, {"options": {"mirostat": 1}})
    assert "repeat_last_n" in refusal(scripted, path, {"repeat_penalty": 1.1, "repeat_last_n": 64})


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (CHAT, {"stop_regex": "a"}, "use stop"),
        (CHAT, {"previous_response_id": "resp_1"}, "use messages"),
        (CHAT, {"reasoning": {"mode": "pro"}}, "mode is not supported"),
        (CHAT, {"messages": [HELLO[0] | {"images": ["aGk="]}]}, "messages.0.images"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": CITY}}, "use schema"),
        (CHAT, {"response_format": {"type": "text", "json_schema": {"schema": CITY}}}, "json_schema"),
        (CHAT, {"structured_outputs": {"json": CITY, "disable_additional_properties": True}}, "disable_additional"),
        (TEXT, {"system": "Be brief."}, "system is not supported as it was sent; use prompt"),
        (TEXT, {"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools is not supported"),
        (TEXT, {"top_logprobs": 2}, "use logprobs"),
        (RESPONSES, {"messages": HELLO}, "use input"),
        (RESPONSES, {"input": [{"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "tool_calls is not supported"),
        (MESSAGES, {"logprobs": True}, "logprobs is not supported"),
        (MESSAGES, {"messages": [*HELLO, {"role": "assistant", "tool_calls": [{"id": "a"}]}]}, "tool_calls"),
        (RUNS, {"regex": "a"}, "regex is not supported as it was sent; use response_format"),
        (CHAT, {"max_tokens": 5, "max_output_tokens": 9}, "max_output_tokens and max_tokens"),
        (RESPONSES, {"max_tokens": 5, "max_output_tokens": 9}, "max_tokens and max_output_tokens"),
        (TEXT, {"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty and repetition_penalty"),
        (TEXT, {"do_sample": False, "temperature": 0.7}, "do_sample and temperature"),
        (MESSAGES, {"stop": "a", "stop_sequences": ["b"]}, "stop_sequences and stop"),
        (MESSAGES, {"regex": "a", "output_config": {"format": {"schema": CITY}}}, "cannot be used together"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_a_refusal_names_the_field_to_use_or_the_two_that_disagree(scripted, path, fields, words):
    assert words in refusal(scripted, path, fields)


@pytest.mark.parametrize("path", GENERATING)
def test_a_front_end_that_fills_in_every_field_gets_the_plain_request(scripted, path):
    fillers = {
        "mirostat": 0, "mirostat_tau": 5, "mirostat_eta": 0.1, "repeat_penalty": 1.0, "repeat_last_n": 64,
        "dry_multiplier": 0, "dry_base": 1.75, "dry_sequence_breakers": ["\n"], "xtc_probability": 0,
        "xtc_threshold": 0.1, "top_n_sigma": -1, "typ_p": 1, "tfs_z": 1, "dynatemp_range": 0, "n_predict": -1,
        "n_probs": 0, "min_keep": 0, "grammar": "", "lora": [], "cache_prompt": True, "reasoning_format": "auto",
        "samplers": ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"],
        "regex": None, "stop_regex": [], "lora_path": None, "separate_reasoning": True, "no_stop_trim": False,
        "best_of": 1, "length_penalty": 1.0, "num_beams": 1, "do_sample": True, "top_a": 0, "transforms": [],
        "system": "", "tools": [], "tool_choice": "none", "logprobs": False, "n": 1, "echo": False, "options": {},
        "response_format": {"type": "text"}, "extra_body": {"google": {}}, "user": "me", "never_heard_of": 1,
    }  # fmt: skip
    served(scripted, path, {"seed": 1})
    plain = scripted.submit
    served(scripted, path, fillers | {"seed": 1})
    assert (scripted.submit.prompt, scripted.submit.sampling) == (plain.prompt, plain.sampling)


def test_spellings_that_agree_are_served_and_lm_evals_two_limits_both_hold(scripted):
    served(scripted, TEXT, {"stop": "a", "stop_sequences": ["a"], "max_tokens": 9, "max_completion_tokens": 9})
    served(scripted, TEXT, {"max_tokens": 256, "max_new_tokens": 16})
    assert scripted.submit.sampling.max_tokens == 16


@pytest.mark.parametrize("path", [CHAT, TEXT])
@pytest.mark.parametrize("older", [5, 20])
def test_max_completion_tokens_beats_max_tokens(scripted, path, older):
    served(scripted, path, {"max_tokens": older, "max_completion_tokens": 9})
    assert scripted.submit.sampling.max_tokens == 9


def test_a_seed_of_minus_one_is_no_seed(scripted):
    for _ in range(2):
        served(scripted, CHAT, {"seed": -1})
    assert len({submit.sampling.seed for submit in scripted.router.submits}) == 2


def test_a_tools_schema_is_read_under_another_protocols_name(scripted):
    served(scripted, MESSAGES, {"tools": [{"name": "weather", "parameters": CITY}]})
    assert '"city"' in scripted.prompt
    tool = {"type": "function", "function": {"name": "weather", "input_schema": CITY}, "strict": True}
    assert "forbids" in refusal(scripted, CHAT, {"tools": [tool]}, calling("weather", "{}"))


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, lambda schema: {"guided_json": schema}),
        (TEXT, lambda schema: {"structured_outputs": {"json": schema}}),
        (MESSAGES, lambda schema: {"output_config": {"format": {"type": "json_schema", "schema": schema}}}),
    ],
)
def test_without_strict_a_keyword_that_cannot_be_enforced_leaves_the_rest_enforced(scripted, path, fields):
    asked = fields({"type": "array", "uniqueItems": True})
    served(scripted, path, asked, "[1, 2]")
    assert "forbids" in refusal(scripted, path, asked, "Hello!")


def test_a_batchs_rows_follow_the_same_rules(scripted):
    _, _, errors = run(scripted.client, jsonl([row("short", max_output_tokens=1), row("lora", lora_path="sql")]))
    assert scripted.submit.sampling.max_tokens == 1
    assert ["lora_path is not supported" in each["error"]["message"] for each in errors] == [True]


def test_an_assistant_refuses_a_setting_that_it_would_not_keep(scripted):
    response = scripted.http.post("/v1/assistants", json={"top_k": 5})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "top_k")


def test_each_field_of_any_route_is_read_or_has_a_rule_on_every_other():
    """A field that is added to one route, or to OpenAI's SDK, must be classified before this passes."""
    harmless = {
        "access_programs", "assistant_id", "background_options", "display", "image", "include_reasoning",
        "max_tool_calls", "metadata", "model", "parallel_tool_calls", "prediction", "prompt_cache_key",
        "prompt_cache_retention", "safety_identifier", "service_tier", "storage_routing", "store", "stream",
        "stream_options", "tool_resources", "truncation_side", "user",
    }  # fmt: skip
    spellers = list(map(speller_of, [ChatRequest, CompletionRequest, ResponseRequest, MessagesRequest, RunRequest]))
    names = {name for speller in spellers for name in speller.fields}
    names |= {*ChatParams.__annotations__, *ResponseParams.__annotations__, *FOREIGN}
    harmless |= {"messages", "prompt"}  # Chat and completions each read their own input.
    harmless |= {"mm_processor_kwargs"}  # Every route that takes images reads it.
    for speller in spellers:
        assert names - harmless - speller.fields.keys() - speller.rules.keys() == set()
