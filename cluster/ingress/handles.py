"""The names of edited caches. A handle says how many tokens were edited, so nothing else has to remember that."""

import re
import secrets

from latentserve.workers.protocol.messages import Scope

FORM = re.compile(r"kv1\.([1-9][0-9]{0,8})\.[0-9a-f]{32}")


def new_handle(length: int) -> str:
    return f"kv1.{length}.{secrets.token_hex(16)}"


def edited_tokens(salt: str) -> int:
    """Returns the number of edited tokens that a handle names, or 0 for any other salt."""
    handle = FORM.fullmatch(salt)
    return int(handle[1]) if handle else 0


def scope_of(salt: str, tenant: str) -> Scope:
    """Returns a cache scope. A named key's salts begin with its name and a NUL, so no key can forge another's."""
    own = f"{tenant}\0{salt}" if tenant or "\0" in salt else salt
    return Scope(own, edited_tokens(salt))
