"""Ingress replicas in this process, on one store, whose model says what a test tells it to."""

import asyncio
import json
from unittest import mock

import httpx2
import openai
from scripted import api_of

from latentserve.cluster.ingress.generation import Generator
from latentserve.cluster.store.tables import leases
from latentserve.workers.protocol.messages import SHUTTING_DOWN, Delivery, Logprob, Opening, Output


class ScriptedRouter:
    longest = 2000

    def __init__(self):
        self.metrics = mock.Mock()
        self.news = Delivery([])
        self.can_generate = True
        self.submits = []
        self.sink = None
        self.position = 0

    def admit(self, tenant):
        pass

    def submit(self, submit, sink):
        self.submits.append(submit)
        self.sink = sink
        self.position = len(submit.generated)

    def abort(self, key):
        if self.submits and key == self.submits[-1].key:
            self.sink = None

    async def ask(self, method, timeout):
        return {}

    async def say(self, script, end=None):
        """Go on with the script's tokens, up to `end`. The last is a stop token."""
        await until(lambda: self.sink)
        for position in range(self.position, end or len(script)):
            finish = "stop" if position + 1 == len(script) else None
            opening = None if position else Opening(0.0, 16, [], "weights")
            submit = self.submits[-1]
            scores = None if submit.sampling.logprobs is None else [Logprob(-position / 4, [(script[position], -1.0)])]
            self.sink.put([Output(submit.key, position, [script[position]], finish, scores=scores, opening=opening)])
            self.position += 1

    def drain(self):
        self.can_generate = False
        self.news = Delivery([], draining=True)
        self.sink.put([Output(self.submits[-1].key, self.position, [], "error", SHUTTING_DOWN)])


class Replica:
    def __init__(self, settings, language):
        self.router = ScriptedRouter()
        self.api = api_of(Generator(settings, language, self.router))
        self.runner = self.api.state.runner
        self.store = self.runner.store
        self.http = httpx2.AsyncClient(transport=httpx2.ASGITransport(self.api), base_url="http://127.0.0.1")
        self.client = openai.AsyncOpenAI(
            base_url="http://127.0.0.1/v1",
            api_key="none",
            http_client=self.http,
            max_retries=0,
            _strict_response_validation=True,
        )

    async def say(self, script, end):
        """Returns once those tokens are stored."""
        await until(lambda: self.router.sink and self.runner.leased)
        [task] = self.runner.leased.values()
        await self.router.say(script, end)
        while sum(len(each.get("tokens", [])) for each in await task_checkpoints(task)) < end:
            await asyncio.sleep(0.002)

    async def kill(self):
        """It writes nothing more, and its leases run out."""
        for task in self.runner.spawned:
            task.cancel()
        await asyncio.wait(self.runner.spawned)
        await asyncio.to_thread(self.store.threads.shutdown)
        self.store.transact(lambda records: records.execute(leases.update().values(deadline=0)))
        self.store.engine.dispose()


async def task_checkpoints(task):
    bodies = await task.runner.store.read(lambda records: records.checkpoints.read(task.name))
    return [json.loads(body) for body in bodies]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)
