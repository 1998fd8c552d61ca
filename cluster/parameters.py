"""What a client may say about how to generate, on any endpoint."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


class Lenient(BaseModel):
    """Unknown fields are ignored, and a null is the same as an absent field."""

    model_config = ConfigDict(allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


def listed(value: Any) -> Any:
    """One stop may stand for a list of them. An empty one could never be waited for."""
    value = [value] if isinstance(value, str) else value
    return [item for item in value if item != ""] if isinstance(value, list) else value


class Parameters(Lenient):
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], BeforeValidator(listed)] = Field(
        [], max_length=MAX_STOPS
    )
    ignore_eos: bool = False
