"""Reading a YAML file as people write one: the settings, or the keys."""

import re
from pathlib import Path
from typing import Any

import yaml

from latentserve.workers.protocol.startup import StartupError

KEY_FROM_A_PAGE = re.compile(r"[\w-]+:\xa0")


def field_name(key: object) -> str:
    return str(key).strip().lower().removeprefix("--").replace("-", "_")


class TextLoader(yaml.SafeLoader):
    """Values stay text, for each setting to judge. YAML would read the key 0123 as the number 83."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [rule for rule in rules if rule[0].endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def fetch_plain(self) -> None:
        """Text from a web page may have no-break spaces after its keys, where YAML knows only plain ones."""
        if self.allow_simple_key and (key := KEY_FROM_A_PAGE.match(self.buffer, self.pointer)):
            self.buffer = f"{self.buffer[: key.end() - 1]} {self.buffer[key.end() :]}"
        super().fetch_plain()

    def fetch_alias(self) -> None:
        """A star with no name after it is text, as in `allowed-origins: *`."""
        if self.peek(1) in "\0 \t\r\n,]":
            self.fetch_plain()
        else:
            super().fetch_alias()

    def compose_mapping_node(self, anchor: Any) -> Any:
        """Before any `<<` is merged, since an entry may override what that brings."""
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
    """Not the error's own text, which quotes the line, key and all."""
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        names_a_value = str(error.problem).startswith(("found undefined alias", "could not determine a constructor"))
        problem = "a value that begins with * or ! must be in quotes" if names_a_value else error.problem
        return f" at line {error.problem_mark.line + 1}: {problem}"
    return f": {getattr(error, 'reason', 'it cannot be read')}"
