"""The examples of docs/clients.md, so that the tests run what users copy."""

import re

from paths import ROOT

PAGE = (ROOT / "docs" / "clients.md").read_text()


def example(heading, server):
    """The first block of code under that heading, pointed at the server."""
    [_, section] = PAGE.split(f"\n### {heading}\n")
    code = re.search(r"^```\w+\n(.*?)^```", section, re.MULTILINE | re.DOTALL)[1]
    code = code.replace("http://127.0.0.1:8000", server.url).replace("latentserve-demo", server.model)
    return re.sub(r"\bKEY\b", server.key or "none", code)
