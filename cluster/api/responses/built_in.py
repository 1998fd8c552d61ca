"""OpenAI's own tools that the client runs. The model sees each as a strict function of the same name."""

from typing import NamedTuple

from latentserve.cluster.parameters import Json

STRING = {"type": "string"}
STRINGS = {"type": "array", "items": STRING}
INTEGER = {"type": "integer"}


class BuiltIn(NamedTuple):
    description: str
    parameters: Json
    field: str  # The field of the call's item that holds the arguments.
    defaults: Json


def object_schema(required: Json, **optional: Json) -> Json:
    properties = required | optional
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


BUILT_IN = {
    "shell": BuiltIn(
        "Runs shell commands in order, and returns the output and the exit code of each.",
        object_schema({"commands": STRINGS}, timeout_ms=INTEGER, max_output_length=INTEGER),
        "action",
        {},
    ),
    "local_shell": BuiltIn(
        "Runs one program, given as its name and its arguments, and returns its output.",
        object_schema({"command": STRINGS}, working_directory=STRING, timeout_ms=INTEGER),
        "action",
        {"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "Creates, updates or deletes one file. To create, begin every line of the diff with +. To update, begin each "
        "hunk with a line @@, and each of its lines with a space to keep it, - to remove it or + to add it.",
        object_schema(
            {"type": {"enum": ["create_file", "update_file", "delete_file"]}, "path": STRING, "diff": STRING}
        ),
        "operation",
        {},
    ),
}
