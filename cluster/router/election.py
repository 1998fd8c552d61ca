"""Leader election. A standby keeps a connection to the leading router, and takes over when that is gone."""

import asyncio
import os

from latentserve.cluster.serve.directory import Directory
from latentserve.workers.protocol.connection import ProtocolError, Unreachable, dial
from latentserve.workers.protocol.messages import HEARTBEAT, Address, Answer, Call, Leader


async def wait_for_turn(directory: Directory, address: Address, timeout: float) -> Leader:
    """Returns once the router at `address` leads."""
    while True:
        last = await directory.leader()
        if last:
            await outlive(last.address, timeout)
        if own := await directory.take_over(last, address):
            return own


async def outlive(leader: Address, timeout: float) -> None:
    """Returns once the leader cannot be dialled, because it is gone or has been silent for `timeout`."""
    dial_timeout = timeout
    while True:
        try:
            async with dial(leader, dial_timeout) as connection:
                dial_timeout = timeout
                await connection.send(Call("stand_by", [os.getpid()]))
                while True:
                    await connection.receive(Answer, timeout)
        except Unreachable:
            return
        except TimeoutError:  # This process may be the one that was suspended.
            dial_timeout = HEARTBEAT
        except ProtocolError:  # The leader is from another release, and Serve is about to stop it.
            await asyncio.sleep(HEARTBEAT)
        except OSError:
            continue  # The connection was reset. Only the next dial can tell whether the leader is alive.
