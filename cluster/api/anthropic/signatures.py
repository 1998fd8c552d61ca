"""A thinking block's signature. A hidden block's signature holds its text, so the model can read it in history."""

import base64
import hashlib

PREFIX = base64.b64encode(b"latentserve/").decode()  # Twelve bytes need no padding.


def sign(thinking: str, hidden: bool) -> str:
    """Returns a block's signature. Nothing verifies it, but clients drop a block that has none."""
    if hidden:
        return PREFIX + base64.b64encode(thinking.encode()).decode()
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


def hidden_text(signature: str) -> str:
    """Returns the thinking that a signature holds, or "" for another provider's signature or a damaged one."""
    if not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX)).decode()
    except ValueError:
        return ""
