"""The generation path's errors, usage and finish reasons, and the model, as Anthropic writes them."""

import mimetypes
import secrets
from collections.abc import Collection
from datetime import UTC, datetime

from starlette.requests import HTTPConnection

from latentserve.cluster.errors import ApiError, ContextOverflow
from latentserve.cluster.ingress.outputs import Delta, FinishReason, Usage
from latentserve.cluster.parameters import Json

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def is_for_anthropic(request: HTTPConnection) -> bool:
    """Whether the request uses Anthropic's protocol. On a route that both have, only a header differs."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    is_shared = path.startswith(("/v1/models", "/v1/files"))
    return path.startswith("/v1/messages") or (is_shared and "anthropic-version" in request.headers)


def is_stand_in(name: str | None, served: Collection[str]) -> bool:
    """Whether the name is a Claude model that is not served. Claude Code asks for those, and gets the first model."""
    return (name or "").lower().startswith("claude") and name not in served


def request_id(request: HTTPConnection) -> str:
    """Returns the request's ID, which matches the log's whenever Serve's proxy is in front."""
    return request.headers.get("x-request-id") or f"req_{secrets.token_hex(12)}"


def error_status(error: ApiError) -> int:
    return 529 if error.status == 503 else error.status


def error_body(error: ApiError, request_id: str) -> Json:
    kind = ERROR_TYPES.get(error.status, "api_error" if error.status >= 500 else "invalid_request_error")
    message = str(error)
    if isinstance(error, ContextOverflow):  # Claude Code shortens its history when it reads these words.
        maximum = min(error.limit, error.tokens - 1)  # A prompt that fills the context is refused too.
        message = f"prompt is too long: {error.tokens} tokens > {maximum} maximum"
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": request_id}


def usage(usage: Usage) -> Json:
    """The three kinds of input add up to the prompt. Every prompt is cached at no cost, so none counts as written."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.generated,
        "output_tokens_details": {"thinking_tokens": usage.reasoning},
    }


def stop(last: Delta, has_max_tokens: bool) -> Json:
    """`has_max_tokens` is whether the reply is as long as it was allowed to be."""
    if last.stop_string is not None:
        reason = "stop_sequence"
    elif last.finish is FinishReason.ABORT:
        reason = "max_tokens"
    elif last.finish is FinishReason.LENGTH:
        reason = "max_tokens" if has_max_tokens else "model_context_window_exceeded"
    else:
        reason = "tool_use" if last.finish is FinishReason.TOOL_CALLS else "end_turn"
    return {"stop_reason": reason, "stop_sequence": last.stop_string}


def model_card(card: Json, max_output_tokens: int | None, takes_images: bool) -> Json:
    """Adds Anthropic's fields to OpenAI's model card."""
    context = card["max_model_len"]
    return card | {
        "type": "model",
        "display_name": card["id"],
        "created_at": as_date(card["created"]),
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": min(context, max_output_tokens or context),
        "capabilities": capabilities(takes_images),
    }


def capabilities(takes_images: bool) -> Json:
    """Says which features a request may use. Anthropic's clients expect every key."""

    def supported(names: str, is_supported: bool = True) -> Json:
        return {name: {"supported": is_supported} for name in names.split()}

    edits = supported("clear_thinking_20251015 clear_tool_uses_20250919") | supported("compact_20260112", False)
    return {
        **supported("image_input", takes_images),
        **supported("structured_outputs"),
        **supported("async_tools batch citations code_execution pdf_input", False),
        "context_management": {"supported": True} | edits,
        "effort": {"supported": True} | supported("low medium high xhigh max"),
        "server_tools": {"supported": False} | supported("code_execution web_search", False),
        "thinking": {"supported": True, "types": supported("adaptive between_tools disabled enabled")},
    }


def file_metadata(file: Json) -> Json:
    return {
        "id": file["id"],
        "type": "file",
        "filename": file["filename"],
        "mime_type": mimetypes.guess_type(file["filename"])[0] or "application/octet-stream",
        "size_bytes": file["bytes"],
        "created_at": as_date(file["created_at"]),
        "expires_at": file["expires_at"] and as_date(file["expires_at"]),
        "downloadable": True,
    }


def as_date(seconds: int) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()
