"""A refusal or a failure, in no protocol's shape. Each protocol renders it in its own."""

import contextlib
from collections.abc import Iterator

# Code that a request drives, such as a template, may raise anything on bad input. These errors are never the input's.
SERVER_FAULTS = (MemoryError, OSError, ImportError, SystemError)


class ApiError(Exception):
    def __init__(self, message: str, param: str | None = None, status: int = 400, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param  # The request's field that is at fault.
        self.status = status  # The HTTP status.
        self.code = code  # Lets a program tell apart errors with the same status.
        self.retry_after = 1  # Seconds, after a 429 or a 503.


class ContextOverflow(ApiError):
    """A prompt is too long. Clients match these words and this code. Some would read "8,429" as a 429, so no commas."""

    def __init__(self, tokens: int, limit: int, param: str, flag: str = "--max-context", exact: bool = True) -> None:
        counted = tokens if exact else f"more than {tokens}"
        message = (
            f"This model's maximum context length is {limit} tokens. However, your prompt has {counted} tokens, "
            f"which leaves none for a reply. Shorten it, or raise the server's {flag}."
        )
        super().__init__(message, param, code="context_length_exceeded")
        self.tokens = tokens
        self.limit = limit


class TooManyImages(ApiError):
    """A prompt's images are over a limit on their sum. Like an overflow, this is cured by dropping old turns."""

    def __init__(self, amount: str, limit: str) -> None:
        super().__init__(f"The prompt has {amount}, which is over the limit of {limit}.", "messages")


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
