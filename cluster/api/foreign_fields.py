"""Every field that changes the answer in some server or protocol, and what it means on a route that lacks it.

A field that is not listed, and that the route does not read, is ignored. So are those that only tune one that is
refused, such as `mirostat_tau` or `dry_base`.
"""

from typing import Any

from latentserve.cluster.parameters import Json, Parameters
from latentserve.cluster.spellings import UNWRAPPED, Rule, all_refused, one_of, refused, renamed, within

HISTORY = ("messages", "input", "prompt", "additional_messages")
FORMAT = ("text.format", "response_format")
LOGPROBS = ("logprobs", "top_logprobs")
TRUNCATION = ("truncate_prompt_tokens", "truncation", "truncation_strategy")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
MAIN_SAMPLERS = ["top_k", "top_p", "min_p", "temperature"]  # In llama.cpp's default order.


def from_text_format(form: Any) -> Any:
    """Builds chat's `response_format` from the flat form that Responses and Messages use."""
    if not isinstance(form, dict) or "schema" not in form:
        return form
    return {"type": form.get("type", "json_schema"), "json_schema": form}


def from_text(text: Json) -> Json:
    form = None if text.get("format") == {"type": "text"} else text.get("format")
    return {"response_format": from_text_format(form), "verbosity": text.get("verbosity")}


def from_output_config(config: Json) -> Json | None:
    if config.get("task_budget"):
        return None
    return {"output_format": config.get("format"), "reasoning_effort": config.get("effort")}


def from_ollama_format(form: Any) -> Json | None:
    if form == "json":
        return {"response_format": {"type": "json_object"}}
    if form and isinstance(form, dict):
        return {"response_format": from_text_format({"schema": form})}
    return None if form and form != "text" else {}


def from_grammar(grammar: Any) -> Json | None:
    """Translates `grammar`, which is a string in llama.cpp and an object in TGI."""
    match grammar:
        case {"type": "json" | "regex" as kind, "value": value}:
            return {f"guided_{kind}": value}
    return {"guided_grammar": grammar} if grammar else {}


def default_samplers_only(samplers: Any) -> Json | None:
    if isinstance(samplers, str):  # Each letter names a sampler.
        is_default = [letter for letter in samplers if letter in "kpmt"] == list("kpmt")
    else:
        is_default = isinstance(samplers, list) and [n for n in samplers if n in MAIN_SAMPLERS] == MAIN_SAMPLERS
    return {} if is_default or not samplers else None


OUR_SAMPLING = {name: refused(field.default) for name, field in Parameters.model_fields.items()}
OPENAI_CHAT = {
    **all_refused("audio", "echo", "moderation", "suffix", "tools", "web_search_options"),
    "best_of": refused(0, 1),
    "function_call": refused("auto", "none", instead=("tool_choice",)),
    "functions": refused(instead=("tools",)),
    "logprobs": refused(instead=LOGPROBS),
    "max_completion_tokens": renamed("max_tokens"),
    "modalities": refused(["text"]),
    "reasoning_effort": refused("none"),
    "tool_choice": refused("auto", "none"),
    "top_logprobs": refused(instead=LOGPROBS),
    "verbosity": refused("medium"),
}
OPENAI_STATEFUL = {
    **all_refused("background", "context_management", "file_ids", "personality"),
    "additional_instructions": refused(instead=("instructions", "system")),
    "additional_messages": refused(instead=HISTORY),
    "conversation": refused(instead=HISTORY),
    "include": Rule(lambda names: None if "message.output_text.logprobs" in str(names) else {}, LOGPROBS),
    "input": refused(instead=HISTORY),
    "instructions": renamed("system"),
    "max_output_tokens": renamed("max_tokens"),
    "max_prompt_tokens": refused(instead=TRUNCATION),
    "previous_response_id": refused(instead=HISTORY),
    "prompt_cache_options": within(lambda options: None if options.get("prewarm") else {}),
    "reasoning": refused(),
    "text": within(from_text),
    "truncation": refused("disabled", False, instead=TRUNCATION),
    "truncation_strategy": refused(instead=TRUNCATION),
}
ANTHROPIC = {
    **all_refused("compaction", "container", "mcp_servers", "thread"),
    "max_tokens_to_sample": renamed("max_tokens"),
    "output_config": within(from_output_config),
    "output_format": Rule(lambda form: {"response_format": from_text_format(form)} if form else {}),
    "resumption": refused({"type": "disabled"}),
    "stop_sequences": renamed("stop"),
    "system": refused(instead=HISTORY),
    "thinking": refused(False, {"type": "disabled"}),
}
VLLM = {
    **all_refused(
        "add_special_tokens", "allowed_token_ids", "chat_template", "chat_template_kwargs", "continue_final_message",
        "documents", "enable_response_messages", "guided_whitespace_pattern", "logits_processors",
        "previous_input_messages", "prompt_embeds", "prompt_logprob_start", "prompt_logprobs", "repetition_detection",
        "return_prompt_text", "return_token_ids", "return_tokens_as_token_ids", "return_weight_versions",
        "routed_experts_prompt_start", "structural_tag", "use_beam_search", "vllm_xargs", "watermarking",
    ),
    **dict.fromkeys(
        ["guided_choice", "guided_grammar", "guided_json", "guided_regex", "structured_outputs"],
        refused(instead=FORMAT),
    ),
    "add_generation_prompt": refused(True),
    "bad_words": refused(instead=("logit_bias",)),
    "extra_args": refused(),
    "guided_decoding": renamed("structured_outputs"),
    "length_penalty": refused(0, 1),
    "logprob_token_ids": refused(instead=("top_logprobs", "logprobs")),
    "prompt_logprob_token_ids": refused(instead=("prompt_logprobs",)),
    "thinking_token_budget": refused(-1, 0),
    "truncate_prompt_tokens": refused(instead=TRUNCATION),
}  # fmt: skip
SGLANG = {
    **all_refused(
        "custom_logit_processor", "custom_params", "input_embeds", "return_hidden_states", "return_routed_experts",
        "return_sampling_mask", "session_params", "task",
    ),
    "beam_width": refused(0, 1),
    "ebnf": renamed("guided_grammar"),
    "extra_key": renamed("cache_salt"),
    "input_ids": refused(instead=HISTORY),
    "json_schema": renamed("guided_json"),
    "lora_path": refused([None], instead=("model",)),
    "min_new_tokens": renamed("min_tokens"),
    "no_stop_trim": renamed("include_stop_str_in_output"),
    "regex": renamed("guided_regex"),
    "return_logprob": refused(instead=LOGPROBS),
    "return_prompt_token_ids": renamed("return_token_ids"),
    "sampling_params": UNWRAPPED,
    "sampling_seed": renamed("seed"),
    "separate_reasoning": refused(True),
    "stop_regex": refused(instead=("stop",)),
    "watermark": refused(False, {"enabled": False}),
}  # fmt: skip
LLAMA_CPP = {
    **all_refused(
        "dry_multiplier", "dynatemp_range", "generation_prompt", "grammar_lazy", "image_data", "input_extra",
        "input_prefix", "mirostat", "mirostat_mode", "n_indent", "post_sampling_probs", "reasoning_budget_message",
        "response_fields", "xtc_probability",
    ),
    "adaptive_target": refused(-1, -0.01),
    "add_special": renamed("add_special_tokens"),
    "grammar": Rule(from_grammar),
    "input_suffix": renamed("suffix"),
    "lora": refused(instead=("model",)),
    "min_keep": refused(0, 1),
    "n_cmpl": renamed("n"),
    "n_predict": renamed("max_tokens", -1, -2),
    "n_probs": refused(instead=LOGPROBS),
    "reasoning_budget": renamed("thinking_token_budget"),
    "reasoning_budget_tokens": renamed("thinking_token_budget"),
    "reasoning_format": one_of({"auto": {}, "deepseek": {}, "parsed": {}, "hidden": {"include_reasoning": False}}),
    "repeat_last_n": refused(-1, only_with=PENALTIES),
    "repeat_penalty": renamed("repetition_penalty"),
    "return_tokens": renamed("return_token_ids"),
    "samplers": Rule(default_samplers_only),
    "system_prompt": renamed("system"),
    "t_max_predict_ms": refused(-1, 0, instead=("max_tokens",)),
    "tfs_z": refused(1),
    "thinking_budget_tokens": renamed("thinking_token_budget"),
    "top_n_sigma": refused(-1, 0),
    "typ_p": renamed("typical_p"),
}  # fmt: skip
OLLAMA = {
    **all_refused("images", "raw", "template"),
    "format": Rule(from_ollama_format, FORMAT),
    "num_predict": renamed("max_tokens", -1, -2),
    "options": UNWRAPPED,
    "think": Rule(lambda think: {"reasoning_effort" if isinstance(think, str) else "enable_thinking": think}),
}
TRANSFORMERS_AND_TGI = {
    **all_refused(
        "bad_words_ids", "begin_suppress_tokens", "decoder_input_details", "dola_layers", "force_words_ids",
        "no_repeat_ngram_size", "penalty_alpha", "sequence_bias", "suppress_tokens", "tool_prompt", "top_h",
    ),
    "adapter_id": refused(instead=("model",)),
    "do_sample": one_of({True: {}, False: {"temperature": 0}}),
    "encoder_repetition_penalty": refused(1),
    "eos_token_id": Rule(lambda ends: {"stop_token_ids": ends if isinstance(ends, list) else [ends]}),
    "generation_config": UNWRAPPED,
    "guidance_scale": refused(1),
    "max_length": refused(instead=("max_tokens",)),
    "max_new_tokens": renamed("max_tokens"),
    "max_time": refused(instead=("max_tokens",)),
    "min_length": refused(instead=("min_tokens",)),
    "num_beams": refused(0, 1),
    "num_return_sequences": renamed("n"),
    "parameters": UNWRAPPED,
    "return_full_text": renamed("echo"),
    "stop_strings": renamed("stop"),
    "top_n_tokens": refused(instead=LOGPROBS),
    "truncate": renamed("truncate_prompt_tokens", False),
}  # fmt: skip
HOSTED_APIS = {
    **all_refused("data_sources", "enable_search", "enable_thinking", "plugins", "search_parameters", "top_a"),
    "chat_template_args": renamed("chat_template_kwargs", {}),
    "extra_body": UNWRAPPED,  # OpenAI's SDK unwraps it. Other clients send it as it is.
    "nvext": UNWRAPPED,
    "random_seed": renamed("seed"),
    "thinking_budget": renamed("thinking_token_budget"),
    "transforms": refused(instead=TRUNCATION),
}

FOREIGN = {
    **OUR_SAMPLING, **OPENAI_CHAT, **OPENAI_STATEFUL, **ANTHROPIC, **VLLM, **SGLANG, **LLAMA_CPP, **OLLAMA,
    **TRANSFORMERS_AND_TGI, **HOSTED_APIS,
}  # fmt: skip
# These are for routes whose own input is optional. The others require theirs, so one body may serve several of them.
OTHER_INPUTS = dict.fromkeys(["messages", "prompt"], refused(instead=HISTORY))
FOREIGN_IN_MESSAGES = {
    **all_refused("function_call", "images", "partial", "prefix", "reasoning_content", "tool_calls", "tools"),
    "thinking": renamed("reasoning_content"),  # Ollama's.
    "tool_call_id": refused(),
}
