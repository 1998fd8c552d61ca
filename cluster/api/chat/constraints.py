"""The fields that hold a reply to a form: OpenAI's, vLLM's, and vLLM's older ones."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import ANY_CASE, Json, Lenient
from latentserve.cluster.text.bounded_json import parse_json
from latentserve.cluster.text.grammars import writer
from latentserve.cluster.text.schemas.conversion import Part, from_schema

Schema = Annotated[Json, BeforeValidator(lambda value: parse_json(value) if isinstance(value, str) else value)]
Choices = Annotated[list[str], Field(min_length=1)]
Pattern = Annotated[str, Field(max_length=8 << 10)]  # Compiling takes time that grows faster than the length.
Rules = Annotated[str, Field(max_length=32 << 10)]
ANY_OBJECT = {"type": "object"}


class NamedSchema(Lenient):
    name: str = "reply"
    definition: Schema = Field(ANY_OBJECT, alias="schema")
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Lenient):
    type: Annotated[Literal["text", "json_object", "json_schema"], ANY_CASE] = "text"
    json_schema: NamedSchema | None = None


class StructuredOutputs(Lenient):
    unsupported = dict.fromkeys(["structural_tag", "whitespace_pattern"])

    definition: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: Pattern | None = None
    choice: Choices | None = None
    grammar: Rules | None = None


class Constraints(Lenient):
    response_format: ResponseFormat = ResponseFormat()
    structured_outputs: StructuredOutputs = StructuredOutputs.model_validate({})
    guided_json: Schema | None = None
    guided_regex: Pattern | None = None
    guided_choice: Choices | None = None
    guided_grammar: Rules | None = None

    @property
    def is_constrained(self) -> bool:
        return bool(self._given_constraints())

    def answer_schema(self) -> Json | None:
        """What the model should be shown of the answer's form."""
        schema = next((value for _, kind, value in self._given_constraints() if kind == "schema"), None)
        named = self.response_format.json_schema
        if schema is not None and named and named.description:
            return with_description(schema, named.description)
        return None if schema == ANY_OBJECT else schema

    def constraint(self) -> tuple[str, Part] | None:
        """The field that sets the answer's form, and that form."""
        match self._given_constraints():
            case []:
                return None
            case [(param, "schema", value)]:
                named = self.response_format.json_schema
                return param, from_schema(value, param, strict=bool(named and named.strict))
            case [(param, "regex", value)]:
                return param, writer.from_regex(value)
            case [(param, "choice", value)]:
                return param, writer.from_choices(value, param)
            case [(param, _, value)]:
                return param, writer.from_ebnf(value, param)
            case given:
                raise ApiError(f"{given[0][0]} and {given[1][0]} cannot be used together.", given[1][0])

    def _given_constraints(self) -> list[tuple[str, str, Any]]:
        """The name, kind and value of each."""
        structured = self.structured_outputs
        fields: list[tuple[str, str, Any]] = [
            ("response_format", "schema", self._format_schema()),
            ("structured_outputs.json", "schema", structured.definition),
            ("structured_outputs.json_object", "schema", ANY_OBJECT if structured.json_object else None),
            ("guided_json", "schema", self.guided_json),
        ]
        for kind in ("regex", "choice", "grammar"):
            fields.append((f"structured_outputs.{kind}", kind, getattr(structured, kind)))
            fields.append((f"guided_{kind}", kind, getattr(self, f"guided_{kind}")))
        return [(param, kind, value) for param, kind, value in fields if value is not None]

    def _format_schema(self) -> Json | None:
        if self.response_format.type == "text":
            return None
        if self.response_format.type == "json_object":
            return ANY_OBJECT
        if not self.response_format.json_schema:
            raise ApiError("response_format needs its json_schema.", "response_format")
        return self.response_format.json_schema.definition


def with_description(schema: Json, description: str) -> Json:
    """Before any that the schema has of its own."""
    own = schema.get("description")
    if own and own != description:
        description = f"{description}\n\n{own}"
    return schema | {"description": description}
