"""What `LLM` takes with each prompt, under vLLM's names and with its defaults. The engine validates the values."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any


@dataclass(kw_only=True)
class StructuredOutputsParams:
    json: str | dict[str, Any] | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    seed: int | None = None
    max_tokens: int | None = 16  # With None, only the context limits the reply.
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # This and the next change nothing: a reply always has its own text.
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logprob_token_ids: list[int] | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    truncate_prompt_tokens: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    extra_args: dict[str, Any] | None = None  # Any other field of the server's requests.

    def as_fields(self) -> dict[str, Any]:
        """Returns the fields of a request to /v1/completions."""
        fields = dataclasses.asdict(self)
        if self.logprob_token_ids and self.logprobs is None:
            fields["logprobs"] = 0
        extra = fields.pop("extra_args") or {}
        return {name: value for name, value in fields.items() if value is not None} | extra


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int = 1  # vLLM needs this. Here the name alone identifies an adapter.
    lora_path: str | os.PathLike[str] = ""  # An adapter that `lora_modules` has named needs none.
