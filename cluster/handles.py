"""The names of edited caches. A handle says how many tokens were edited, so nothing else has to remember that."""

import re
import secrets

FORM = re.compile(r"kv1\.([1-9][0-9]{0,8})\.[0-9a-f]{32}")


def new_handle(length: int) -> str:
    return f"kv1.{length}.{secrets.token_hex(16)}"


def edited_length(salt: str) -> int:
    """0 for a salt that is no handle."""
    return int(found[1]) if (found := FORM.fullmatch(salt)) else 0
