"""The docs name code that exists."""

import ast
import re

import pytest
from paths import ROOT

STEPS = re.findall(r"^\| \d+ \| `([\w.]+)` \| `([\w/.]+)` \|", (ROOT / "docs" / "architecture.md").read_text(), re.M)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]


def functions_in(path):
    names = set()
    for node in ast.parse(path.read_text()).body:
        if isinstance(node, ast.ClassDef):
            names |= {f"{node.name}.{member.name}" for member in node.body if hasattr(member, "name")}
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            names.add(node.name)
    return names


def test_every_function_on_a_requests_path_is_where_the_architecture_says():
    assert len(STEPS) >= 12
    assert [name for name, path in STEPS if name not in functions_in(ROOT / path)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_path_in_the_docs_exists(page):
    paths = re.findall(r"`((?:cluster|workers|kernels|tests|deploy|benchmarks)/[\w/.]*)`", page.read_text())
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_every_name_in_the_contributing_guide_is_in_the_code():
    folders = ["cluster", "workers", "kernels", "tests/support"]
    words = {
        word
        for each in folders
        for path in (ROOT / each).rglob("*.py")
        for word in re.findall(r"\w+", path.read_text())
    }
    names = re.findall(r"`([A-Za-z_]+(?:\.(?!py|toml)\w+)?)`", (ROOT / "CONTRIBUTING.md").read_text())
    assert len(names) > 15 and [name for name in names if not set(name.split(".")) <= words] == []
