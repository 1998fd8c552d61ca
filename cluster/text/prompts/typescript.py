"""Tools declared in the manner of TypeScript. Kimi K2.5's tokenizer code hands its template this text."""

import json
from typing import Any

from latentserve.cluster.parameters import Json

INDENT = "  "
DEFINITIONS = "#/$defs/"
ROOT = "parameters"  # What a schema that refers to itself is called.
NOTED_KEYWORDS = {
    "string": ("maxLength", "minLength", "pattern"),
    "number": ("maximum", "minimum"),
    "integer": ("maximum", "minimum"),
    "array": ("maxItems", "minItems"),
}
IN_UNIONS = {"integer": "number", "object": "{}", "array": "Array<any>"}
IN_UNIONS |= {name: name for name in ("string", "number", "boolean", "null")}
ENUM_VALUES: dict[str, Any] = {"string": str, "number": int | float, "integer": int, "boolean": bool}


def declare(tools: list[Json]) -> str | None:
    """Returns the declarations, or None if a schema has no TypeScript form. The template then lists tools as JSON."""
    try:
        functions = "".join(Declaration(tool["function"]).write() + "\n" for tool in tools)
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):  # A schema may be wrong in any way.
        return None
    return f"# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"


class Declaration:
    def __init__(self, function: Json) -> None:
        self.function = function
        self.definitions: Json = {}
        self.is_recursive = False

    def write(self) -> str:
        schema = self.function["parameters"]
        argument = self._object(schema, "")
        text = ""
        if self.is_recursive:
            argument = ROOT
            text = f"interface {ROOT} {block(self._fields(schema, list(schema.get('properties', {})), INDENT), '')}\n"
        for name, definition in list(self.definitions.items()):
            text += f"{comment(definition.get('description'), '')}interface {name} {self._type(definition, '')}\n"
        text += comment(self.function["description"], "")
        return f"{text}type {self.function['name']} = (_: {argument}) => any;"

    def _type(self, schema: Any, indent: str) -> str:
        if isinstance(schema, bool) or schema == {}:
            return "null" if schema is False else "any"
        if "$ref" in schema:
            return self._reference(schema["$ref"])
        if "anyOf" in schema:
            return " | ".join(self._type(each, indent) for each in schema["anyOf"])
        if "enum" in schema:
            return literals(schema)
        kind = schema["type"]
        if isinstance(kind, list):
            return " | ".join(IN_UNIONS[each] for each in kind)
        if kind == "object":
            return self._object(schema, indent)
        if kind == "array":
            return self._array(schema.get("items") or {}, indent)
        return "number" if kind == "integer" else str(kind)

    def _reference(self, reference: str) -> str:
        if reference == "#":
            self.is_recursive = True
            return ROOT
        name = reference.rpartition("/")[2]
        if not reference.startswith(DEFINITIONS) or name not in self.definitions:
            raise LookupError(reference)
        return name

    def _array(self, items: Any, indent: str) -> str:
        inner = indent + INDENT
        if comments := comments_on(items, inner):
            return f"Array<\n{comments}{inner}{self._type(items, inner)}\n{indent}>"
        return f"Array<{self._type(items, indent)}>"

    def _object(self, schema: Json, indent: str) -> str:
        self.definitions |= schema.get("$defs") or {}
        required = set(schema.get("required", []))
        names = sorted(schema.get("properties", {}), key=lambda name: (name not in required, name))
        fields = self._fields(schema, names, indent + INDENT)
        rest = schema.get("additionalProperties")
        if rest is not None:
            kind = "never" if rest is False else self._type(rest, indent + INDENT)
            fields.append(f"{indent}{INDENT}[k: string]: {kind}")
        return block(fields, indent)

    def _fields(self, schema: Json, names: list[str], indent: str) -> list[str]:
        required = set(schema.get("required", []))
        fields = []
        for name in names:
            own = schema["properties"][name]
            text = comments_on(own, indent)
            default = own.get("default") if isinstance(own, dict) else None
            if default is not None:
                shown = default if isinstance(default, bool) else json.dumps(default, ensure_ascii=False)
                text += f"{indent}// Default: {shown}\n"
            fields.append(f"{text}{indent}{name}{'' if name in required else '?'}: {self._type(own, indent)}")
        return fields


def literals(schema: Json) -> str:
    """Writes an enum as a union of literals. The model was trained with Python's spelling of True and None here."""
    given = schema.get("type", "null")
    kinds = [kind for kind in (given if isinstance(given, list) else [given]) if kind != "null"]
    allowed = ENUM_VALUES.get(kinds[0], object) if kinds else object
    if len(kinds) > 1 or not all(value is None or isinstance(value, allowed) for value in schema["enum"]):
        raise ValueError(given)
    return " | ".join(f'"{value}"' if isinstance(value, str) else str(value) for value in schema["enum"])


def block(fields: list[str], indent: str) -> str:
    return "{\n" + ",\n".join(fields) + f"\n{indent}}}" if fields else "{}"


def comments_on(schema: Any, indent: str) -> str:
    if isinstance(schema, bool):
        return ""
    is_plain = isinstance(schema.get("type"), str) and {"$ref", "anyOf", "enum"}.isdisjoint(schema)
    noted = NOTED_KEYWORDS.get(schema["type"], ()) if is_plain else ()
    limits = ", ".join(f"{name}: {schema[name]}" for name in noted if name in schema)
    return comment(schema.get("description"), indent) + (f"{indent}// {limits}\n" if limits else "")


def comment(text: str | None, indent: str) -> str:
    return "".join(f"{indent}// {line}\n" if line else "\n" for line in text.split("\n")) if text else ""
