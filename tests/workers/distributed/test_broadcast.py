import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import resets
import torch.distributed as dist

from latentserve.workers.distributed.broadcast import GroupError, StepBroadcast
from latentserve.workers.distributed.sockets import HELLO, LeaderAddress
from latentserve.workers.executor.metadata import BatchMetadata, Span

WORDS = BatchMetadata.of([Span([3, 1], 10, 9)]).words


@pytest.fixture
def pair():
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        leader, follower = pool.map(lambda rank: StepBroadcast(store, rank, 2, "127.0.0.1", deadline=0.5), (0, 1))
        yield leader, follower, pool
        leader.close("done")
        follower.close("done")


def test_a_follower_hears_the_step_that_rank_0_announces(pair):
    leader, follower, pool = pair
    heard = pool.submit(follower.receive)
    leader.send(WORDS)
    assert BatchMetadata(heard.result()).slots.tolist() == [*range(58, 64), 16, 17, 18]


def test_a_rank_out_of_step_stops_the_group_with_a_message(pair):
    leader, follower, pool = pair
    follower.step += 1
    announced = pool.submit(leader.send, WORDS)
    with pytest.raises(GroupError, match="Rank 1 is at step 2, but rank 0 is at step 1") as caught:
        follower.receive()
    follower.close(str(caught.value))
    with pytest.raises(GroupError, match="Rank 1 stopped: Rank 1 is at step 2"):
        announced.result()


def test_a_silent_rank_is_a_message_not_a_hang(pair):
    with pytest.raises(GroupError, match="Rank 1 did not answer at step 1"):
        pair[0].send(WORDS)


@pytest.mark.parametrize("end", [0, 1], ids=["at rank 0", "at the follower"])
def test_a_reset_stops_both_ranks_with_a_message(pair, end):
    leader, follower, _ = pair
    resets.reset_socket(pair[end].peers[1 - end].fileno())
    with pytest.raises(GroupError, match="Rank 0 did not answer at step 1"):
        follower.receive()
    with pytest.raises(GroupError, match="Rank 1 did not answer at step 1"):
        leader.send(WORDS)


def test_a_rank_that_has_gone_is_named(pair):
    leader, follower, _ = pair
    follower.peers[0].close()
    with pytest.raises(GroupError, match="Rank 1 did not answer at step 1"):
        leader.send(WORDS)


def test_strangers_at_a_starting_ranks_port_neither_end_nor_delay_it():
    store = dist.HashStore()
    with ThreadPoolExecutor(1) as pool:
        starting = pool.submit(StepBroadcast, store, 0, 2, "127.0.0.1", 30)
        strangers = []
        for words in [b"GET / HTTP/1.1\r\n" * 9, HELLO.pack(bytes(32), 1), b"half", *[b""] * 70]:
            strangers.append(socket.create_connection(LeaderAddress.find(store)[:2]))
            strangers[-1].sendall(words)
        strangers.pop().close()
        follower = StepBroadcast(store, 1, 2, "127.0.0.1", 30)
        leader = starting.result()
        heard = pool.submit(follower.receive)
        leader.send(WORDS)
    assert heard.result().tolist() == WORDS.tolist()
    leader.close("done")
