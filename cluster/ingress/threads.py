"""The ingress's threads, which parse large bodies, render templates and tokenize. No tenant can fill their queue."""

import contextlib
import functools
import threading
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

THREADS = 32  # Serve's own pool has five, which as many slow grammars would fill.
THREADS_PER_TENANT = 4  # More would mostly contend with the event loop for the GIL.
TENANT: ContextVar[str | None] = ContextVar("tenant", default=None)
LIMITED: ContextVar[bool] = ContextVar("limited", default=True)


def working_for(tenant: str) -> AbstractContextManager[None]:
    """What the block gives to `asyncio.to_thread` counts against that tenant."""
    return setting(TENANT, tenant)


def without_limit() -> AbstractContextManager[None]:
    """What the block gives to `asyncio.to_thread` counts against nobody."""
    return setting(LIMITED, False)


@contextlib.contextmanager
def setting(variable: ContextVar[Any], value: object) -> Iterator[None]:
    previous = variable.set(value)
    try:
        yield
    finally:
        variable.reset(previous)


class FairThreads(ThreadPoolExecutor):
    """A thread pool that runs only a few jobs of each tenant at once. The tenant's other jobs wait their turn."""

    def __init__(self) -> None:
        super().__init__(THREADS)
        self.lock = threading.Lock()
        self.in_pool: Counter[str] = Counter()
        self.waiting: defaultdict[str, deque[tuple[Future, Callable[[], Any]]]] = defaultdict(deque)

    def submit(self, work: Callable[..., Any], /, *arguments: Any, **options: Any) -> Future:
        tenant = TENANT.get()
        if tenant is None or not LIMITED.get():
            return super().submit(work, *arguments, **options)
        future: Future = Future()
        with self.lock:
            self.waiting[tenant].append((future, functools.partial(work, *arguments, **options)))
            self._admit(tenant)
        return future

    def _admit(self, tenant: str) -> None:
        if self.waiting[tenant] and self.in_pool[tenant] < THREADS_PER_TENANT:
            self.in_pool[tenant] += 1
            super().submit(self._run, tenant, *self.waiting[tenant].popleft())

    def _run(self, tenant: str, future: Future, job: Callable[[], Any]) -> None:
        try:
            if future.set_running_or_notify_cancel():
                future.set_result(job())
        except BaseException as error:
            future.set_exception(error)
        finally:
            del future, job  # An exception's traceback holds this frame, and would keep a request's body in a cycle.
            with self.lock:
                self.in_pool[tenant] -= 1
                self._admit(tenant)
