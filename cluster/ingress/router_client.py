"""The ingress's client of the router. It holds each request's tokens, and submits them again on a new connection."""

import asyncio
import dataclasses
import logging
import math
import time
from collections import Counter
from dataclasses import dataclass
from typing import Any

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.metrics import RequestMetrics, ingress_metrics
from latentserve.cluster.serve.directory import Directory
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.connection import Connection, ProtocolError, Unreachable, dial
from latentserve.workers.protocol.messages import (
    BACKGROUND,
    HEARTBEAT,
    OTHER_MODEL,
    SHUTTING_DOWN,
    Abort,
    Address,
    Answer,
    Call,
    Commands,
    Delivery,
    Key,
    Output,
    Prefix,
    Refusal,
    Submit,
)
from latentserve.workers.protocol.tasks import Mailbox, forever, together

DIAL_SECONDS = 2.0  # Then the directory is read again, since a router that hangs may have been replaced.
RETRY_SECONDS = 0.05
log = logging.getLogger(__name__)


@dataclass(slots=True)
class Stream:
    """One choice of one request."""

    submit: Submit
    generated: list[int]
    sink: Mailbox[Output]


class RouterClient:
    def __init__(self, directory: Directory, settings: Settings, pool: str = "", text: str = "") -> None:
        """Connects to one model version. `pool` is its key, and `text` is the digest of this ingress's `TextFiles`."""
        self.directory = directory
        self.settings = settings
        self.pool = pool
        self.text = text
        self.streams: dict[tuple[str, int], Stream] = {}  # By request and choice.
        self.background: set[tuple[str, int]] = set()  # The streams that are batch rows.
        self.tenants: Counter[str] = Counter()  # Each tenant's number of foreground streams, if it has any.
        self.outbox: Mailbox[Submit | Abort] = Mailbox()
        self.ready = False
        self.on_demand = False  # No group is ready, and a request would wait for one to start.
        self.ready_at = -math.inf  # When some group was last known to be ready.
        self.longest = 0
        self.news = Delivery([])  # The router's latest delivery.
        ingress_metrics().of(settings.name)  # This starts the model's series at zero.

    @property
    def metrics(self) -> RequestMetrics:
        """The model's metrics. They are looked up each time, since its name may change while it is served."""
        return ingress_metrics().of(self.settings.name)

    @property
    def expects_a_group(self) -> bool:
        """Whether a group is ready, or was ready so recently that requests should wait for it."""
        return self.ready or self.on_demand or time.monotonic() - self.ready_at < self.settings.recovery_timeout

    @property
    def can_generate(self) -> bool:
        return (self.ready or self.on_demand) and not self.news.draining

    def admit(self, tenant: str = "") -> None:
        """Refuses a new request if no group is expected or the queue is full. Resubmitted requests skip this."""
        if self.news.draining:
            raise ApiError(SHUTTING_DOWN, status=503)
        if not self.expects_a_group:
            raise ApiError("No group can generate now; /v1/cluster says why.", status=503)
        limit = self.settings.max_waiting
        present = len(self.streams) - len(self.background) + self.news.others
        reported_full = min(present, self.news.waiting) >= max(1, limit)
        counted_full = present - self.news.slots >= limit  # The report is a step old and would miss a burst.
        if (reported_full or counted_full) and not self._is_under_share(tenant):
            raise ApiError(f"The queue is at its limit of {limit} (--max-waiting).", None, 429, "rate_limit_exceeded")

    def submit(self, submit: Submit, sink: Mailbox[Output]) -> None:
        """Submits a choice. Each token reaches `sink` once, in order, whatever happens to the groups and the router."""
        self.streams[submit.key[:2]] = Stream(submit, submit.generated.copy(), sink)
        if submit.priority == BACKGROUND:
            self.background.add(submit.key[:2])
        else:
            self.tenants[submit.tenant] += 1
        self.outbox.put([submit])

    def abort(self, key: Key) -> None:
        if stream := self._forget(key):
            self.outbox.put([Abort(stream.submit.key)])

    async def edit(self, method: str, prefix: Prefix, *arguments: Any) -> Any:
        """Call the cache's editor. None if no group answers."""
        return await self.ask("edit", self.pool, method, prefix, *arguments, timeout=self.settings.step_timeout)

    async def ask(self, method: Any, *arguments: Any, timeout: float = 0) -> Any:
        """Call a method of the router. Each is safe to repeat, so a reset or a change of router only delays it."""
        try:
            async with asyncio.timeout(self.settings.heartbeat_timeout + timeout):
                answer = await self._call_until_answered(Call(method, list(arguments)))
        except TimeoutError as error:
            raise ApiError("The router is being replaced; try again shortly.", status=503) from error
        return Refusal(*answer.refusal) if answer.refusal else answer.value

    async def keep_open(self) -> None:
        while True:
            try:
                async with dial(await self._address(), DIAL_SECONDS) as connection:
                    await self._generate(connection)
            except Exception as error:
                if self.ready or isinstance(error, ProtocolError):
                    log.warning("The connection to the router broke (%r); opening another.", error)
            self._note(ready=False)
            await asyncio.sleep(RETRY_SECONDS if self.streams else 5 * RETRY_SECONDS)

    async def _address(self) -> Address:
        leader = await self.directory.leader()
        if not leader:
            raise Unreachable("No router has started yet.")
        return leader.address

    async def _call_until_answered(self, call: Call) -> Answer:
        while True:
            try:
                async with dial(await self._address(), DIAL_SECONDS) as connection:
                    await connection.send(call)
                    return await connection.receive(Answer)
            except OSError:
                await asyncio.sleep(RETRY_SECONDS)

    async def _generate(self, connection: Connection) -> None:
        timeout = self.settings.heartbeat_timeout
        await connection.send(Call("generate", [self.pool, self.settings.identity, self.text]))
        admitted = await connection.receive(Answer, timeout)
        if not admitted.value:
            self.ready = False
            self.on_demand = False
            self.ready_at = -math.inf
            self.fail_all(OTHER_MODEL)
            return

        async def send() -> None:
            await connection.send_batch(await self.outbox.take(HEARTBEAT), Commands.pack)

        async def receive() -> None:
            self._accept(await connection.receive(Delivery, timeout))

        self.outbox = Mailbox()
        for stream in self.streams.values():
            self._resubmit(stream)
        await together(forever(send), forever(receive))

    def _accept(self, delivery: Delivery) -> None:
        self.news = delivery
        self.longest = delivery.longest or self.longest
        for output in delivery.outputs:
            stream = self.streams.get(output.key[:2])
            if stream and stream.submit.key == output.key:
                self._advance(stream, output)
        self._note(ready=delivery.longest > 0, on_demand=delivery.on_demand)

    def _advance(self, stream: Stream, output: Output) -> None:
        if output.position != len(stream.generated) and not output.error:
            self.outbox.put([Abort(output.key)])
            self._resubmit(stream)
            return
        stream.generated += output.tokens
        if output.opening:
            stream.submit = dataclasses.replace(stream.submit, weights=output.opening.weights)
        if output.group:
            stream.submit = dataclasses.replace(stream.submit, group=output.group)
        stream.sink.put([output])
        if output.finish:
            self._forget(output.key)

    def _forget(self, key: Key) -> Stream | None:
        self.background.discard(key[:2])
        stream = self.streams.pop(key[:2], None)
        if stream and stream.submit.priority != BACKGROUND:
            tenant = stream.submit.tenant
            self.tenants[tenant] -= 1
            if not self.tenants[tenant]:
                del self.tenants[tenant]
        return stream

    def _is_under_share(self, tenant: str) -> bool:
        """Whether the tenant has less than an equal share of the queue, and so is admitted though others filled it."""
        others = len(self.tenants) - (tenant in self.tenants)
        share = self.settings.max_waiting / (others + 1) / self.settings.ingress_replicas
        return others > 0 and self.tenants[tenant] < share

    def _resubmit(self, stream: Stream) -> None:
        key = stream.submit.key._replace(attempt=stream.submit.key.attempt + 1)
        stream.submit = dataclasses.replace(stream.submit, key=key, generated=stream.generated.copy())
        self.outbox.put([stream.submit])
        self.metrics.resumed.inc()

    def _note(self, ready: bool, on_demand: bool = False) -> None:
        if ready or self.ready or self.on_demand:
            self.ready_at = time.monotonic()
        self.ready = ready
        self.on_demand = on_demand
        if not self.expects_a_group:
            self.fail_all(f"No group came back within {self.settings.recovery_timeout:g} s (--recovery-timeout).")

    def fail_all(self, reason: str) -> None:
        for stream in list(self.streams.values()):
            stream.sink.put([Output(stream.submit.key, len(stream.generated), [], "error", reason)])
            self.abort(stream.submit.key)
