"""Rewrites a schema with only the keywords that llguidance enforces. Keywords not named here are annotations."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from latentserve.cluster.errors import ApiError
from latentserve.cluster.text.departure import check_client
from latentserve.cluster.text.schemas import objects, values
from latentserve.cluster.text.schemas.graph import Graph, Node, children
from latentserve.cluster.text.schemas.intersections import repair_intersection
from latentserve.cluster.text.schemas.references import References, pointer
from latentserve.cluster.text.schemas.values import TYPES, Keywords, Waive

Tags = tuple[str, ...]  # The discriminator properties of the unions that enclose a schema.
MAX_REFERRED = 2 << 20
DEFINITIONS = "#/$defs/"
APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
CONDITIONS = {"if", "dependentSchemas", "dependencies"}
JOINING = (*APPLICATORS, "unevaluatedProperties", "enum", "const", "not")  # Each adds a part to an intersection.
UNENFORCED = ("dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef", "$recursiveRef")


class Rewriter:
    def __init__(self, root: Keywords, param: str, strict: bool) -> None:
        self.root = root
        self.param = param
        self.strict = strict
        self.references = References(root)
        self.graph = Graph()
        self.names: dict[tuple[str, Tags], str] = {}
        self.pending: list[tuple[str, Any, str, Tags]] = []
        self.owner = ""  # The definition that is being written.
        # These nodes can be checked only after all the definitions are written.
        self.exclusive: list[tuple[list[Node], str]] = []
        self.unevaluated: list[tuple[Keywords, Node, str]] = []
        self.intersections: list[tuple[Keywords, str, str, str]] = []

    def rewrite(self) -> Keywords:
        root = self.node(self.root, "#")
        self._write_definitions()
        for branches, where in self.exclusive:
            if not self.graph.are_disjoint(branches):
                self.waive(where, "oneOf")
        for node, rest, where in self.unevaluated:
            objects.close_unevaluated(node, rest, self.graph, functools.partial(self.waive, where))
        for node, owner, where, keyword in self.intersections:
            repair_intersection(node, owner, self.graph, functools.partial(self.waive, where, keyword))
        definitions = {name.removeprefix(DEFINITIONS): node for name, node in self.graph.definitions.items()}
        return {"allOf": [root], "$defs": definitions}

    def _write_definitions(self) -> None:
        size = 0
        for name, schema, where, tags in self.pending:  # The list grows during the loop.
            size += len(json.dumps(schema, ensure_ascii=False))
            if size > MAX_REFERRED:  # Targets may nest, so their total can exceed the schema's size.
                raise ApiError(
                    f"The schema's $refs lead to more than the limit of {MAX_REFERRED >> 20} MiB.", self.param
                )
            self.owner = name
            self.graph.definitions[name] = self.node(schema, where, tags)

    def waive(self, where: str, keyword: str) -> None:
        if self.strict:
            message = f"The schema's {keyword} at {where[:300]} cannot be enforced as it is written."
            raise ApiError(f"{message} Remove it, or set strict to false to leave it to the model.", self.param)

    def node(self, schema: Any, where: str, tags: Tags = ()) -> Node:
        check_client()
        if not isinstance(schema, dict):
            if not isinstance(schema, bool | None):
                self.waive(where, "value")
            return schema is not False
        schema = {keyword: value for keyword, value in schema.items() if value is not None or keyword == "const"}
        own = self._own_parts(schema, where, tags)
        applied = list(self._applied_parts(schema, where, tags))
        first = next((keyword for keyword in schema if keyword in ("properties", *APPLICATORS)), None)
        parts = own + applied if first == "properties" else applied + own  # This orders the properties.
        node = self._all_of([part for part in parts if part not in ({}, True)], schema, where)
        return {"anyOf": [node, {"type": ["null"]}]} if schema.get("nullable") is True else node

    def shared(self, schema: Any, where: str, tags: Tags = ()) -> Node:
        """Returns a `$ref` to the schema, so that it is rewritten only once."""
        if schema is False or (isinstance(schema, dict) and schema.get("not") in ({}, True)):
            return False  # llguidance refuses a definition that nothing fits, even for an optional property.
        if (where, tags) not in self.names:
            self.names[where, tags] = f"{DEFINITIONS}{len(self.names)}"
            self.pending.append((self.names[where, tags], schema, where, tags))
        self.graph.referrers[self.names[where, tags]].add(self.owner)
        return {"$ref": self.names[where, tags]}

    def _all_of(self, parts: list[Node], schema: Keywords, where: str) -> Node:
        if False in parts:
            return False
        has_rest = schema.get("unevaluatedProperties", True) not in ({}, True) and "additionalProperties" not in schema
        if len(parts) < 2 and not has_rest:
            return parts[0] if parts else True
        node = {"allOf": parts}
        if has_rest:
            rest = self.node(schema["unevaluatedProperties"], pointer(where, "unevaluatedProperties"))
            self.unevaluated.append((node, rest, where))
        keyword = next(filter(schema.__contains__, JOINING), "pattern")
        self.intersections.append((node, self.owner, where, keyword))
        return node

    def _own_parts(self, schema: Keywords, where: str, tags: Tags) -> list[Node]:
        waive = functools.partial(self.waive, where)
        for keyword in UNENFORCED:
            if schema.get(keyword):
                waive(keyword)
        if "if" in schema and ("then" in schema or "else" in schema):
            waive("if")
        own = values.types(schema, waive)
        kinds = own.get("type", TYPES)
        more = list(values.constants(schema, waive))
        if "string" in kinds:
            own |= values.counts(schema, "Length", waive)
            more += values.strings(schema, waive)
        if "number" in kinds or "integer" in kinds:
            own |= values.numbers(schema, waive, self.strict)
        if "array" in kinds:
            own |= self._array_keywords(schema, where, waive)
        if "object" in kinds:
            own |= self._object_keywords(schema, where, tags, waive)
        if more and not children(own):
            own |= more.pop(0)
        return [own, *more, values.negation(schema.get("not", False), waive)]

    def _object_keywords(self, schema: Keywords, where: str, tags: Tags, waive: Waive) -> Keywords:
        own: Keywords = {}
        for keyword in ("properties", "patternProperties"):
            if not isinstance(schema.get(keyword, {}), dict):
                waive(keyword)
            elif schema.get(keyword):
                own[keyword] = {
                    key: self.node(each, pointer(where, keyword, key)) for key, each in schema[keyword].items()
                }
        # Pydantic leaves a tag with a default out of `required`, and yet cannot pick the branch without it.
        declared_tags = [tag for tag in tags if tag in own.get("properties", {})]
        if required := objects.required_names(schema, waive) + declared_tags:
            own["required"] = list(dict.fromkeys(required))
        if "additionalProperties" in schema:
            write = self.shared if "propertyNames" in schema else self.node  # It may be repeated for each name.
            own["additionalProperties"] = write(schema["additionalProperties"], pointer(where, "additionalProperties"))
        elif schema.get("unevaluatedProperties") in ({}, True) or not CONDITIONS.isdisjoint(schema):
            own["additionalProperties"] = True  # An enclosing `unevaluatedProperties` must not forbid what these allow.
        if "patternProperties" in own:
            objects.rewrite_pattern_properties(own, waive, self.strict)
        if "propertyNames" in schema:
            names = schema["propertyNames"]
            if isinstance(names, dict) and "$ref" in names:
                names, _ = self.references.find(names["$ref"], where) or (names, where)
            if self.graph.is_over_budget():
                waive("propertyNames")
            else:
                self.graph.steps += len(str(names))  # Many objects may refer to one long list.
                objects.restrict_names(own, names, lambda _: waive("propertyNames"))
        return own | objects.property_counts(schema, own, waive)

    def _array_keywords(self, schema: Keywords, where: str, waive: Waive) -> Keywords:
        own = values.counts(schema, "Items", waive)
        is_old_tuple = isinstance(schema.get("items"), list)
        first, rest = ("items", "additionalItems") if is_old_tuple else ("prefixItems", "items")
        if rest not in schema and schema.get("unevaluatedItems", True) not in ({}, True):
            if any(keyword in schema for keyword in (*APPLICATORS, "contains", "if")):
                waive("unevaluatedItems")
            else:
                rest = "unevaluatedItems"
        if prefix := self._nodes(schema, first, where):
            own["prefixItems"] = prefix
        if rest in schema:
            own["items"] = self.node(schema[rest], pointer(where, rest))
        if schema.get("uniqueItems") and own.get("maxItems", 2) > 1:
            waive("uniqueItems")
        if "contains" in schema:
            waive("contains")
        return own

    def _applied_parts(self, schema: Keywords, where: str, tags: Tags) -> Iterator[Node]:
        match schema.get("discriminator"):
            case {"propertyName": str(tag)} if tag not in tags:
                tags = (*tags[-1:], tag)  # More tags would multiply the copies of each definition.
        for keyword in filter(APPLICATORS.__contains__, schema):
            if keyword == "$ref":
                if target := self.references.find(schema[keyword], where):
                    yield self.shared(target[0], target[1], tags)
                else:
                    self.waive(where, keyword)
            elif keyword == "allOf":
                yield from self._nodes(schema, keyword, where, tags)
            elif branches := self._nodes(schema, keyword, where, tags):
                if keyword == "oneOf" and self.strict:
                    self.exclusive.append((self._with_siblings(schema, branches), where))
                yield {"anyOf": branches}

    def _with_siblings(self, schema: Keywords, branches: list[Node]) -> list[Node]:
        """Adds the `type` and `required` beside a union to its branches, since they may make them disjoint."""
        if schema.get("type") != "object":
            return branches
        required = schema["required"] if isinstance(schema.get("required"), list) else []
        return [
            branch | {"type": ["object"], "required": [*required, *branch.get("required", [])]}
            if isinstance(branch, dict) and "properties" in branch
            else branch
            for branch in branches
        ]

    def _nodes(self, schema: Keywords, keyword: str, where: str, tags: Tags = ()) -> list[Node]:
        listed = schema.get(keyword, [])
        if not isinstance(listed, list):
            self.waive(where, keyword)
            return []
        return [self.node(each, pointer(where, keyword, index), tags) for index, each in enumerate(listed)]
