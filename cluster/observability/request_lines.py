"""One line for each HTTP request, and one for generation that has outlived its request or never had one."""

import json
import logging
from typing import Any
from urllib.parse import quote

from latentserve.cluster.observability.records import CLIENT_LEFT, Failure, Generation, RequestRecord

MAX_ID = 128  # Characters. A client may choose its request's ID.
MAX_PATH = 200
log = logging.getLogger("latentserve.requests")


def log_request(record: RequestRecord, is_probe: bool) -> None:
    level = level_of(record.failure, record.status, is_probe)
    if not log.isEnabledFor(level):
        return
    fields = {
        "event": "request",
        "id": record.id[:MAX_ID],
        "trace_id": record.trace_id,
        "method": record.method,
        "route": record.route,
        "status": record.status,
        "duration_ms": milliseconds(record.seconds or 0),
        "key": record.key,
        "model": record.model,
    }
    if record.status == 404 and not record.route:  # The path is the only clue to what the client wanted.
        fields["path"] = quote(record.path[:MAX_PATH], errors="replace")
    place = record.route or fields.get("path", "(no route)")
    summary = f"{record.method} {place} {record.status} in {fields['duration_ms']} ms"
    write(level, summary, fields, record.failure, record.generation)


def report_generation(generation: Generation, request_id: str, key: str, record: RequestRecord | None) -> None:
    """Logs a generation: in its HTTP request's line if that is not written yet, or else in a line of its own."""
    if record and record.seconds is None and not record.generation:
        record.generation = generation
        return
    if record and record.trace_later:
        record.trace_later(generation)
    log_generation(request_id, key, record.trace_id if record else "", generation)


def report_failure(failure: Failure, request_id: str, key: str, model: str, record: RequestRecord | None) -> None:
    """Logs a run's or response's failure outside the engine, in its HTTP request's line if that is still to come."""
    if record and record.seconds is None:
        record.fail(failure)
        return
    fields = {
        "event": "failure",
        "id": request_id[:MAX_ID],
        "trace_id": record.trace_id if record else "",
        "key": key,
        "model": model,
    }
    write(level_of(failure, status=0, is_probe=False), "outside the engine", fields, failure, None)


def log_generation(request_id: str, key: str, trace_id: str, generation: Generation) -> None:
    fields = {
        "event": "generation",
        "id": request_id[:MAX_ID],
        "trace_id": trace_id,
        "duration_ms": milliseconds(generation.whole),
        "key": key,
    }
    level = logging.WARNING if generation.failure else logging.INFO
    if log.isEnabledFor(level):
        write(level, f"in {fields['duration_ms']} ms", fields, generation.failure, generation)


def level_of(failure: Failure | None, status: int, is_probe: bool) -> int:
    if failure in (None, CLIENT_LEFT):
        return logging.DEBUG if is_probe else logging.INFO
    return logging.ERROR if status == 500 or (failure and failure.reason == "internal_error") else logging.WARNING


def write(
    level: int, summary: str, fields: dict[str, Any], failure: Failure | None, generation: Generation | None
) -> None:
    if generation:
        fields |= fields_of(generation)
    parts = [f"{fields['event']} {json.dumps(fields['id'])} {summary}"]
    parts += [f"{name} {fields[name]}" for name in ("key", "model", "group", "trace_id") if fields.get(name)]
    if failure:
        fields |= {"reason": failure.reason, "detail": failure.detail}
        parts.append(f"reason {failure.reason} ({failure.detail})" if failure.detail else f"reason {failure.reason}")
    if generation:
        parts.append(timings_of(generation))
    known = {name: value for name, value in fields.items() if value != ""}
    log.log(level, "%s", ", ".join(parts), extra={"fields": known})


def fields_of(generation: Generation) -> dict[str, Any]:
    return {
        "model": generation.model,
        "group": "+".join(generation.groups),
        "outcome": generation.outcome,
        "finish_reasons": sorted(set(generation.finish_reasons)),
        "tokenise_ms": milliseconds(generation.tokenise),
        "queue_ms": milliseconds(generation.queue),
        "prefill_ms": milliseconds(generation.prefill),
        "decode_ms": milliseconds(generation.decode),
        "prompt_tokens": generation.prompt_tokens,
        "cached_tokens": generation.cached_tokens,
        "generated_tokens": generation.generated_tokens,
        "drafted_tokens": generation.drafted_tokens,
        "accepted_tokens": generation.accepted_tokens,
    }


def timings_of(done: Generation) -> str:
    prefill_rate = rate(done.prompt_tokens - done.cached_tokens, done.prefill)
    decode_rate = rate(done.generated_tokens - len(done.finish_reasons), done.decode)  # Prefill gives the first token.
    return (
        f"{done.outcome}: tokenise {milliseconds(done.tokenise)} ms, queue {milliseconds(done.queue)} ms, "
        f"prefill {milliseconds(done.prefill)} ms "
        f"({done.prompt_tokens} tokens, {done.cached_tokens} cached, {prefill_rate:.1f} tokens/s), "
        f"decode {milliseconds(done.decode)} ms ({done.generated_tokens} tokens, {decode_rate:.1f} tokens/s), "
        f"drafted_tokens {done.drafted_tokens}, accepted_tokens {done.accepted_tokens}"
    )


def rate(tokens: int, seconds: float) -> float:
    return max(0, tokens) / seconds if seconds else 0


def milliseconds(seconds: float) -> float:
    return round(1e3 * seconds, 1)
