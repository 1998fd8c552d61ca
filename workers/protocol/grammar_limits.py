"""The limits on a grammar's cost, which are the same when the ingress checks it and when rank 0 enforces it."""

from typing import Any

# Each optional property that may come next takes four items of a row.
PARSER_LIMITS: dict[str, Any] = {"max_items_in_row": 20_000, "step_max_items": 500_000, "verbose_errors": False}
# These words in llguidance's messages distinguish a grammar that is too complex from one that is wrong.
EXHAUSTED = ("too many", "too big", "too large", "too complex", "fuel", "current row has")


def new_matcher(tokens: Any, grammar: str) -> Any:
    """Compile a grammar. llguidance releases the GIL meanwhile."""
    import llguidance

    matcher = llguidance.LLMatcher(tokens, grammar, log_level=0, limits=llguidance.LLParserLimits(**PARSER_LIMITS))
    matcher.compute_bitmask()  # Some faults show only here, and copies of the matcher reuse this work.
    return matcher


def explain(error: str) -> str:
    """Turn one of llguidance's errors into a line for a client."""
    if any(words in error.partition("\n")[0].lower() for words in EXHAUSTED):
        return too_complex("it has more alternatives or states than the limit of the parser")
    return " ".join(error.split())[:500]


def too_complex(reason: str) -> str:
    return f"it is too complex: {reason}. Use fewer alternatives, optional properties or counted repeats."


def prompt_name(batch: str, index: int) -> str:
    """Return the `Key.request` for one of a client's prompts. The prompts of a batch share one grammar budget."""
    return f"{batch}.{index}"


def batch_of(name: str) -> str:
    return name.partition(".")[0]
