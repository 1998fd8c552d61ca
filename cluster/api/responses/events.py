"""A response's numbered events."""

from typing import Any

from latentserve.cluster.api.render import openai as render
from latentserve.cluster.api.stateful.events import named_event
from latentserve.cluster.errors import ApiError
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.journal import Entry
from latentserve.cluster.store.records import public_fields


class EventLog:
    def __init__(self, name: str, wanted: bool) -> None:
        self.name = name  # The response's ID.
        self.wanted = wanted  # False if nothing will stream or store the events.
        self.sequence_number = 0  # The number of the next event.
        self.unsent: list[Entry] = []

    def announce(self, status: str, response: Json) -> None:
        if self.wanted:
            self._add(status_event(status, response, self.sequence_number))

    def emit(self, name: str, /, **fields: Any) -> None:
        if self.wanted:
            self._add(numbered_event(name, self.sequence_number, fields))

    def take(self) -> list[Entry]:
        events = self.unsent
        self.unsent = []
        return events

    def _add(self, text: str) -> None:
        self.unsent.append(Entry(self.name, self.sequence_number, text))
        self.sequence_number += 1


def numbered_event(name: str, number: int, fields: Json) -> str:
    return named_event(name, {"type": name, "sequence_number": number, **fields})


def status_event(status: str, response: Json, number: int) -> str:
    name = "incomplete" if status == "cancelled" else status  # The API has no event for a cancel.
    return numbered_event(f"response.{name}", number, {"response": public_fields(response)})


def error_fields(error: ApiError) -> Json:
    return render.error_body(error) | {"message": str(error), "code": error.code, "param": None}


def unnumbered_error(error: ApiError) -> str:
    """Returns an error event that ends one stream of a background response. A successor uses the next number."""
    return named_event("error", {"type": "error", **error_fields(error)})
