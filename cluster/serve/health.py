"""/health in Serve's proxy. A probe must not wait behind a burst of requests, and get a healthy server restarted."""

import asyncio
import math
import time

from starlette.types import ASGIApp, Message, Receive, Scope, Send

WAIT_SECONDS = 0.3
REPEAT_SECONDS = 1  # An unanswered probe is sent again after this long, since another ingress may answer.
MAX_AGE_SECONDS = 15  # Above the 10 s between Kubernetes's probes.


class RecentHealth:
    """Forwards each probe to an ingress. While the ingress is slow, its last answer is reused if it is recent."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self.asking: set[asyncio.Task[None]] = set()
        self.asked = -math.inf
        self.answer: list[Message] = []
        self.answered = -math.inf

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not is_probe(scope):
            return await self.app(scope, receive, send)
        arrived = time.monotonic()
        while True:
            self._ask_if_due(scope)
            done, _ = await asyncio.wait(self.asking, timeout=WAIT_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
            if self.answered > arrived - MAX_AGE_SECONDS:
                break
        for message in self.answer:
            await send(message)

    def _ask_if_due(self, scope: Scope) -> None:
        self.asking = {task for task in self.asking if not task.done()}
        if self.answered > self.asked or not self.asking or time.monotonic() - self.asked > REPEAT_SECONDS:
            self.asked = time.monotonic()
            self.asking.add(asyncio.create_task(self._ask(scope)))

    async def _ask(self, scope: Scope) -> None:
        self.answer = await answer_of(self.app, scope)
        self.answered = time.monotonic()


async def answer_of(app: ASGIApp, scope: Scope) -> list[Message]:
    """Returns the app's response to a GET from a client that never disconnects."""
    request: asyncio.Queue[Message] = asyncio.Queue()
    request.put_nowait({"type": "http.request", "body": b"", "more_body": False})
    answer: list[Message] = []

    async def keep(message: Message) -> None:
        answer.append(message)

    await app({**scope, "method": "GET"}, request.get, keep)  # For a HEAD, the server leaves out the body.
    return answer


def is_probe(scope: Scope) -> bool:
    """Whether this is a probe of /health. A browser's request is not, since its answer depends on its origin."""
    if scope.get("path") != "/health" or scope.get("method") not in ("GET", "HEAD"):
        return False
    return b"origin" not in dict(scope["headers"])
