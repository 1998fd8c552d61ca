"""The fields that requests for runs and for responses share."""

from typing import Any

from latentserve.cluster.api.chat.reasoning import ReasoningFields
from latentserve.cluster.api.foreign_fields import FOREIGN, OTHER_INPUTS
from latentserve.cluster.parameters import Json, Lenient, Metadata, Parameters
from latentserve.cluster.spellings import refused, renamed


class WithMetadata(Lenient):
    metadata: Metadata = {}

    def given_fields(self) -> Json:
        return self.model_dump(include=self.model_fields_set, by_alias=True, exclude_none=True)


class TurnRequest(Parameters, ReasoningFields, WithMetadata):
    """Chat's fields for sampling and reasoning work here too."""

    foreign = FOREIGN | OTHER_INPUTS
    spellings = {"n": refused(0, 1), "system": renamed("instructions")}

    model: str | None = None
    stream: bool = False
    parallel_tool_calls: bool = True
    mm_processor_kwargs: Any = None

    def for_chat(self) -> Json:
        names = {*Parameters.model_fields, "parallel_tool_calls", "mm_processor_kwargs"} - {"n"}
        return self.model_dump(include=names, exclude_unset=True) | self.reasoning_fields()
