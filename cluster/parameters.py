"""What a client may say about how to generate, on any endpoint."""

from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)
from pydantic_core import CoreSchema

from latentserve.cluster.spellings import Rules, speller_of

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_CHOICES = 128
MAX_LOGPROBS = 20  # OpenAI's limit, and the default of --max-logprobs.
LOGPROBS_CEILING = 1024  # The most that --max-logprobs allows, since a step's logprobs travel in one message.
MAX_PROMPT_TOKENS = 1 << 22  # The total over all of a request's prompts.
Json = dict[str, Any]
Metadata = Annotated[
    dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]], Field(max_length=16)
]
ANY_CASE = BeforeValidator(lambda value: value.strip().lower() if isinstance(value, str) else value)


def stop_at_first_error(schema: Any) -> None:
    """Sets `fail_fast` on every list and dict. An error for each item would take a thousand times the item's size."""
    if isinstance(schema, list | tuple):
        for each in schema:
            stop_at_first_error(each)
    elif isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        fields = schema.get("fields", {})
        inner = [schema.get(key) for key in ("schema", "items_schema", "values_schema", "choices")]
        stop_at_first_error([*inner, *fields.values()])


class Lenient(BaseModel):
    """Unknown fields are ignored, and a null is the same as an absent field."""

    model_config = ConfigDict(allow_inf_nan=False)
    foreign: ClassVar[Rules] = {}  # For other servers' fields. A rule is skipped if this model has that field.
    spellings: ClassVar[Rules] = {}  # These rules always apply.
    token_ids: ClassVar[int] = 0  # The token IDs that such a body may hold, on top of the usual limit on values.

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        stop_at_first_error(handler.resolve_ref_schema(schema))
        return schema

    @model_validator(mode="before")
    @classmethod
    def with_own_names(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        fields = {key: value for key, value in data.items() if value is not None}
        return speller_of(cls).respell(fields) if cls.foreign or cls.spellings else fields


class Echoed(Lenient):
    """An object that clients get back. It is dumped as it was sent, without the defaults that were filled in."""

    always_dumped: ClassVar[set[str]] = {"type"}  # OpenAI's types require these.

    @model_serializer(mode="wrap")
    def as_sent(self, handler: SerializerFunctionWrapHandler) -> Json:
        fields = type(self).model_fields
        unsent = fields.keys() - self.model_fields_set - self.always_dumped
        unsent |= {fields[name].alias or name for name in unsent}
        return {key: value for key, value in handler(self).items() if key not in unsent}


def as_stop_list(value: Any) -> Any:
    """Wraps a single stop string in a list, and drops empty strings, which cannot act as stops."""
    value = [value] if isinstance(value, str) else value
    return [item for item in value if item != ""] if isinstance(value, list) else value


class SamplingValues(Lenient):
    """The sampling parameters that an operator or a checkpoint can give defaults for."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_k: Annotated[int, AfterValidator(lambda k: max(k, 0))] = Field(0, ge=-1, lt=2**31)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    typical_p: float = Field(1.0, gt=0, le=1)
    epsilon_cutoff: float = Field(0.0, ge=0, lt=1)
    eta_cutoff: float = Field(0.0, ge=0, lt=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)

    @property
    def given(self) -> Json:
        return {name: getattr(self, name) for name in self.model_fields_set & SamplingValues.model_fields.keys()}


def unless_random(seed: int | None) -> int | None:
    """Treats -1 as no seed, as vLLM, llama.cpp and Ollama do."""
    return None if seed == -1 else seed


class Parameters(SamplingValues):
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    max_tokens: int | None = Field(None, ge=1)
    min_tokens: int = Field(0, ge=0)
    seed: Annotated[int | None, AfterValidator(unless_random)] = Field(None, ge=-(2**63), lt=2**64)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    stop: Annotated[list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(as_stop_list)] = Field(
        [], max_length=MAX_STOPS
    )
    stop_token_ids: list[int] = Field([], max_length=1024)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field("", max_length=1024)
    priority: int = Field(0, ge=-(2**63), lt=2**63)
