"""The fields for structured output: OpenAI's, vLLM's, and vLLM's older ones."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import ANY_CASE, Echoed, Json, Lenient
from latentserve.cluster.spellings import all_refused, refused, renamed
from latentserve.cluster.text.bounded_json import parse_json
from latentserve.cluster.text.grammars import writer
from latentserve.cluster.text.schemas.conversion import Part, from_schema

Schema = Annotated[Json, BeforeValidator(lambda value: parse_json(value) if isinstance(value, str) else value)]
Choices = Annotated[list[str], Field(min_length=1)]
Pattern = Annotated[str, Field(max_length=8 << 10)]  # Compiling takes time that grows faster than the length.
Rules = Annotated[str, Field(max_length=32 << 10)]
ANY_OBJECT = {"type": "object"}


class NamedSchema(Echoed):
    always_dumped = {"name"}
    # A schema that is sent in place of this object would otherwise allow any object.
    spellings = {"json_schema": renamed("schema")} | dict.fromkeys(
        ["$ref", "allOf", "anyOf", "enum", "items", "oneOf", "properties"], refused(instead=("schema",))
    )

    name: str = "reply"
    definition: Schema = Field(ANY_OBJECT, alias="schema")
    description: str | None = None
    strict: bool | None = None


class ResponseFormat(Echoed):
    spellings = {
        **{name: renamed(f"json_schema.{name}", {}) for name in ("description", "schema", "strict")},  # llama.cpp's.
        **all_refused("format", "grammar", "regex", "structures"),
        "value": renamed("json_schema.schema"),  # TGI's.
    }

    type: Annotated[Literal["text", "json_object", "json_schema"], ANY_CASE] = "text"
    json_schema: NamedSchema | None = None


class StructuredOutputs(Lenient):
    spellings = all_refused("disable_additional_properties", "structural_tag", "whitespace_pattern") | {
        "choices": renamed("choice"),
        "ebnf": renamed("grammar"),
        "json_schema": renamed("json"),
        "schema": renamed("json"),
    }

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

    def constraint_fields(self) -> Json:
        """Returns the structured output fields that the client set, for a `ChatRequest`."""
        return self.model_dump(include=set(Constraints.model_fields), exclude_unset=True, by_alias=True)

    def answer_schema(self) -> Json | None:
        """Returns the answer's JSON schema if the prompt should show it."""
        schema = next((value for _, kind, value in self._given_constraints() if kind == "schema"), None)
        named = self.response_format.json_schema
        if schema is not None and named and named.description:
            return with_description(schema, named.description)
        return None if schema == ANY_OBJECT else schema

    def constraint(self) -> tuple[str, Part] | None:
        """Returns the name of the field that constrains the answer, and its grammar."""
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
        """Returns the field name, kind and value of each constraint that the client set."""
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
        form = self.response_format
        has_schema = form.json_schema and "definition" in form.json_schema.model_fields_set
        if form.type == "text" and has_schema and "type" in form.model_fields_set:
            raise ApiError("A format with a schema needs the type json_schema, and not text.", "response_format")
        if form.json_schema and (has_schema or form.type == "json_schema"):
            return form.json_schema.definition
        if form.type == "json_schema":
            raise ApiError("response_format needs its json_schema.", "response_format")
        return ANY_OBJECT if form.type == "json_object" else None


def with_description(schema: Json, description: str) -> Json:
    """Puts `description` before any description that the schema already has."""
    own = schema.get("description")
    if own and own != description:
        description = f"{description}\n\n{own}"
    return schema | {"description": description}
