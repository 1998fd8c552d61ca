"""What clients send for chat and text completions."""

from typing import Annotated, Any, Literal

from pydantic import (
    AliasChoices,
    BeforeValidator,
    Field,
    StrictInt,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from latentserve.cluster.api.chat.constraints import Constraints
from latentserve.cluster.api.chat.image_parts import ImagePart
from latentserve.cluster.api.chat.messages import Message, check_last_turn, texts
from latentserve.cluster.api.chat.reasoning import ReasoningFields
from latentserve.cluster.api.chat.tools import ChatTool, ChatToolChoice, ChatTools, Function
from latentserve.cluster.api.foreign_fields import FOREIGN
from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.generation import Job
from latentserve.cluster.ingress.images import Prompt
from latentserve.cluster.parameters import (
    ANY_CASE,
    MAX_PROMPT_TOKENS,
    Json,
    Lenient,
    Metadata,
    Parameters,
)
from latentserve.cluster.spellings import Rule

FALSE_IS_ABSENT = BeforeValidator(lambda value: None if value is False else value)
LogprobCount = Annotated[Annotated[int, Field(ge=0)] | None, FALSE_IS_ABSENT]
MAX_LOGPROB_TOKENS = 256  # As in vLLM.


def predicted_text(prediction: Any) -> str:
    """Returns the text of a predicted output. It changes no answer, so an unreadable one is ignored."""
    try:
        return "".join(texts(prediction.get("content") or "" if isinstance(prediction, dict) else prediction))
    except ValueError:
        return ""


class StreamOptions(Lenient):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(Parameters, Constraints):
    foreign = FOREIGN

    model: str | None = None
    max_new_tokens: int | None = Field(None, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None  # By default, as the server's flag says.
    return_weight_versions: bool = False
    return_routed_experts: bool | None = None  # SGLang's name. By default, as the server's flag says.
    routed_experts_prompt_start: int = Field(0, ge=0)
    allowed_token_ids: list[StrictInt] = []
    logprob_token_ids: list[StrictInt] = Field([], max_length=MAX_LOGPROB_TOKENS)
    prompt_logprobs: LogprobCount = None
    truncate_prompt_tokens: int | None = Field(None, ge=-1)  # -1 keeps as many as leave room for the reply.
    truncation_side: Annotated[Literal["left", "right"], ANY_CASE] = "left"

    @model_validator(mode="after")
    def scores_come_whole(self) -> "GenerationRequest":
        if self.stream and self.prompt_logprobs:
            raise ValueError("prompt_logprobs cannot be streamed")
        if self.stream:
            self.prompt_logprobs = None  # Clients that fill in every field send 0.
        return self

    @model_validator(mode="before")
    @classmethod
    def newer_limit_wins(cls, body: Any) -> Any:
        """Gateways add their own `max_tokens` to a client's `max_completion_tokens`, which vLLM then prefers."""
        has_newer = isinstance(body, dict) and body.get("max_completion_tokens") is not None
        return body | {"max_tokens": None} if has_newer else body

    @model_validator(mode="after")
    def both_limits_hold(self) -> "GenerationRequest":
        """lm-eval sends a task's `max_new_tokens` beside its own default for `max_tokens`."""
        if self.max_new_tokens and (self.max_tokens is None or self.max_new_tokens < self.max_tokens):
            self.max_tokens = self.max_new_tokens
        return self

    @property
    def truncates(self) -> bool:
        return bool(self.truncate_prompt_tokens)

    def truncated(self, prompt: Prompt, context: int) -> Prompt:
        if not self.truncate_prompt_tokens:
            return prompt
        kept = self.truncate_prompt_tokens
        if kept < 0:
            # A `max_tokens` that no prompt could leave room for is only a ceiling.
            kept = context - (self.max_tokens if self.max_tokens and self.max_tokens < context else 1)
        length = len(prompt.tokens)
        return prompt.part(max(0, length - kept), length) if self.truncation_side == "left" else prompt.part(0, kept)

    def job(self, prompts: list[list[int]], param: str, logprobs: int | None, logprobs_param: str) -> Job:
        """Returns a job with what chat and text completions have in common. `logprobs` is the count for the reply."""
        if self.logprob_token_ids and logprobs is None:
            raise ApiError("logprob_token_ids needs logprobs to be set.", "logprob_token_ids")
        if self.prompt_logprobs is not None and (logprobs is None or logprobs < self.prompt_logprobs):
            logprobs, logprobs_param = self.prompt_logprobs, "prompt_logprobs"  # The engine has one count for both.
        return Job(
            prompts,
            param,
            logprobs=logprobs,
            logprobs_param=logprobs_param,
            score_prompt=self.prompt_logprobs is not None,
            allowed_tokens=tuple(self.allowed_token_ids),
            logprob_tokens=tuple(dict.fromkeys(self.logprob_token_ids)),
        )


def as_tool_choice(choice: Any) -> Json:
    return {"tool_choice": {"function": choice} if isinstance(choice, dict) else choice or None}


def as_tools(functions: Any) -> Json:
    if not functions or not isinstance(functions, list):
        return {"functions": functions}
    tools = [{"function": function} for function in functions]
    return {"functions": functions, "tools": tools, "parallel_tool_calls": False}


class ChatRequest(GenerationRequest, ReasoningFields):
    spellings = {"function_call": Rule(as_tool_choice), "functions": Rule(as_tools)}

    messages: Annotated[list[Message], Field(min_length=1), BeforeValidator(check_last_turn)]
    system: Annotated[list[str], BeforeValidator(texts, json_schema_input_type=str | list[Json])] = []
    max_tokens: int | None = Field(None, ge=1, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0)
    tools: ChatTools = []
    tool_choice: ChatToolChoice = "auto"
    parallel_tool_calls: bool = True
    functions: list[Function] = []  # The older form of tools, which also gets the older form of reply.
    include_reasoning: bool = True
    verbosity: Annotated[Literal["low", "medium", "high"], ANY_CASE] = "medium"
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    prediction: Annotated[str, BeforeValidator(predicted_text, json_schema_input_type=dict[str, Any])] = ""
    mm_processor_kwargs: Any = None  # vLLM's. It is refused where it would change the answer.
    store: bool = False
    metadata: Metadata = {}

    @field_validator("metadata", mode="before")
    @classmethod
    def only_if_stored(cls, metadata: Any, info: ValidationInfo) -> Any:
        """Drops metadata unless `store` is set. Gateways put nested objects there, which OpenAI's limits refuse."""
        return metadata if info.data.get("store") else {}

    @model_validator(mode="after")
    def system_comes_first(self) -> "ChatRequest":
        if any(self.system):
            self.messages = [Message.model_validate({"role": "system", "content": self.system}), *self.messages]
            self.system = []
        return self

    @property
    def all_tools(self) -> list[ChatTool]:
        return [*self.tools, *(tool for message in self.messages for tool in message.tools)]

    @property
    def images(self) -> list[ImagePart]:
        return [image for message in self.messages for image in message.images]

    @property
    def has_grammar(self) -> bool:
        """Whether the request may need a grammar."""
        return self.is_constrained or bool(self.all_tools) or self.tool_choice == "none"

    @property
    def has_prefix(self) -> bool:
        return self.messages[-1].role == "assistant" and self.messages[-1].prefix

    @property
    def continues(self) -> bool:
        return self.continue_final_message or self.has_prefix

    @property
    def shows_reasoning(self) -> bool:
        return self.include_reasoning and not self.reasoning.exclude


class CompletionRequest(GenerationRequest):
    token_ids = MAX_PROMPT_TOKENS

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] = Field(union_mode="left_to_right")
    max_tokens: int | None = Field(None, ge=0, validation_alias=AliasChoices("max_completion_tokens", "max_tokens"))
    logprobs: LogprobCount = None
    suffix: str = ""
    echo: bool = False
    add_special_tokens: bool = True

    @field_validator("prompt", mode="wrap")
    @classmethod
    def one_message(cls, value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValueError:
            raise ValueError("Input should be a string, a list of token IDs, or a list of either") from None

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]
