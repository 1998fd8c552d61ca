"""Takes a trainer's calls from rank 0 to every rank, in order with the steps."""

import contextlib
import functools
import json
from typing import Any

import torch
from torch.distributed import Store

from latentserve.workers.engine.engine import Engine
from latentserve.workers.protocol.messages import Clear, Refusal
from latentserve.workers.updates.updater import Updater

KEY = "trainer's call"
BESIDE_REQUESTS = ("join", "leave", "begin", "receive")  # These touch neither the weights nor the cache.
ALONE = ("finish", "load", "sleep", "wake")


class TrainerCalls:
    def __init__(self, store: Store, engine: Engine, updater: Updater) -> None:
        self.store = store
        self.engine = engine
        self.updater = updater
        self.resumable = engine.resumable

    def call(self, method: str, *arguments: Any) -> Any:
        """On rank 0, from another thread than the engine's: have every rank call this method of its `Updater`."""
        if method not in BESIDE_REQUESTS + ALONE:
            raise Refusal(f"A rank has no call {method!r}.", "invalid")
        if method == "wake" and self.updater.can_serve:
            return None
        return self.engine.transfers.call_between_steps(functools.partial(self._lead, method, arguments))

    @torch.inference_mode()
    def follow(self) -> None:
        """On any other rank, once rank 0 has summoned it. Rank 0 reports any refusal."""
        method, arguments = json.loads(self.store.get(KEY))
        self.updater.meet()
        with contextlib.suppress(Refusal):
            getattr(self.updater, method)(*arguments)

    def _lead(self, method: str, arguments: tuple[Any, ...]) -> Any:
        engine = self.engine
        engine.turn_began = None  # This is no step, so --step-timeout does not bound it.
        if method in ALONE:
            self._empty_engine()
        self.store.set(KEY, json.dumps([method, arguments]))
        engine.executor.summon()
        self.updater.meet()
        try:
            return getattr(self.updater, method)(*arguments)
        finally:
            engine.resumable = (
                self.resumable if self.updater.can_serve else set()
            )  # With none, it refuses every request.

    def _empty_engine(self) -> None:
        engine = self.engine
        engine.handle([Clear()])
        while engine.busy:
            engine.step()
        for pool in (*engine.scheduler.pools, *engine.scheduler.state_pools):
            pool.forget()
        if engine.encoder:
            engine.encoder.forget()
