"""A thinking block's signature. That of a hidden block holds its text, so the model reads it again in history."""

import base64
import hashlib

PREFIX = base64.b64encode(b"latentserve/").decode()  # Twelve bytes need no padding.


def sign(thinking: str, hidden: bool) -> str:
    """Nothing verifies it, but clients drop a block that has none."""
    if hidden:
        return PREFIX + base64.b64encode(thinking.encode()).decode()
    return base64.b64encode(hashlib.sha256(thinking.encode()).digest()).decode()


def hidden_text(signature: str) -> str:
    """Empty for another provider's signature, or a damaged one."""
    if not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX)).decode()
    except ValueError:
        return ""
