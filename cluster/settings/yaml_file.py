"""Reads the settings file and the key file, which are YAML."""

import re
from pathlib import Path
from typing import Any

import yaml

from latentserve.workers.protocol.startup import StartupError


def field_name(key: object) -> str:
    return str(key).strip().lower().removeprefix("--").replace("-", "_")


class TextLoader(yaml.SafeLoader):
    """Values stay strings, which each setting parses. YAML would read the key 0123 as the number 83."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_scalar_node(self, anchor: Any) -> Any:
        """Text copied from a web page may have a no-break space after a key. YAML would read the line as one string."""
        node = super().compose_scalar_node(anchor)
        if not node.style and re.match(r"[\w-]+:\xa0", node.value):
            raise yaml.MarkedYAMLError(problem="a no-break space follows the key", problem_mark=node.start_mark)
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        """Refuses repeated keys. This runs before `<<` is merged, because an entry may override merged keys."""
        node = super().compose_mapping_node(anchor)
        names = set()
        for key, _ in node.value:
            name = field_name(key.value).replace("_", "-")
            if name in names:
                problem = f"it gives {name!r} twice. Keep one, or begin a list's next entry with `- `"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            names.add(name)
        return node


def read_yaml(path: Path) -> Any:
    try:
        return yaml.load(path.read_bytes(), TextLoader)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from error
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not valid YAML{where(error)}.") from error


def where(error: yaml.YAMLError) -> str:
    """PyYAML's own message is not used, because it quotes the line, which may hold a secret."""
    if not isinstance(error, yaml.MarkedYAMLError) or not error.problem_mark:
        return f": {getattr(error, 'reason', 'it cannot be read')}"
    if error.context_mark and error.context == "while scanning a simple key":
        return f" at line {error.context_mark.line + 1}: a colon and a plain space must follow the key"
    needs_quotes = re.search(
        "undefined alias|scanning an alias|determine a constructor", f"{error.context} {error.problem}"
    )
    problem = "a value that begins with * or ! must be in quotes" if needs_quotes else error.problem
    return f" at line {error.problem_mark.line + 1}: {problem}"
