"""How a run's stored state changes. Each function is part of a transaction that has locked the thread."""

import time
from typing import Any, NamedTuple

from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.stateful.failures import LOST
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import Records

TOOL_SECONDS = 600  # How long a run waits for tool outputs.
USAGE_FIELDS = ("prompt_tokens", "completion_tokens", "total_tokens")
# Why a message is incomplete, by the status of its run.
INCOMPLETE_REASONS = {
    "incomplete": "max_tokens",
    "cancelled": "run_cancelled",
    "failed": "run_failed",
    "expired": "run_expired",
}


class Event(NamedTuple):
    name: str
    body: Json


Events = list[Event]


def require_idle(records: Records, thread: str) -> None:
    records.get("thread", thread)
    if lease := records.leases.on(thread):
        raise ApiError(f"Thread {thread} already has an active run {lease.id}; wait for it, or cancel it.")


def require_action(records: Records, run: Json, calls: list[Json]) -> Events:
    """The run waits for the outputs of `calls`, under a lease that no one owns."""
    if records.leases.on(run["thread_id"]).cancelled:
        return conclude(records, run, "cancelled")
    records.leases.grant(run["thread_id"], "run", run["id"], owner="", seconds=TOOL_SECONDS)
    action = {"type": "submit_tool_outputs", "submit_tool_outputs": {"tool_calls": calls}}
    expiry = int(time.time()) + TOOL_SECONDS
    run = set_status(records, "run", run, "requires_action", required_action=action, expires_at=expiry)
    return [status_event(run)]


def take_outputs(records: Records, run: Json, outputs: list[tuple[str, str]]) -> Events:
    """Each of `outputs` is a call's ID and its output. The run is queued again."""
    if run["status"] != "requires_action":
        raise ApiError(f"A run that is {run['status']} takes no tool outputs.")
    step = next(records.newest_first("step", run["thread_id"], run["id"]))
    calls = step["step_details"]["tool_calls"]
    wanted = sorted(call["id"] for call in calls)
    if sorted(call_id for call_id, _ in outputs) != wanted:
        raise ApiError(f"Give one output for each of the calls {wanted}.", "tool_outputs")
    by_call = dict(outputs)
    for call in calls:
        call["function"]["output"] = by_call[call["id"]]
    records.patch("step", step["id"], run["thread_id"], step_details=step["step_details"])
    events = close_message_and_step(records, run, "completed")
    run = set_status(records, "run", run, "queued", required_action=None, expires_at=None)
    return [*events, status_event(run)]


def cancel(records: Records, run: Json) -> Json:
    if run["status"] == "requires_action":
        return conclude(records, run, "cancelled")[-1].body
    if run["status"] not in ("queued", "in_progress", "cancelling"):
        raise ApiError(f"A run that is {run['status']} cannot be cancelled.")
    records.leases.cancel(run["id"])
    return set_status(records, "run", run, "cancelling")


def abandon_run(records: Records, lease: Any) -> None:
    run = records.get("run", lease.id, lease.scope)
    if lease.owner:
        conclude(records, run, "failed", render.stored_error(LOST))
    else:
        conclude(records, run, "expired")


def conclude(records: Records, run: Json, status: str, error: Json | None = None, reason: str | None = None) -> Events:
    """End the run and free its thread. A cancel that came first wins over `status`."""
    events = []
    stored = records.get("run", run["id"], run["thread_id"])
    if stored["status"] == "cancelling":
        events.append(status_event(stored))
        status = "cancelled"
        error = None
    events += close_message_and_step(records, run, status, error)
    records.leases.release(run["thread_id"])
    ending = {
        "last_error": error,
        "incomplete_details": {"reason": reason} if status == "incomplete" else None,
        "required_action": None,
        "usage": usage_so_far(records, run),
    }
    run = set_status(records, "run", run, status, **ending)
    return [*events, status_event(run)]


def close_message_and_step(records: Records, run: Json, run_status: str, error: Json | None = None) -> Events:
    """Closes the run's open message and step, with the statuses that follow from `run_status`."""
    closed = []
    for message in records.newest_first("message", run["thread_id"], run["id"]):
        if message["status"] == "in_progress":
            closed.append(close_message(records, message, run_status))
    for step in records.newest_first("step", run["thread_id"], run["id"]):
        if step["status"] == "in_progress":
            closed.append(close_step(records, step, run_status, error))
    return [status_event(body) for body in closed]


def close_message(records: Records, message: Json, run_status: str) -> Json:
    if reason := INCOMPLETE_REASONS.get(run_status):
        return set_status(records, "message", message, "incomplete", incomplete_details={"reason": reason})
    return set_status(records, "message", message, "completed", incomplete_details=None)


def close_step(records: Records, step: Json, run_status: str, error: Json | None) -> Json:
    status = run_status
    if run_status == "incomplete":  # A step has no such status.
        status = "cancelled" if step["type"] == "tool_calls" else "completed"
    last_error = error | {"code": "server_error"} if error else None
    return set_status(records, "step", step, status, usage=step.get("_usage"), last_error=last_error)


def usage_so_far(records: Records, run: Json) -> Json:
    steps = records.newest_first("step", run["thread_id"], run["id"])
    usages = [step["_usage"] for step in steps if "_usage" in step]
    return {name: sum(usage[name] for usage in usages) for name in USAGE_FIELDS}


def set_status(records: Records, kind: str, body: Json, status: str, **changes: Any) -> Json:
    """Sets the status on the stored object rather than on `body`, since a client may have changed its metadata."""
    timestamp = f"{status}_at"
    if status in ("completed", "cancelled", "failed") or timestamp in body:
        changes[timestamp] = int(time.time())
    return records.patch(kind, body["id"], body["thread_id"], status=status, **changes)


def status_event(body: Json) -> Event:
    return Event(f"{body['object']}.{body['status']}", body)


def creation_events(body: Json) -> Events:
    return [Event(f"{body['object']}.created", body), status_event(body)]
