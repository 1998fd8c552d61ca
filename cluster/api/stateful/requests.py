"""The fields that requests for runs and for responses share."""

from latentserve.cluster.api.chat.constraints import Constraints
from latentserve.cluster.api.chat.reasoning import ReasoningFields
from latentserve.cluster.parameters import Json, Lenient, Metadata, Parameters


class WithMetadata(Lenient):
    metadata: Metadata = {}

    def given_fields(self) -> Json:
        """The fields that were given, each with the defaults inside it filled in."""
        return self.model_dump(include=self.model_fields_set, by_alias=True, exclude_none=True)


class TurnRequest(Parameters, ReasoningFields, WithMetadata):
    """Chat's fields for sampling and reasoning work here too."""

    unsupported = dict.fromkeys(Constraints.model_fields.keys() - {"response_format"}) | {"n": 1}

    model: str | None = None
    stream: bool = False
    parallel_tool_calls: bool = True

    def for_chat(self) -> Json:
        names = {*Parameters.model_fields, "parallel_tool_calls"} - {"n"}
        return self.model_dump(include=names, exclude_unset=True) | self.reasoning_fields()
