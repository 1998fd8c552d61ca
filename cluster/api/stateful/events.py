"""The named events of a run or a response, on their way to its client."""

from collections.abc import AsyncGenerator

from latentserve.cluster.api.transport import KEEP_ALIVE, EventStream, event
from latentserve.cluster.ingress.context import RequestContext
from latentserve.cluster.ingress.reply import KEEP_ALIVE_SECONDS
from latentserve.cluster.parameters import Json
from latentserve.cluster.store.records import public_fields
from latentserve.workers.protocol.tasks import Mailbox


def named_event(name: str, data: Json) -> str:
    return f"event: {name}\n{event(public_fields(data))}"


class EventQueue:
    """Queues events for a client. Generation never waits for the client, and may continue after it disconnects."""

    def __init__(self, wanted: bool) -> None:
        self.wanted = wanted
        self.ended = False
        self.mailbox: Mailbox[str] = Mailbox()

    def emit(self, name: str, data: Json) -> None:
        if self.wanted:
            self.send([named_event(name, data)])

    def send(self, events: list[str]) -> None:
        if self.wanted and events:
            self.mailbox.put(events)

    def end(self, last: str = "") -> None:
        self.ended = True
        self.mailbox.put([last])

    def stream(self, context: RequestContext) -> EventStream:
        context.cleanup.callback(self._stop_queueing)
        return EventStream(self._read())

    async def _read(self) -> AsyncGenerator[str]:
        while self.mailbox.items or not self.ended:
            events = await self.mailbox.take(KEEP_ALIVE_SECONDS)
            yield "".join(events) or KEEP_ALIVE

    def _stop_queueing(self) -> None:
        self.wanted = False
