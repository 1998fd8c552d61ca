"""What the store holds of responses and conversations. Each function is part of a transaction."""

from typing import Any

from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.responses.events import status_event
from latentserve.cluster.api.stateful.failures import LOST
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.journal import Entry
from latentserve.cluster.store.records import Records, not_found

ACTIVE = ("queued", "in_progress")


def chained_items(records: Records, name: str) -> list[Json]:
    """The items of a response and of those before it, oldest first."""
    last, first, items = records.chain("response", name)
    if last["status"] in ACTIVE:
        raise ApiError(f"The response {name} has not ended yet.", "previous_response_id")
    if first["previous_response_id"]:
        raise not_found("response", first["previous_response_id"])
    if not first["conversation"]:
        return items
    conversation = records.get("conversation", first["conversation"]["id"])
    earlier, _ = records.children("item", conversation["id"], up_to=first["_after"])
    return earlier + items


def require_idle(records: Records, conversation: str) -> None:
    records.get("conversation", conversation)
    if lease := records.leases.on(conversation):
        raise ApiError(f"The response {lease.id} is at work on this conversation.", code="conversation_locked")


def require_unchanged(records: Records, conversation: str, last_number: int) -> None:
    if records.last_number("item", conversation) != last_number:
        raise ApiError("The conversation changed as this began; try again.", status=409, code="conversation_locked")


def abandon_response(records: Records, lease: Any) -> None:
    ending: Json = {"status": "failed", "error": render.stored_error(LOST)}
    if lease.cancelled:
        ending = {"status": "cancelled"}
    try:
        response = records.patch("response", lease.id, **ending)
    except ApiError:  # It was never stored, or has been deleted.
        records.events.erase(lease.id)
        return
    if number := records.events.length(lease.id):
        records.events.add([Entry(lease.id, number, status_event(response["status"], response, number))])


def require_events(records: Records, name: str) -> None:
    records.get("response", name)
    if not records.events.length(name):
        raise ApiError("This response has no stored events; only one with background set can be joined.", "stream")
