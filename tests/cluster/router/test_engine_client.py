"""Both ends of the connection between the router and rank 0, on real sockets."""

import asyncio
import random

import pytest

from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.engine_client import EngineClient
from latentserve.cluster.router.replicas import Replica
from latentserve.workers.protocol import connection as transport
from latentserve.workers.protocol.messages import Clear, Key, Load, Output, Report, Sampling, Submit
from latentserve.workers.protocol.session import RouterSession
from latentserve.workers.protocol.tasks import Mailbox

LENGTH = 20


async def generate(names, harm=lambda listener: None, fatal=None):
    """Returns each request's outputs, and the commands that the engine got. A request arrives with each step."""
    commands, positions, inbox, found = [], {}, Mailbox(), {name: [] for name in names}

    def to_engine(arrived):
        commands.extend(arrived)
        for command in arrived:
            if isinstance(command, Clear):
                positions.clear()
            elif isinstance(command, Submit):
                positions[command.key] = len(command.generated)

    session, dispatcher = RouterSession(to_engine), Dispatcher(100)
    listener = transport.Listener(session.serve)
    client = EngineClient(dispatcher, Replica(100, 64), await listener.open("127.0.0.1"), 10)
    feeding = asyncio.create_task(client.run())
    waiting = list(names)
    while waiting or dispatcher.requests:
        if waiting and dispatcher.replicas:
            dispatcher.handle(inbox, [Submit(Key(waiting.pop(), 0, 0), [1], Sampling(0, LENGTH))])
        outputs = []
        for key, at in positions.items():
            tokens = [at] * 9999 if key.request == fatal else [at]
            outputs += [Output(key, at, tokens, "length" if at + 1 == LENGTH else None)] if at < LENGTH else []
            positions[key] += 1
        session.report(asyncio.get_running_loop(), Report(outputs, Load()))
        harm(listener)
        await asyncio.sleep(0.001)
        assert not feeding.done()
    feeding.cancel()
    for output in inbox.items:
        found[output.key.request].append(output)
    return found, commands


@pytest.mark.parametrize("seed", range(5))
def test_resets_lose_and_repeat_nothing_and_the_engine_never_hears_of_them(seed):
    rng, names, resets = random.Random(seed), list("abcdefghijklmnop"), []

    def reset(listener):
        if listener.serve.__self__.channel.unconfirmed and rng.random() < 0.4:
            resets.extend(connection.close() for connection in listener.connections)

    found, commands = asyncio.run(asyncio.wait_for(generate(names, reset), 60))
    assert all([token for output in found[name] for token in output.tokens] == list(range(LENGTH)) for name in names)
    assert len(resets) > 2
    assert [type(command) for command in commands] == [Clear] + [Submit] * len(names)


def test_an_output_that_cannot_be_sent_fails_its_request_alone(monkeypatch):
    monkeypatch.setattr(transport, "MAX_MESSAGE_BYTES", 5000)
    found, _ = asyncio.run(asyncio.wait_for(generate("abc", fatal="b"), 60))
    assert {name: outputs[-1].finish for name, outputs in found.items()} == {"a": "length", "b": "error", "c": "length"}
