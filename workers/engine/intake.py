"""Gets requests ready in other threads, so that one with a grammar to compile stalls no stream."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from weakref import WeakValueDictionary

from latentserve.workers.protocol.grammar_limits import batch_of
from latentserve.workers.protocol.messages import Key, Submit
from latentserve.workers.sampling.budget import GrammarBudget
from latentserve.workers.sampling.grammars import Grammars
from latentserve.workers.sampling.processors import LogitProcessor, SharedTerms

THREADS = 4


class Intake:
    def __init__(self, grammars: Grammars | None, wake: Callable[[], None]) -> None:
        self.grammars = grammars
        self.wake = wake
        self.threads = ThreadPoolExecutor(THREADS, "intake")
        self.grammar_threads = ThreadPoolExecutor(THREADS, "grammar")  # A separate pool, so grammars block nobody.
        self.shared: WeakValueDictionary[tuple[int, int], SharedTerms] = WeakValueDictionary()
        self.budgets: WeakValueDictionary[str, GrammarBudget] = WeakValueDictionary()
        self.pending: dict[Key, tuple[Submit, Future[LogitProcessor | None]]] = {}

    def add(self, submit: Submit) -> None:
        future: Future[LogitProcessor | None] = Future()
        if LogitProcessor.needed(submit.sampling):
            threads = self.grammar_threads if submit.sampling.grammar else self.threads
            future = threads.submit(self._prepare, submit, self._shared_terms(submit))
            future.add_done_callback(lambda _: self.wake())
        else:
            future.set_result(None)
        self.pending[submit.key] = submit, future

    def abort(self, key: Key) -> None:
        if entry := self.pending.pop(key, None):
            _, future = entry
            future.cancel()

    def ready(self) -> list[tuple[Submit, Future[LogitProcessor | None]]]:
        keys = [key for key, (_, future) in self.pending.items() if future.done()]
        return [self.pending.pop(key) for key in keys]

    def _shared_terms(self, submit: Submit) -> SharedTerms:
        """Return the terms that a request's choices share. IDs are safe keys, as the terms keep the objects alive."""
        budget = self.budgets.setdefault(batch_of(submit.key.request), GrammarBudget())
        return self.shared.setdefault((id(submit.prompt), id(submit.sampling)), SharedTerms(submit, budget))

    def _prepare(self, submit: Submit, shared: SharedTerms) -> LogitProcessor | None:
        grammar = submit.sampling.grammar
        matcher = self.grammars.matcher(grammar) if grammar and self.grammars else None
        return LogitProcessor(submit, matcher, shared)
