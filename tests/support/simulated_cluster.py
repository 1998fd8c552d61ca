"""The real dispatcher among simulated groups and tiers, in simulated time. Each group has a node of its own."""

import heapq
import itertools
import random
import zlib
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

from latentserve.cluster.bench.traces import TracedRequest
from latentserve.cluster.router.affinity import Prefixes
from latentserve.cluster.router.dispatch import Dispatcher
from latentserve.cluster.router.replicas import Replica
from latentserve.workers.protocol.fair_queue import FairQueue
from latentserve.workers.protocol.messages import Abort, Commands, Key, Load, Opening, Output, Sampling, Submit
from latentserve.workers.protocol.tasks import Mailbox

BLOCK = 512  # The caches keep whole blocks, and how far each is filled. A prompt repeats one token in each block.
PAGE = 16
POLL_SECONDS = 0.01  # How often a group that computes nothing looks for pages that are on their way.
PATIENCE = 1.0  # The seconds for which a fetch waits for a tier that does not answer.


@dataclass(frozen=True)
class Hardware:
    """Round numbers for a model of DeepSeek R1's size on eight GPUs. None of them is measured."""

    step_seconds: float = 0.02  # To read the weights.
    token_seconds: float = 1e-4  # For each token of a step.
    context_seconds: float = 2e-8  # For each token of context that a decode attends to.
    fetch_seconds: float = 7e-6  # For each token: 70 KB at 10 GB/s.
    slots: int = 64
    step_tokens: int = 8192
    mixed_prefill: int = 2048
    long_prompt: int = 2048
    cache_tokens: int = 500_000
    tier_tokens: int = 7_000_000  # On each node.


class Cache:
    def __init__(self, tokens: int) -> None:
        self.room = tokens // BLOCK
        self.blocks: OrderedDict[int, int] = OrderedDict()

    def put(self, blocks: list[int], start: int, end: int) -> None:
        for number in reversed(range(start // BLOCK, -(-end // BLOCK))):
            filled = min(BLOCK, end // PAGE * PAGE - number * BLOCK)
            self.blocks[blocks[number]] = max(filled, self.blocks.pop(blocks[number], 0))
        while len(self.blocks) > self.room:
            self.blocks.popitem(last=False)


def prefix_in(caches: list[Cache], blocks: list[int], start: int = 0) -> int:
    """The length of the prefix that the caches hold between them, given its first `start` tokens."""
    for number in range(start // BLOCK, len(blocks)):
        filled = max((cache.blocks.get(blocks[number], 0) for cache in caches), default=0)
        if filled < BLOCK:
            return max(start, number * BLOCK + filled)
    return len(blocks) * BLOCK


class Tiers:
    """Every node's cache. Their faults are those of the whole cluster, apart from the loss of a node."""

    def __init__(self, nodes: int, tokens: int) -> None:
        self.nodes = [Cache(tokens) for _ in range(nodes)]
        self.fault: str | None = None  # "slow", "full", "dead" or "corrupt".
        self.given_up: set[int] = set()  # The nodes whose groups leave the tiers out until they answer again.
        self.rng = random.Random(0)

    def write(self, node: int, blocks: list[int], start: int, end: int) -> None:
        if self.fault not in ("full", "dead"):
            for each in {node, (node + 1) % len(self.nodes)}:
                self.nodes[each].put(blocks, start, end)

    def read(self, node: int, blocks: list[int], start: int, limit: int, token_seconds: float) -> tuple[int, float]:
        """Returns how far a fetch from `start` gets, and how long it takes."""
        if self.fault == "dead":
            seconds = 0.0 if node in self.given_up else PATIENCE
            self.given_up.add(node)
            return start, seconds
        self.given_up.discard(node)
        end = max(start, min(limit, prefix_in(self.nodes, blocks, start)))
        if self.fault == "corrupt":
            end = self.rng.randint(start, end)
        return end, (end - start) * token_seconds * (100 if self.fault == "slow" else 1)


class Sequence:
    def __init__(self, submit: Submit, number: int) -> None:
        self.submit = submit
        self.priority, self.tenant, self.arrival = submit.priority, submit.tenant, (submit.arrived, number)
        self.length = len(submit.prompt) + len(submit.generated)
        whole = len(submit.prompt) // BLOCK
        shared = itertools.accumulate(submit.prompt[: whole * BLOCK : BLOCK], lambda *pair: hash(pair))
        own = range(whole, (len(submit.prompt) + submit.sampling.max_tokens) // BLOCK + 1)
        self.blocks = [*shared, *(hash((submit.key.request, number)) for number in own)]
        self.held = 0  # The tokens whose rows the group has, or is fetching.
        self.cached = 0
        self.lands = 0.0  # When that fetch ends.
        self.decodes = False


class Group:
    """Takes steps as the engine does: every decode, then prefill up to a budget. Fetches share one link."""

    def __init__(self, node: int, hardware: Hardware, tiers: Tiers) -> None:
        self.node = node
        self.hardware = hardware
        self.tiers = tiers
        self.cache = Cache(hardware.cache_tokens)
        self.replica = Replica(hardware.cache_tokens, hardware.slots, Prefixes(hardware.cache_tokens), name=str(node))
        self.numbers = itertools.count()
        self.sequences: dict[Key, Sequence] = {}
        self.waiting: FairQueue[Sequence] = FairQueue()
        self.running: dict[Key, Sequence] = {}
        self.prefetches: dict[Key, Sequence] = {}
        self.counts: Counter[str] = Counter()
        self.link_free = 0.0

    @property
    def has_work(self) -> bool:
        return bool(self.sequences or self.prefetches or self.replica.commands.items)

    def load(self) -> Load:
        in_use = sum(sequence.length for sequence in self.running.values())
        return Load(len(self.running), len(self.waiting), cache_tokens_in_use=in_use, **self.counts)

    def plan(self, now: float) -> tuple[list[tuple[Sequence, int]], float]:
        """Returns the step's chunks and its seconds."""
        self._take_commands()
        self._admit(now)
        hardware = self.hardware
        chunks = [(sequence, 1) for sequence in self.running.values() if sequence.decodes]
        seconds = sum(hardware.token_seconds + each.length * hardware.context_seconds for each, _ in chunks)
        budget = hardware.mixed_prefill if chunks else hardware.step_tokens
        prefilled = 0
        for sequence in self.running.values():
            if not sequence.decodes and sequence.lands <= now and prefilled < budget:
                chunks.append((sequence, min(budget - prefilled, sequence.length - sequence.held)))
                prefilled += chunks[-1][1]
        seconds += hardware.step_seconds + prefilled * hardware.token_seconds if chunks else POLL_SECONDS
        self.counts["busy_seconds"] += seconds
        if prefilled:
            self.counts.update(prefill_tokens=prefilled, prefill_seconds=seconds)
        return chunks, seconds

    def commit(self, chunks: list[tuple[Sequence, int]], now: float) -> list[Output]:
        outputs = []
        for sequence, length in chunks:
            start, sequence.held = sequence.held, sequence.held + length
            if start // PAGE < sequence.held // PAGE:
                self.cache.put(sequence.blocks, start, sequence.held)
                self.tiers.write(self.node, sequence.blocks, start, sequence.held)
            if sequence.held == sequence.length:
                outputs.append(self._sample(sequence))
        return outputs + self._prefetch(now)

    def _take_commands(self) -> None:
        commands, self.replica.commands.items = self.replica.commands.items, []
        for command in Commands.pack(commands).unpack() if commands else []:
            if isinstance(command, Abort):
                self._drop(command.key)
            elif command.prefetch:
                self.prefetches[command.key] = Sequence(command, 0)
            else:
                assert command.key not in self.sequences
                self.sequences[command.key] = Sequence(command, next(self.numbers))
                self.waiting.add(self.sequences[command.key])

    def _admit(self, now: float) -> None:
        while self.waiting and len(self.running) < self.hardware.slots:
            if self.load().cache_tokens_in_use + self.waiting.peek().length > self.hardware.cache_tokens:
                return
            sequence = self.waiting.pop()
            self._fetch(sequence, now)
            sequence.cached = sequence.held
            self.running[sequence.submit.key] = sequence

    def _fetch(self, sequence: Sequence, now: float) -> None:
        limit = (sequence.length - 1) // PAGE * PAGE
        own = sequence.held = min(limit, prefix_in([self.cache], sequence.blocks))
        if own < limit and not sequence.submit.recompute:
            sequence.held, seconds = self.tiers.read(
                self.node, sequence.blocks, own, limit, self.hardware.fetch_seconds
            )
            if sequence.held > own:
                sequence.lands = self.link_free = max(now, self.link_free) + seconds
            else:
                sequence.lands = now + seconds
            if sequence.held > own and not sequence.submit.prefetch:
                self.counts.update(fetched_tokens=sequence.held - own, fetch_seconds=seconds)
        self.cache.put(sequence.blocks, 0, sequence.held)

    def _prefetch(self, now: float) -> list[Output]:
        outputs = []
        for key, sequence in list(self.prefetches.items()):
            if sequence.lands > now:
                continue
            if sequence.held >= (sequence.length - 1) // PAGE * PAGE:
                outputs.append(Output(key, sequence.held, [], "stop"))
                del self.prefetches[key]
                continue
            if sequence.held > sequence.cached:
                outputs.append(Output(key, sequence.held, []))
                sequence.cached = sequence.held
            self._fetch(sequence, now)
        return outputs

    def _sample(self, sequence: Sequence) -> Output:
        submit = sequence.submit
        position = sequence.length - len(submit.prompt)
        sequence.length += 1
        sequence.decodes = True
        ends = position + 1 == submit.sampling.max_tokens
        if ends:
            self._drop(submit.key)
        opening = None if position else Opening(0, sequence.cached, [], "")
        return Output(submit.key, position, [position], "length" if ends else None, opening=opening)

    def _drop(self, key: Key) -> None:
        self.prefetches.pop(key, None)
        if sequence := self.sequences.pop(key, None):
            self.waiting.discard(sequence)
            if self.running.pop(key, None):
                self.cache.put(sequence.blocks, 0, sequence.held)


@dataclass
class Stream:
    """What a client saw."""

    request: TracedRequest
    sent: float
    then: Callable[[], None]
    times: list[float] = field(default_factory=list)  # When each token came.
    cached: int = 0
    finish: str | None = None

    @property
    def gaps(self) -> list[float]:
        return [later - earlier for earlier, later in itertools.pairwise(self.times)]


class SimulatedCluster:
    def __init__(self, groups: int, hardware: Hardware, prefill_groups: int = 0) -> None:
        """`groups` counts the prefill groups too."""
        self.hardware = hardware
        self.dispatcher = Dispatcher(hardware.step_tokens)
        self.tiers = Tiers(groups, hardware.tier_tokens)
        self.inbox: Mailbox[Output] = Mailbox()
        self.groups: dict[int, Group] = {}
        self.idle: dict[int, Group] = {}
        self.streams: dict[Key, Stream] = {}
        self.now = 0.0
        self.events: list[tuple[float, int, Callable[[], object]]] = []
        self.numbers = itertools.count()
        self.dispatcher.prefill.threshold = hardware.long_prompt
        for node in range(prefill_groups):
            self.dispatcher.prefill.enlist(str(node))
        for node in range(groups):
            self.start_group(node)

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self.events, (max(time, self.now), next(self.numbers), action))

    def start_group(self, node: int) -> None:
        group = Group(node, self.hardware, self.tiers)
        self.groups[node] = self.idle[node] = group
        self.dispatcher.add(group.replica)

    def kill_group(self, node: int, down_for: float, with_node: bool = False) -> None:
        if with_node:
            self.tiers.nodes[node].blocks.clear()
        if group := self.groups.pop(node, None):
            self.idle.pop(node, None)
            self.dispatcher.remove(group.replica, crashed=True)
            self.at(self.now + down_for, lambda: self.start_group(node))

    def cancel(self, key: Key) -> None:
        if not self.streams[key].finish:
            self.dispatcher.handle(self.inbox, [Abort(key)])
            self._end(self.streams[key], "cancelled")

    def replay(self, conversations: list[list[TracedRequest]], speed: float = 1.0) -> list[Stream]:
        """Sends each request at its time divided by `speed`, but not before its conversation's last has ended."""
        for conversation in conversations:
            self._send_next(conversation, speed)
        while self.events:
            self.now, _, action = heapq.heappop(self.events)
            action()
            self._read_outputs()
            for node in [node for node, group in self.idle.items() if group.replica.commands.items]:
                self._step(self.idle.pop(node))
        return list(self.streams.values())

    def _send_next(self, turns: list[TracedRequest], speed: float) -> None:
        def send() -> None:
            request, key = turns[0], Key(str(len(self.streams)), 0, 0)
            prompt: list[int] = []
            for start in range(0, request.tokens_in, BLOCK):
                number = start // request.block_size
                block = request.blocks[number] if number < len(request.blocks) else key.request
                prompt += [zlib.crc32(repr(block).encode())] * min(BLOCK, request.tokens_in - start)
            self.streams[key] = Stream(request, self.now, lambda: self._send_next(turns[1:], speed))
            sampling = Sampling(0, max(1, request.tokens_out))
            self.dispatcher.handle(self.inbox, [Submit(key, prompt, sampling, arrived=self.now)])

        if turns:
            self.at((turns[0].seconds or 0) / speed, send)

    def _step(self, group: Group) -> None:
        chunks, seconds = group.plan(self.now)

        def finish() -> None:
            if self.groups.get(group.node) is group:
                self.dispatcher.deliver(group.replica, group.commit(chunks, self.now), group.load())
                if group.has_work:
                    self._step(group)
                else:
                    self.idle[group.node] = group

        self.at(self.now + seconds, finish)

    def _read_outputs(self) -> None:
        outputs, self.inbox.items = self.inbox.items, []
        for output in outputs:
            stream = self.streams[output.key]
            assert not stream.finish and output.position == len(stream.times)
            assert output.tokens in ([], [output.position])
            stream.times += [self.now] * len(output.tokens)
            if output.opening:
                stream.cached = output.opening.cached
            if output.finish:
                self._end(stream, output.finish)

    def _end(self, stream: Stream, finish: str) -> None:
        stream.finish = finish
        stream.then()


def agents(count: int, turns: int, context: int, seed: int = 0) -> list[list[TracedRequest]]:
    """A seeded trace. Each agent starts within 20 s, with about that context, and adds a block or two in each turn."""
    rng = random.Random(seed)
    conversations = []
    for agent in range(count):
        seconds, blocks = rng.uniform(0, 20), rng.randint(context // 2, context * 3 // 2) // BLOCK
        requests = []
        for _ in range(turns):
            hashes: list[Hashable] = [(agent, number) for number in range(blocks)]
            requests.append(TracedRequest(seconds, blocks * BLOCK, rng.randint(20, 60), BLOCK, hashes))
            blocks += rng.randint(1, 2)
            seconds += rng.uniform(1, 8)
        conversations.append(requests)
    return conversations


def reused(streams: list[Stream]) -> float:
    """The share of the prompts' tokens that were not computed."""
    return sum(stream.cached for stream in streams) / sum(stream.request.tokens_in for stream in streams)
