"""Decides whether a bare value is a string or JSON. GLM writes "7" and 7 alike, so only the schema can tell."""

from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from latentserve.cluster.text.schemas.graph import PYTHON_TYPES
from latentserve.cluster.text.schemas.references import References, pointer
from latentserve.cluster.text.schemas.values import TYPES

MAX_STEPS = 2000  # The budget for one key. Past it, or past MAX_DEPTH, a schema counts as allowing anything.
MAX_DEPTH = 40
ALL = frozenset(TYPES)
SCALARS = frozenset({"boolean", "integer", "number"})
STRING_RULES = {"enum", "const", "pattern", "format", "minLength", "maxLength"}


@dataclass(frozen=True, slots=True)
class AllowedTypes:
    """The types that a schema allows, and how it restricts strings."""

    kinds: frozenset[str] = ALL
    texts: frozenset[str] = frozenset()  # The strings in its `enum` or `const`.
    declares_string: bool = False
    limits_string: bool = False

    @property
    def json_kinds(self) -> frozenset[str]:
        """A text that parses as JSON of one of these types is read as JSON, and not as a string."""
        kinds = self.kinds - {"string"}
        return kinds - SCALARS if self.declares_string and not self.limits_string else kinds

    def is_json(self, text: str) -> bool:
        kind = json_kind(text)
        if "string" not in self.kinds:
            return kind is not None
        return kind in self.json_kinds and text == text.strip() and text not in self.texts


def json_kind(text: str) -> str | None:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return kind_of(value)


def kind_of(value: Any) -> str:
    return PYTHON_TYPES.get(type(value)) or ("integer" if isinstance(value, int) else "number")


class ArgumentTypes:
    """Looks up the types of a tool's arguments. The schema is the client's own, and may be malformed."""

    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root
        self.references = References(root)
        self.steps = 0

    def of(self, key: str | None) -> AllowedTypes:
        """A `key` of None stands for any key that the schema does not list."""
        self.steps = 0
        return self._read(self.root, "#", [key], 0)

    def _read(self, schema: Any, where: str, path: list[str | None], depth: int) -> AllowedTypes:
        """The types of the value at `path`, which holds one key or none."""
        self.steps += 1
        if schema is False:
            return AllowedTypes(frozenset())
        if not isinstance(schema, dict) or depth > MAX_DEPTH or self.steps > MAX_STEPS:
            return AllowedTypes()
        parts = [self._property(schema, where, path[0], depth) if path else own_types(schema)]
        if target := self.references.find(schema.get("$ref"), where):
            parts.append(self._read(*target, path, depth + 1))
        for keyword, join in (("allOf", all_of), ("anyOf", any_of), ("oneOf", any_of)):
            listed = schema.get(keyword)
            if isinstance(listed, list) and listed:
                places = ((each, pointer(where, keyword, index)) for index, each in enumerate(listed))
                branches = [self._read(*place, path, depth + 1) for place in places]
                # A branch that says nothing of a key must not hide what the others say of it.
                telling = [branch for branch in branches if not path or branch != AllowedTypes()]
                parts.append(join(telling or branches))
        allowed = all_of(parts)
        is_nullable = schema.get("nullable") is True and not path
        return any_of([allowed, AllowedTypes(frozenset({"null"}))]) if is_nullable else allowed

    def _property(self, schema: dict[str, Any], where: str, key: str | None, depth: int) -> AllowedTypes:
        properties = schema.get("properties")
        if isinstance(properties, dict) and key is not None and key in properties:
            return self._read(properties[key], pointer(where, "properties", key), [], depth + 1)
        rest = schema.get("additionalProperties")
        places = [(rest, pointer(where, "additionalProperties"))] if isinstance(rest, dict) else []
        if isinstance(patterned := schema.get("patternProperties"), dict):
            places += [(each, pointer(where, "patternProperties", name)) for name, each in patterned.items()]
        return any_of([self._read(*place, [], depth + 1) for place in places]) if places else AllowedTypes()


def own_types(schema: dict[str, Any]) -> AllowedTypes:
    given = schema.get("type")
    names = {"null" if name is None else str(name).lower() for name in (given if isinstance(given, list) else [given])}
    is_typed = given is not None and bool(names) and names <= ALL
    kinds = with_integers(names) if is_typed else ALL
    listed = [schema["const"]] if "const" in schema else schema.get("enum")
    texts: frozenset[str] = frozenset()
    if isinstance(listed, list):
        kinds &= with_integers(set(map(kind_of, listed)))
        texts = frozenset(value for value in listed if isinstance(value, str))
    return AllowedTypes(kinds, texts, is_typed and "string" in kinds, not STRING_RULES.isdisjoint(schema))


def with_integers(kinds: set[str]) -> frozenset[str]:
    return frozenset(kinds | {"integer"} if "number" in kinds else kinds)


def all_of(parts: list[AllowedTypes]) -> AllowedTypes:
    return AllowedTypes(
        kinds=ALL.intersection(*(part.kinds for part in parts)),
        texts=frozenset().union(*(part.texts for part in parts)),
        declares_string=any(part.declares_string for part in parts),
        limits_string=any(part.limits_string for part in parts),
    )


def any_of(parts: list[AllowedTypes]) -> AllowedTypes:
    strings = [part for part in parts if "string" in part.kinds]
    return AllowedTypes(
        kinds=frozenset().union(*(part.kinds for part in parts)),
        texts=frozenset().union(*(part.texts for part in strings)),
        declares_string=any(part.declares_string for part in strings),
        limits_string=bool(strings) and all(part.limits_string for part in strings),
    )
