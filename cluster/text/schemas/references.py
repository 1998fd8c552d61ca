"""Resolves the `$ref`s inside one schema. Nothing is fetched."""

import functools
from typing import Any
from urllib.parse import unquote

Place = tuple[Any, str]  # A schema, and its JSON pointer.
DATA = ("const", "enum", "default", "examples")
NAMED = ("properties", "patternProperties", "$defs", "definitions")


def pointer(where: str, *keys: str | int) -> str:
    return "/".join([where, *(str(key).replace("~", "~0").replace("/", "~1") for key in keys)])


class References:
    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root

    def find(self, reference: Any, where: str) -> Place | None:
        """`where` points to the reference. A pointer is relative to the nearest enclosing schema with an `$id`."""
        if not isinstance(reference, str):
            return None
        document, _, fragment = reference.partition("#")
        if fragment and not fragment.startswith("/"):
            return self.named.get(f"#{fragment}")
        if document:
            start = self.named.get(document)
            return start and descend(start, unquote(fragment))
        for start in reversed(self._resources_around(where)):
            if found := descend(start, unquote(fragment)) or descend(start, fragment):
                return found
        return None

    def _resources_around(self, where: str) -> list[Place]:
        place: Place = (self.root, "#")
        resources = [place]
        for key in where.split("/")[1:]:
            place = descend(place, f"/{key}") or place
            if isinstance(place[0], dict) and isinstance(place[0].get("$id"), str) and place[0]["$id"][:1] != "#":
                resources.append(place)
        return resources

    @functools.cached_property
    def named(self) -> dict[str, Place]:
        named: dict[str, Place] = {}
        pending: list[Place] = [(self.root, "#")]
        for schema, where in pending:
            if isinstance(schema, list):
                pending += [(each, pointer(where, index)) for index, each in enumerate(schema)]
            elif isinstance(schema, dict):
                for keyword, value in schema.items():
                    if keyword in ("$id", "id", "$anchor") and isinstance(value, str):
                        names = [f"#{value}"] if keyword == "$anchor" else [value, value.rpartition("/")[2]]
                        named |= {name.removesuffix("#"): (schema, where) for name in names}
                    elif keyword in NAMED and isinstance(value, dict):
                        pending += [(each, pointer(where, keyword, name)) for name, each in value.items()]
                    elif keyword not in DATA and isinstance(value, dict | list):
                        pending.append((value, pointer(where, keyword)))
        return named


def descend(start: Place, path: str) -> Place | None:
    schema, where = start
    for step in path.split("/")[1:]:
        key = step.replace("~1", "/").replace("~0", "~")
        try:
            schema = schema[int(key) if isinstance(schema, list) else key]
        except (LookupError, TypeError, ValueError):
            return None
    return schema, where + path
