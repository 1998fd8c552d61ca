"""A refusal or a failure, in no protocol's shape. Each protocol renders it in its own."""

import contextlib
from collections.abc import Iterator

# Code that a request drives, such as a template, may raise anything at bad input. These never come from the input.
SERVER_FAULTS = (MemoryError, OSError, ImportError, SystemError)


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # The request's field that is at fault.
        self.status = status  # HTTP's.
        self.code = code  # For a program to tell errors of one status apart.
        self.retry_after = 1  # Seconds, after a 429 or a 503.


class ContextOverflow(ApiError):
    """Clients shorten a conversation when they see these words and this code. To some, "8,429" would be a 429."""

    def __init__(self, tokens: int, limit: int, param: str, flag: str = "--max-context", exact: bool = True) -> None:
        counted = tokens if exact else f"more than {tokens}"
        message = (
            f"This model's maximum context length is {limit} tokens. However, your prompt has {counted} tokens, "
            f"which leaves none for a reply. Shorten it, or raise the server's {flag}."
        )
        super().__init__(message, param, code="context_length_exceeded")
        self.tokens = tokens
        self.limit = limit


@contextlib.contextmanager
def naming_prompt(index: int, count: int) -> Iterator[None]:
    """Make a refusal say which of several prompts is at fault."""
    try:
        yield
    except ApiError as error:
        if count > 1:
            error.args = (f"Prompt {index + 1} of {count}: {error}",)
            error.param = f"{error.param}.{index}"
        raise
