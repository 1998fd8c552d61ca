import asyncio
import contextlib
import random
import socket
import time

import pytest
import uvloop

from latentserve.workers.protocol.channel import Channel
from latentserve.workers.protocol.connection import Connection, Listener, dial
from latentserve.workers.protocol.thread_channel import ThreadChannel


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def test_a_threads_items_arrive_once_and_in_order_through_full_sockets_and_resets(run):
    sizes = random.Random(0).choices([10, 6 << 20], [60, 1], k=600)
    received = []
    writer = ThreadChannel(int, received.append)
    reader = Channel(tuple[int, bytes], lambda item: received.append((item[0], len(item[1]))))

    async def serve(connection):
        theirs = await connection.receive(int)
        async with writer.switching_to(connection):
            await connection.send(writer.received)
            await writer.run(connection, theirs, None)

    async def read(address):
        while True:
            with contextlib.suppress(OSError):
                async with dial(address, 30) as reader.connection:
                    await reader.connection.send(reader.received)
                    await reader.run(reader.connection, await reader.connection.receive(int), None)

    def write(loop):
        for number, size in enumerate(sizes):
            writer.put_from_thread(loop, [(number, bytes(size))])
            time.sleep(number % 3 * 0.001)
            if number % 100 == 99:
                loop.call_soon_threadsafe(reader.connection.close)

    async def main():
        listener = Listener(serve)
        reading = asyncio.create_task(read(await listener.open("127.0.0.1")))
        async with asyncio.timeout(120):
            while writer.lent is None:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(write, asyncio.get_running_loop())
            while len(received) < len(sizes):
                await asyncio.sleep(0.01)
        reading.cancel()
        listener.close()

    run(main())
    assert received == list(enumerate(sizes))


def test_items_that_reach_the_outbox_as_the_connection_closes_are_kept_for_the_next():
    async def main():
        writer = ThreadChannel(int, print)
        ours, theirs = socket.socketpair()
        with theirs:
            connection = Connection(*await asyncio.open_connection(sock=ours))
            running = asyncio.create_task(writer.run(connection, 0, None))
            for _ in range(10):
                await asyncio.sleep(0)
            assert writer.lent is not None
            writer.outbox.put([1, 2])
            connection.close()
            with pytest.raises(OSError):
                await running
        return [*writer.unconfirmed, *writer.outbox.items]

    assert asyncio.run(main()) == [1, 2]
