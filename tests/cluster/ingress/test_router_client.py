import asyncio

import pytest

from latentserve.cluster.errors import ApiError
from latentserve.cluster.ingress.router_client import RouterClient
from latentserve.cluster.settings import Settings
from latentserve.workers.protocol.connection import Listener
from latentserve.workers.protocol.messages import Answer, Call, Delivery, Key, Leader, Sampling, Submit
from latentserve.workers.protocol.tasks import Mailbox


class Router:
    """With no group behind it. It is its own directory, and drops the first two calls of `describe`."""

    def __init__(self):
        self.ready = True
        self.calls = 0
        self.address = asyncio.ensure_future(Listener(self.serve).open("127.0.0.1"))

    async def leader(self):
        return Leader(0, await self.address)

    async def serve(self, connection):
        call = await connection.receive(Call)
        self.calls += 1
        if call.method == "describe" and self.calls < 3:
            return connection.close()
        await connection.send(Answer(self.calls))
        while call.method == "generate":
            await connection.send(Delivery([], longest=100 * self.ready, slots=1))
            await asyncio.sleep(0.01)


def test_when_no_group_returns_in_time_streams_end_with_an_error_and_new_requests_are_refused():
    async def scenario():
        router, sink = Router(), Mailbox()
        client = RouterClient(router, Settings(recovery_timeout=0.2))
        connecting = asyncio.create_task(client.keep_open())
        while not client.ready:
            await asyncio.sleep(0.01)
        client.submit(Submit(Key("a", 0, 0), [1], Sampling(0, 5)), sink)
        router.ready = False
        [output] = await sink.take(30)
        connecting.cancel()
        return output, client

    output, client = asyncio.run(scenario())
    assert output.finish == "error" and "--recovery-timeout" in output.error
    with pytest.raises(ApiError) as caught:
        client.admit()
    assert caught.value.status == 503


def test_a_queue_that_one_tenant_has_filled_still_takes_anothers_requests_up_to_its_share():
    client = RouterClient(None, Settings(max_waiting=12))
    client.ready = True

    def fill(tenant):
        keys = []
        with pytest.raises(ApiError, match="--max-waiting"):
            for number in range(100):
                client.admit(tenant)
                keys.append(Key(tenant, number, 0))
                client.submit(Submit(keys[-1], [1], Sampling(0, 5), tenant=tenant), Mailbox())
        return keys

    admitted = [fill(tenant) for tenant in ("red", "green", "blue")]
    assert list(map(len, admitted)) == [12, 6, 4]
    for key in admitted[0] + admitted[1] + admitted[2]:
        client.abort(key)
    assert len(fill("blue")) == 12


def test_a_call_whose_connection_is_reset_is_made_again():
    async def scenario():
        return await RouterClient(Router(), Settings()).ask("describe")

    assert asyncio.run(scenario()) == 3
