import asyncio

from latentserve.workers.protocol.tasks import Mailbox


def test_each_wait_has_its_own_timeout_whatever_the_last_ones_was():
    async def waits():
        mailbox, loop = Mailbox(), asyncio.get_running_loop()
        for timeout in (0.01, 60):
            loop.call_soon(mailbox.put, [timeout])
            assert await mailbox.take(timeout) == [timeout]
            began = loop.time()
            assert await mailbox.take(0.05) == []
            assert loop.time() - began >= 0.049

    asyncio.run(asyncio.wait_for(waits(), 50))
