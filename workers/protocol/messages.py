"""All that passes between the proxy, the ingress, the router and the ranks.

They are plain values, so the engine needs no library for them. connection.py encodes and checks them by their types.
"""

from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

# After "error" the server is at fault, after "invalid" the request, and after "missing" its edited cache is gone.
# "failed" is the server's fault too, but one that another try may not mend. "abort" is at an admin's request.
Finish = Literal["stop", "length", "abort", "error", "failed", "invalid", "missing"]
VERSION = 11  # Raise it with any change to a message's fields or meaning.
HEARTBEAT = 1.0  # The longest that an actor stays silent, in seconds.
SHUTTING_DOWN = "The server is shutting down."
OTHER_MODEL = "The server has been given another model."
# The ends of the range of priorities. The lowest number goes first.
URGENT = -(2**63)
BACKGROUND = 2**63  # The Batch API's priority. Any other request may preempt these.


class Refusal(Exception):
    """A call on the cache or the weights that did not succeed. Its arguments are the reason and a `Finish`."""


@dataclass(frozen=True, slots=True)
class KernelChoice:
    operation: str
    kernel: str
    why: str


@dataclass(frozen=True, slots=True)
class EngineFacts:
    """What a group chose as it started."""

    kernels: str
    dtype: str
    cache_tokens: int
    longest: int  # The most tokens in one sequence. With a sliding window, this may exceed the cache.
    weights: str  # The fingerprint of the weights.
    speculate: str = "off"  # The method that --speculate resolved to.
    operations: tuple[KernelChoice, ...] = ()  # The operations for which a GPU has several kernels.
    stages: tuple[tuple[int, int], ...] = ()  # The first and last layer of each stage.
    advice: str | None = None  # A better split, if the network is too slow for this one.
    text: str = ""  # The digest of rank 0's `TextFiles`.
    sequences: int = 0  # The most that it runs at once. Fixed states may allow fewer than --max-num-seqs.


class Address(NamedTuple):
    """The address of a listener."""

    host: str
    port: int
    secret: bytes


class Key(NamedTuple):
    request: str
    choice: int
    attempt: int


@dataclass(frozen=True, slots=True)
class Sampling:
    """Every default is already filled in, so that a second attempt draws what the first would have."""

    seed: int
    max_tokens: int
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: tuple[tuple[int, float], ...] = ()
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    grammar: str | None = None  # A grammar in llguidance's format.
    logprobs: int | None = None  # How many of the likeliest tokens to report beside each drawn one.
    score_prompt: bool = False  # Whether to report logprobs for the prompt's tokens too.
    prediction: tuple[int, ...] = ()  # What the client expects the reply to be. It is only a source of drafts.
    allowed_tokens: tuple[int, ...] = ()  # If there are any, no other token is drawn.
    logprob_tokens: tuple[int, ...] = ()  # If there are any, a drawn token reports these in place of the likeliest.
    processed_logprobs: bool = False  # Whether a drawn token's logprobs follow the penalties, temperature and filters.
    experts_from: int | None = None  # The first position whose routed experts are reported, if any are.


class Scope(NamedTuple):
    """All that identifies a cached prefix besides its tokens. Requests share pages only within a scope."""

    salt: str = ""
    edited: int = 0  # How many of the first tokens have edited rows, which no step can compute.
    adapter: str = ""  # The digest of the files of the LoRA adapter that the request runs with.


class Image(NamedTuple):
    """An image in a prompt. The vision tower's rows replace the embeddings at its positions, whatever their tokens."""

    digest: bytes  # It covers the file and the image processor's settings.
    spans: tuple[tuple[int, int], ...]  # The start and length of each run of positions that take the rows, in order.
    data: bytes  # The file, as the client sent it.

    @property
    def start(self) -> int:
        return self.spans[0][0]

    @property
    def end(self) -> int:
        return sum(self.spans[-1])


class Prefix(NamedTuple):
    """Names some rows of the cache."""

    scope: Scope
    tokens: list[int]
    images: tuple[Image, ...] = ()


@dataclass(frozen=True, slots=True)
class Submit:
    """A request's whole state. Submitting it again, with the tokens generated so far, resumes it."""

    key: Key
    prompt: list[int]
    sampling: Sampling
    generated: list[int] = field(default_factory=list)
    arrived: float = 0.0
    scope: Scope = field(default_factory=Scope)
    weights: str = ""  # The fingerprint of the weights that produced `generated`.
    group: str = ""  # The group that ran the request last, and so has its pages.
    priority: int = 0
    tenant: str = ""  # The name of the request's API key. Among equal priorities, tenants take turns.
    recompute: bool = False  # Whether to skip the tiers, because computing is quicker than fetching.
    returns: bool = False  # Whether the conversation is likely to go on, so that its pages should outlast others.
    # If set, the request does not run. The group fetches its pages as another group writes them through. An output's
    # position is then the count of tokens fetched, and "stop" means that no more will be.
    prefetch: bool = False
    forced: int = 0  # How many of the last tokens in `generated` the ingress appended, which no step has computed.
    request_id: str = ""  # The request's X-Request-ID, by which an admin can abort it.
    images: tuple[Image, ...] = ()  # In the order of their positions in the prompt.

    @property
    def prefix(self) -> Prefix:
        return Prefix(self.scope, self.prompt, self.images)


@dataclass(frozen=True, slots=True)
class Abort:
    key: Key


@dataclass(frozen=True, slots=True)
class Clear:
    """Drop every request: the router has given them to another group, or is gone."""


Command = Submit | Abort | Clear


@dataclass(frozen=True, slots=True)
class Commands:
    """One message towards the ranks. A request's inputs and sampling travel once, with the first of its choices."""

    submits: list[Submit]
    aborts: list[Key]  # No key is submitted twice, so these can come last.

    @classmethod
    def pack(cls, commands: list[Submit | Abort]) -> "Commands":
        packed = cls([], [])
        seen: set[str] = set()
        for command in commands:
            if isinstance(command, Abort):
                packed.aborts.append(command.key)
            elif command.key.request in seen:
                packed.submits.append(replace(command, prompt=[], sampling=Sampling(0, 0), images=()))
            else:
                packed.submits.append(command)
                seen.add(command.key.request)
        return packed

    def unpack(self) -> list[Submit | Abort]:
        commands: list[Submit | Abort] = []
        firsts: dict[str, Submit] = {}
        for submit in self.submits:
            first = firsts.setdefault(submit.key.request, submit)
            commands.append(replace(submit, prompt=first.prompt, sampling=first.sampling, images=first.images))
        return commands + [Abort(key) for key in self.aborts]


class Logprob(NamedTuple):
    """Log-probabilities as the model gave them, unless the request has `processed_logprobs`."""

    logprob: float
    likeliest: list[tuple[int, float]]
    rank: int = 1  # The token's rank in the whole vocabulary.


class Opening(NamedTuple):
    """What comes once, with a choice's first token."""

    prefill: float  # Seconds from the choice's first step to this token. Any time before that was spent queued.
    cached: int  # Tokens of the prompt that were not computed.
    scores: list[Logprob]  # One for each prompt token but the first, if they were asked for.
    weights: str


class Drafts(NamedTuple):
    """The drafts that one step verified for a sequence."""

    drafted: int
    accepted: int
    predicted: bool  # Whether the drafts came from the request's prediction.


class RoutedExperts(NamedTuple):
    """The experts that each layer picked for consecutive tokens."""

    start: int  # The first token's position, which counts the prompt too.
    shape: tuple[int, int, int]  # Tokens, layers, and experts for each token.
    dtype: str
    data: bytes


class Output(NamedTuple):
    key: Key
    position: int  # How many generated tokens come before these.
    tokens: list[int]
    finish: Finish | None = None
    error: str | None = None
    scores: list[Logprob] | None = None
    opening: Opening | None = None
    group: str = ""  # The router sets this once, when the request has reached a group.
    drafts: Drafts | None = None
    experts: RoutedExperts | None = None
    version: str = ""  # With --training-api, the router sets this to the label of the weights that drew the tokens.


@dataclass(frozen=True, slots=True)
class Load:
    running: int = 0
    waiting: int = 0
    preemptions: int = 0
    cache_tokens_in_use: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    # The tokens that requests did not compute, by the tier in which they were found.
    device_hit_tokens: int = 0
    host_hit_tokens: int = 0
    disk_hit_tokens: int = 0
    remote_hit_tokens: int = 0
    busy_seconds: float = 0.0  # The time that the engine did not spend waiting for commands.
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0  # The time of the steps that had any prefill.
    fetched_tokens: int = 0  # Loaded from any tier, for requests that waited for them.
    fetch_seconds: float = 0.0  # The time during which any of those fetches was under way.


@dataclass(frozen=True, slots=True)
class Report:
    """Rank 0's one message per step."""

    outputs: list[Output]
    load: Load


@dataclass(frozen=True, slots=True)
class Resume:
    """The first message each way between the router and rank 0."""

    received: int | None  # The count of the peer's items received on earlier connections. None asks to start afresh.


class Leader(NamedTuple):
    """The router that leads."""

    term: int
    address: Address


@dataclass(frozen=True, slots=True)
class Call:
    """The first message on a connection to the router. After `generate` come `Commands` and `Delivery`."""

    method: Literal["generate", "stand_by", "describe", "resize", "drain", "edit", "share", "train", "set_adapter"]
    arguments: list[Any]


@dataclass(frozen=True, slots=True)
class Answer:
    value: Any = None
    refusal: tuple[str, Finish] | None = None


@dataclass(frozen=True, slots=True)
class Delivery:
    """The router's one message to an ingress replica."""

    outputs: list[Output]
    longest: int = 0  # The tokens in a sequence that every ready group can take; 0 if none is ready.
    slots: int = 0  # Sequences that the ready groups can run at once.
    waiting: int = 0  # This count and `others` leave out the Batch API's requests.
    others: int = 0  # Sequences from other ingress replicas.
    draining: bool = False
    on_demand: bool = False  # No group is ready, and none has failed: a request waits for one to start.


@dataclass(frozen=True, slots=True)
class RankStatus:
    rank: int
    pid: int
    node: str
    restarts: int  # The restarts of the rank's group. The ranks keep the count, because they outlive routers.
    stage: str = "starting"  # Then connecting, downloading, loading, warming and ready.
    collectives: str | None = None
    all_reduce_ms: float | None = None  # The time of an all-reduce of 1 MiB.
    downloaded_bytes: int = 0
    compiled: float = 0.0  # Seconds of processor time that the rank's compilers have taken.
    hashed: int = 0  # This count rises while files are read for the fingerprint.
    loaded: float = 0.0  # The share of its weights that the rank has read.
    facts: EngineFacts | None = None  # Set once the rank can generate.
    error: str | None = None
    node_id: str = ""  # Ray's ID of the node.
