"""The generation path's errors, usage, finish reasons and tool calls, as OpenAI writes them."""

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.outputs import FinishReason, Usage
from latentserve.cluster.parameters import Json
from latentserve.cluster.text.calls import Call

FINISH_REASONS = {
    FinishReason.STOP: "stop",
    FinishReason.TOOL_CALLS: "tool_calls",
    FinishReason.LENGTH: "length",
    FinishReason.ABORT: "abort",
}
STORED_ERROR_CODES = {400: "invalid_prompt", 429: "rate_limit_exceeded"}


def error_body(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def stored_error(error: ApiError) -> Json:
    """Returns the error as a failed run or response stores it."""
    return {"code": STORED_ERROR_CODES.get(error.status, "server_error"), "message": str(error)}


def finish_reason(reason: FinishReason | None) -> str | None:
    return None if reason is None else FINISH_REASONS[reason]


def run_usage(usage: Usage) -> Json:
    return {"prompt_tokens": usage.prompt, "completion_tokens": usage.generated, "total_tokens": usage.total}


def completion_usage(usage: Usage) -> Json:
    return run_usage(usage) | {
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning,
            "accepted_prediction_tokens": usage.predicted_accepted,
            "rejected_prediction_tokens": usage.predicted - usage.predicted_accepted,
        },
        "cached_tokens": usage.cached,  # Moonshot's name, and then DeepSeek's.
        "prompt_cache_hit_tokens": usage.cached,
        "prompt_cache_miss_tokens": usage.prompt - usage.cached,
    }


def response_usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt,
        "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
        "output_tokens": usage.generated,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning},
        "total_tokens": usage.total,
    }


def tool_call(call: Call) -> Json:
    """Writes a tool call delta. Only the first delta of a call has its ID and name."""
    kind, field = ("custom", "input") if call.custom else ("function", "arguments")
    if not call.id:
        return {kind: {field: call.arguments}}
    return {"id": call.id, "type": kind, kind: {"name": call.name, field: call.arguments}}
