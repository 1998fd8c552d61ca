"""Enforces the schemas of as many `best_effort` functions as a grammar can, and refuses none of them."""

import collections
import itertools
import json
import re
from collections.abc import Callable, Collection

from latentserve.cluster.api.chat.tools import Custom, Function
from latentserve.cluster.errors import ApiError

Tools = dict[str, Function | Custom]
# Agents bring hundreds of tools, and a grammar is written for each request and compiled for each reply.
MAX_SCHEMA_CHARACTERS = 24 << 10  # Descriptions are not counted, since they cost a grammar nothing.
MAX_ATTEMPTS = 16
DESCRIPTION = re.compile(r'"description": "[^"\\]*(?:\\.[^"\\]*)*"')


def write_best_effort(write: Callable[[Tools], str | None], tools: Tools) -> str | None:
    """Returns a grammar that enforces as many tools as it can. `write` raises for tools that cannot be enforced."""
    optional = {name: tool for name, tool in tools.items() if isinstance(tool, Function) and tool.best_effort}
    if not optional:
        return write(tools)
    chosen = within_budget(optional)
    try:
        return write(tools | held(optional, chosen))
    except ApiError as error:
        if error.status != 400:
            raise
    # A forced call follows its schema even without `strict`, so a tool that is not enforced must lose its schema.
    tools = tools | {name: tool.model_copy(update={"parameters": {}}) for name, tool in optional.items()}
    grammar = write(tools)
    groups = collections.deque(halves(chosen))
    for _ in range(MAX_ATTEMPTS):
        if not groups:
            break
        group = groups.popleft()
        try:
            grammar = write(tools | held(optional, group))
            tools |= held(optional, group)
        except ApiError as error:
            if error.status != 400:
                raise
            groups.extend(halves(group))
    return grammar


def within_budget(tools: dict[str, Function]) -> list[str]:
    """Picks the tools to enforce, smallest schema first, so that one huge schema does not crowd out all the others."""
    sizes = {name: len(DESCRIPTION.sub("", json.dumps(tool.parameters))) for name, tool in tools.items()}
    names = sorted(sizes, key=sizes.__getitem__)
    totals = itertools.accumulate(sizes[name] for name in names)
    return [name for name, total in zip(names, totals, strict=True) if total <= MAX_SCHEMA_CHARACTERS]


def held(tools: dict[str, Function], names: Collection[str]) -> Tools:
    return {name: tools[name].model_copy(update={"strict": True}) for name in names}


def halves(names: list[str]) -> list[list[str]]:
    middle = len(names) // 2
    return [names[:middle], names[middle:]] if middle else []
