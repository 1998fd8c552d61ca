"""The dispatcher among simulated groups that crash, lose connections, come and go, and meet a poisonous request."""

import random
import zlib
from dataclasses import replace

import pytest

from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.replicas import Replica
from latentserve.workers.protocol.messages import BACKGROUND, Abort, Commands, Key, Load, Output, Sampling, Submit
from latentserve.workers.protocol.tasks import Mailbox

POISON = "poison"
PREFILL = "prefill"  # The name of every prefill group.


def token(key, position):
    return zlib.crc32(f"{key.request} {key.choice} {position}".encode())


def at_position(fatal):
    return lambda position, decodes: position == fatal


def in_decodes_from(fatal):
    """Each attempt gets one token further, since its first comes from prefill."""
    return lambda position, decodes: decodes and position >= fatal


class Group:
    """Runs its oldest sequences, as many as its cache holds. Its reports take a while to arrive."""

    def __init__(self, slots, cache, name):
        self.replica = Replica(1000, slots, name=name)
        self.cache = cache
        self.sequences = {}
        self.started = set()
        self.reports = []
        self.steps = 0

    def step(self, is_fatal):
        """False if it has crashed."""
        commands, self.replica.commands.items = self.replica.commands.items, []
        self.steps += 1
        outputs = []
        for command in Commands.pack(commands).unpack():
            if isinstance(command, Abort):
                self.sequences.pop(command.key, None)
            elif command.prefetch:
                if self.steps % 3:  # Otherwise the transfer hangs.
                    outputs.append(Output(command.key, len(command.prompt), [], "stop"))
            else:
                assert command.key not in self.sequences
                assert command.generated == [token(command.key, at) for at in range(len(command.generated))]
                self.sequences[command.key] = command
        running = sorted(self.sequences.values(), key=lambda submit: (submit.priority, submit.arrived))[: self.cache]
        waiting = len(self.sequences) - len(running)
        for submit in running:
            position = len(submit.generated)
            if submit.key.request == POISON and is_fatal(position, decodes=submit.key in self.started):
                return False
            self.started.add(submit.key)
            submit.generated.append(token(submit.key, position))
            finish = "length" if position + 1 == submit.sampling.max_tokens else None
            outputs.append(Output(submit.key, position, submit.generated[-1:], finish))
            if finish:
                del self.sequences[submit.key]
        self.reports.append((outputs, Load(len(running), waiting, busy_seconds=self.steps / 4)))
        return True


class Cluster:
    def __init__(self, groups=0, slots=64, cache=64, is_fatal=None):
        self.dispatcher = Dispatcher(step_tokens=100)
        self.dispatcher.prefill.threshold = 100
        self.dispatcher.prefill.enlist(PREFILL)
        self.inbox = Mailbox()
        self.slots = slots
        self.is_fatal = is_fatal
        self.groups = []
        self.lengths, self.tokens, self.ends = {}, {}, {}
        self.submits = {}
        self.attempt = 0
        self.poisonings = 0
        for _ in range(groups):
            self.add(cache)

    def add(self, cache=64, name=""):
        self.groups.append(Group(self.slots, cache, name))
        self.dispatcher.add(self.groups[-1].replica)

    def remove(self, group, crashed):
        self.groups.remove(group)
        self.dispatcher.remove(group.replica, crashed)

    def reset_group(self, group):
        """For so long that the router gives up and starts afresh. The last step's report may yet come."""
        del group.reports[:-1]
        group.sequences.clear()
        self.dispatcher.remove(group.replica, crashed=False)
        group.replica.commands.items.clear()
        self.dispatcher.add(group.replica)

    def reset_ingress(self):
        """Outputs on their way are lost. The router may hear of the new connection before the old one's end."""
        old, self.inbox = self.inbox, Mailbox()
        self.attempt += 1
        unfinished = [submit for key, submit in self.submits.items() if key not in self.ends]
        again = [replace(each, key=self.sent(each.key), generated=self.tokens[each.key][:]) for each in unfinished]
        self.dispatcher.handle(self.inbox, again)
        self.dispatcher.close(old)

    def sent(self, key):
        return key._replace(attempt=self.attempt)

    def submit(self, name, length, choices=1, prompt=3, **fields):
        keys = [Key(name, choice, 0) for choice in range(choices)]
        fields["arrived"] = 1 + len(self.lengths)
        submits = [Submit(key, [1] * prompt, Sampling(0, length), **fields) for key in keys]
        self.lengths |= dict.fromkeys(keys, length)
        self.tokens |= {key: [] for key in keys}
        self.submits |= zip(keys, submits, strict=True)
        self.dispatcher.handle(self.inbox, [replace(submit, key=self.sent(submit.key)) for submit in submits])

    def abort(self, key):
        self.ends[key] = "aborted"
        self.dispatcher.handle(self.inbox, [Abort(self.sent(key))])

    def step(self, group, reports_lag=False):
        if not group.step(self.is_fatal):
            self.poisonings += 1
            self.remove(group, crashed=True)
        while group in self.groups and len(group.reports) > reports_lag:
            self.dispatcher.deliver(group.replica, *group.reports.pop(0))
        outputs, self.inbox.items = self.inbox.items, []
        for output in outputs:
            assert output.key.attempt == self.attempt
            output = output._replace(key=output.key._replace(attempt=0))
            assert output.key not in self.ends or self.ends[output.key] == "aborted"
            assert output.position == len(self.tokens[output.key])
            self.tokens[output.key] += output.tokens
            if output.finish:
                self.ends.setdefault(output.key, output.finish)

    def loads(self):
        return [group.replica.load for group in self.groups]

    def check_that_no_group_idles_while_a_request_waits(self):
        replicas = self.dispatcher.replicas
        assert not (self.dispatcher.queue and any(replica.has_room for replica in replicas))
        if any(not replica.load for replica in replicas):
            assert not self.dispatcher.unplaced
            for replica in replicas:
                under_trial = sum(bool(request.crashes) for request in replica.requests.values())
                assert replica.load <= 1 or replica.waiting <= under_trial


def simulate(seed):
    rng = random.Random(seed)
    wanted = rng.randint(1, 3)
    cluster = Cluster(
        slots=rng.choice([4, 16, 64]), is_fatal=rng.choice([at_position, in_decodes_from])(rng.randrange(10))
    )
    names = [str(number) for number in range(40)]
    names[rng.randrange(30)] = POISON
    for _ in range(20_000):
        chance = rng.random()
        group = rng.choice(cluster.groups) if cluster.groups else None
        if names and rng.random() < 0.2:
            shape = rng.randint(40, 60), rng.choice([1, 1, 3]), rng.choice([3, 500])
            standing = {"priority": rng.choice([0, 0, 1, BACKGROUND]), "tenant": rng.choice("ab")} if seed % 2 else {}
            cluster.submit(names.pop(0), *shape, **standing)
        elif len(cluster.groups) < wanted and chance < 0.1:
            cluster.add(rng.choice([3, 64]), rng.choice(["", PREFILL]) if seed % 3 == 0 else "")
        elif len(cluster.groups) > wanted:
            cluster.remove(group, crashed=False)
        elif chance < 0.005:
            wanted = rng.randint(1, 3)
        elif group and chance < 0.012:
            cluster.remove(group, crashed=True)
        elif group and chance < 0.025:
            cluster.reset_group(group)
        elif chance < 0.03:
            cluster.reset_ingress()
        elif cluster.dispatcher.requests and chance < 0.035:
            cluster.abort(rng.choice(list(cluster.dispatcher.requests))._replace(attempt=0))
        elif group:
            cluster.step(group, reports_lag=rng.random() < 0.3)
        cluster.check_that_no_group_idles_while_a_request_waits()
        if not names and cluster.ends.keys() == cluster.lengths.keys():
            return cluster
    raise AssertionError("Some requests never ended.")


@pytest.mark.parametrize("seeds", [range(50), range(50, 100)], ids=str)
def test_nothing_is_lost_or_repeated_only_the_poison_fails_and_no_group_idles_while_a_request_waits(seeds):
    convictions = 0
    for seed in seeds:
        cluster = simulate(seed)
        for key, end in cluster.ends.items():
            assert end in ("aborted", "error" if key.request == POISON else "length"), (seed, key)
            assert cluster.tokens[key] == [token(key, at) for at in range(len(cluster.tokens[key]))]
            assert end != "length" or len(cluster.tokens[key]) == cluster.lengths[key]
        assert not cluster.dispatcher.requests and not any(cluster.loads())
        convictions += "error" in cluster.ends.values()
    assert convictions > len(seeds) * 0.8  # In the rest, its client left first.


@pytest.mark.parametrize("poison", [at_position, in_decodes_from])
@pytest.mark.parametrize("groups", [1, 2, 3])
def test_a_request_that_crashes_groups_fails_alone_and_halving_finds_it_among_64_in_eleven_crashes(groups, poison):
    for place in range(0, 64, 9):
        cluster = Cluster(groups, is_fatal=poison(5))
        for number in range(64):
            cluster.submit(POISON if number == place else str(number), 30)
        while cluster.dispatcher.requests:
            for group in list(cluster.groups):
                cluster.step(group)
            if len(cluster.groups) < groups:
                cluster.add()
        assert [key.request for key, end in cluster.ends.items() if end != "length"] == [POISON]
        assert 3 <= cluster.poisonings <= 11  # Two raise the suspicion, six halve 64, and three convict.


def test_four_tokens_between_two_crashes_clear_a_request():
    cluster = Cluster(groups=1)
    for number in range(24):
        cluster.submit(str(number), 30)
    for _ in range(5):
        for _ in range(4):
            cluster.step(cluster.groups[0])
        cluster.remove(cluster.groups[0], crashed=True)
        cluster.add()
        assert cluster.loads() == [24]


def test_suspects_are_tried_by_halves_and_a_new_request_runs_beside_them():
    cluster = Cluster(groups=1)
    for number in range(24):
        cluster.submit(str(number), 30)
    for _ in range(2):
        cluster.remove(cluster.groups[0], crashed=True)
        cluster.add()
    cluster.submit("new", 30)
    loads = []
    for _ in range(6):
        loads += cluster.loads()
        for _ in range(4):
            cluster.step(cluster.groups[0])
    assert loads == [13, 19, 22, 24, 25, 25]
    assert len(cluster.tokens[Key("new", 0, 0)]) == 24


@pytest.mark.parametrize(
    ("slots", "cache", "prompt", "loads"),
    [(64, 64, 3, [20, 20]), (8, 64, 500, [8, 8]), (64, 5, 500, [20, 20]), (64, 64, 500, [40, 0])],
    ids=["short and running", "waiting for a slot", "waiting for cache", "too long to compute again"],
)
def test_a_group_that_is_ready_later_takes_its_share_of_a_backlog(slots, cache, prompt, loads):
    cluster = Cluster(slots=slots)
    for number in range(40):
        cluster.submit(str(number), 30, prompt=prompt)
    cluster.add(cache)
    cluster.step(cluster.groups[0])
    cluster.add(cache)
    assert cluster.loads() == loads


def test_a_request_takes_the_place_of_a_batchs_row_which_loses_no_token_and_fills_no_queue():
    cluster = Cluster(groups=1, slots=4)
    for number in range(50):
        cluster.submit(str(number), 5, priority=BACKGROUND)
    cluster.step(cluster.groups[0])
    cluster.submit("urgent", 5)
    cluster.step(cluster.groups[0])
    assert (len(cluster.tokens[Key("urgent", 0, 0)]), cluster.loads()) == (1, [4])
    assert (cluster.dispatcher.unplaced, cluster.dispatcher.waiting_in_foreground) == (47, 0)
    while cluster.dispatcher.requests:
        cluster.step(cluster.groups[0])
    assert all(tokens == [token(key, at) for at in range(5)] for key, tokens in cluster.tokens.items())
