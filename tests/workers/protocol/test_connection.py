import asyncio
import dataclasses
import hashlib
import math
import pickle
import typing

import msgspec
import pytest

from latentserve.workers.protocol import connection as transport
from latentserve.workers.protocol import messages
from latentserve.workers.protocol.connection import NUMBER, Listener, ProtocolError, dial
from latentserve.workers.protocol.messages import (
    Abort,
    Commands,
    Key,
    Load,
    Logprob,
    Opening,
    Output,
    Report,
    Sampling,
    Scope,
    Submit,
)
from latentserve.workers.protocol.tasks import together

# After a change to a message, raise VERSION and add its digest here.
DIGESTS = {
    1: "a75bc0115c91",
    2: "5add1150f39a",
    3: "5ec2683ee901",
    4: "7ced7df980f6",
    5: "bf2fe0b7e90a",
    6: "03b940a3f49b",
    7: "a14da8fcb302",
    8: "1032f3435c8f",
    9: "378433bb66b1",
    10: "c15cdffd713e",
    11: "2a8240baf79c",
}


def received(serve, kind, count=1, address=lambda address: address):
    async def scenario():
        async with dial(address(await Listener(serve).open("127.0.0.1")), 5) as connection:
            return [await connection.receive(kind, 5) for _ in range(count)]

    return asyncio.run(scenario())


def test_a_listener_admits_only_callers_with_its_secret():
    assert received(lambda connection: connection.send("hello"), str) == ["hello"]
    with pytest.raises(ConnectionError):
        received(lambda connection: connection.send("hello"), str, address=lambda a: a._replace(secret=bytes(32)))


def test_a_caller_of_another_version_is_told_ours_and_is_not_served():
    async def scenario():
        address = await Listener(lambda connection: connection.send("hello")).open("127.0.0.1")
        reader, writer = await asyncio.open_connection(address.host, address.port)
        writer.write(address.secret + NUMBER.pack(messages.VERSION + 1))
        return await reader.read()

    assert asyncio.run(scenario()) == NUMBER.pack(messages.VERSION)


def test_a_listener_of_another_version_is_named():
    async def scenario():
        server = await asyncio.start_server(lambda _, writer: writer.write(NUMBER.pack(999)), "127.0.0.1", 0)
        await transport.connect(messages.Address(*server.sockets[0].getsockname(), bytes(32)), 5)

    with pytest.raises(ProtocolError, match="speaks protocol 999"):
        asyncio.run(scenario())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (NUMBER.pack(2**32 - 1), "over the cap"),
        (NUMBER.pack(len(pickled := pickle.dumps(Report([], Load())))) + pickled, "malformed"),
        (NUMBER.pack(len(other := msgspec.msgpack.encode({"outputs": 3}))) + other, "malformed"),
    ],
    ids=["too large", "a pickle", "another shape"],
)
def test_what_is_no_message_is_refused(data, message):
    async def serve(connection):
        connection.write(data)

    with pytest.raises(ProtocolError, match=message):
        received(serve, Report)


def test_a_batch_over_the_cap_arrives_in_parts_and_in_order(monkeypatch):
    monkeypatch.setattr(transport, "MAX_MESSAGE_BYTES", 100)
    items = [bytes([number] * 40) for number in range(8)]
    parts = received(lambda connection: connection.send_batch(items, list), list[bytes], count=4)
    assert [item for part in parts for item in part] == items


def test_outputs_arrive_as_they_were_sent():
    scores = [Logprob(-math.inf, [(3, -0.1)])]
    report = Report([Output(Key("é", 1, 2**50), 0, [5], "stop", None, scores, Opening(0.5, 16, scores, "w"))], Load(1))
    assert received(lambda connection: connection.send(report), Report) == [report]


def test_a_requests_choices_send_their_prompt_once_and_share_it_again():
    sampling = Sampling(2**64 - 1, 9, logit_bias=((4, -100.0),), stop_tokens=frozenset([2]))
    first = Submit(Key("a", 0, 0), list(range(10_000)), sampling, scope=Scope("salt", 3))
    commands = [dataclasses.replace(first, key=Key("a", n, 0), generated=[n]) for n in range(16)] + [Abort(first.key)]
    [packed] = received(lambda connection: connection.send_batch(commands, Commands.pack), Commands)
    found = packed.unpack()
    assert found == commands and found[15].prompt is found[0].prompt
    assert len(msgspec.msgpack.encode(packed)) < 2 * len(msgspec.msgpack.encode(first))


def test_a_task_whose_connection_broke_is_not_left_cancelled_and_can_time_out_again():
    async def breaks():
        await asyncio.sleep(0)
        raise ConnectionResetError

    async def scenario():
        other = asyncio.Event()
        with pytest.raises(ConnectionResetError):
            await together(other.wait(), breaks())
        with pytest.raises(TimeoutError):
            async with asyncio.timeout(0):
                await other.wait()
        return asyncio.current_task().cancelling(), len(asyncio.all_tasks())

    assert asyncio.run(scenario()) == (0, 1)


def test_no_message_changes_without_a_new_version():
    kinds = [
        kind for kind in vars(messages).values() if isinstance(kind, type) and kind.__module__ == messages.__name__
    ]
    shapes = sorted(f"{kind.__name__} {typing.get_type_hints(kind)}" for kind in kinds)
    assert hashlib.sha256("\n".join(shapes).encode()).hexdigest()[:12] == DIGESTS[messages.VERSION]
