"""What a model needs of each rank, from what its layers declare."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from latentserve.kernels.cpu import TAPED_BATCHES
from latentserve.kernels.types import RANK_STEP
from latentserve.workers.kv_cache.pages import pages_for
from latentserve.workers.kv_cache.spec import DTYPE_BYTES, Store
from latentserve.workers.layers.shard import Shard
from latentserve.workers.layers.weight_spec import Role, WeightSpec
from latentserve.workers.models.spec import ModelSpec
from latentserve.workers.models.towers import ENCODER_CACHE_BYTES
from latentserve.workers.protocol.startup import BELOW, Options

CALL_BYTES = 32 << 10  # The bytes of Python objects for one layer's calls on one tape.
HOST_SHARE = 0.5  # On a CPU, the cache's share of free memory. The rest is for activations, Ray and other programs.
SNAPSHOTS = 256  # A group keeps at least this many, if they fit.
STATE_SHARE = 0.5  # Fixed states take at most this share of the cache's memory, unless --cache-tokens leaves more.


@dataclass(slots=True)
class Footprint:
    """One rank's needs. What is `active` is what one token is multiplied by, on average."""

    token_bytes: float  # The bytes of cache for each token.
    tape_bytes: int = 0
    tower_bytes: int = 0  # The vision tower's weights, and its peak while it encodes.
    slot_bytes: int = 0  # The adapters' slots on a GPU. A CPU takes memory only for the parts that are used.
    state_bytes: float = 0  # The bytes of fixed state for each of the group's sequences.
    wanted_states: int = 0
    host_step_bytes: int = 0  # For the largest step of the experts on the host, and for images' rows beside a GPU.
    parameters: int = 0
    active_parameters: float = 0
    weight_bytes: float = 0  # The bytes of weights on the rank's device.
    active_bytes: float = 0
    routed_bytes: float = 0  # The part of `weight_bytes` that is routed experts.
    routed_share: float = 0  # The share of the routed experts that one token uses.
    host_bytes: float = 0  # The bytes of the experts that --cpu-experts keeps on the host.
    host_active_bytes: float = 0
    overlapped_bytes: float = 0  # The part of `active_bytes` that the device reads while the host works.

    @classmethod
    def of(cls, model: ModelSpec, options: Options, rank: int, size: int) -> "Footprint":
        shard = model.shard(rank, size)
        on_host = host_layers(model, options)
        own = cls(token_bytes(model, options, shard), tape_bytes(model, options, rank, size))
        own.state_bytes = state_bytes(model, options, shard)
        own.tower_bytes = sum(tower_bytes(model, options, rank))
        own.wanted_states = wanted_states(options)
        own.host_step_bytes = max((host_step_bytes(model, options, shard, layer) for layer in on_host), default=0)
        if own.tower_bytes and options.device != "cpu":
            own.host_step_bytes += ENCODER_CACHE_BYTES
        own.add(model, options, model.outer_weights(shard))
        for layer in model.own_layers:
            own.add(model, options, model.layer_weights(layer, shard), layer in on_host)
        return own

    @classmethod
    def of_mtp_layer(cls, model: ModelSpec, options: Options, rank: int, size: int) -> "Footprint":
        """What --speculate mtp adds to the weights and the cache."""
        shard = model.shard(rank, size)
        own = cls(token_bytes(model.mtp, options, shard), state_bytes=state_bytes(model.mtp, options, shard))
        own.weight_bytes = 4 * options.step_tokens * model.mtp_kind.held_values(model)
        own.add(model, options, model.mtp_weights(shard), len(model.layers) - 1 in host_layers(model, options))
        if not model.is_first_stage:
            own.add(model, options, [model.vocabulary.embedding_weight(shard)])
        return own

    def add(self, model: ModelSpec, options: Options, weights: Iterable[WeightSpec], on_host: bool = False) -> None:
        """Count these weights. `on_host` says whether the routed experts among them stay in host memory."""
        dtype_bytes = DTYPE_BYTES[dtype_name(model, options)]
        for weight in weights:
            if weight.role is Role.MAPPED:  # It belongs to the host, not to a rank: see `ModelSpec.mapped_bytes`.
                continue
            copies = len(weight.experts)
            held, read = tensor_bytes(model, weight, dtype_bytes)
            self.parameters += copies * weight.size
            self.active_parameters += copies * weight.used * weight.size
            if weight.stack:
                self.routed_share = weight.used
            if weight.stack and on_host:
                self.host_bytes += copies * held
                self.host_active_bytes += copies * weight.used * read
            else:
                self.slot_bytes += copies * slot_values(options, weight) * dtype_bytes
                self.weight_bytes += copies * held
                self.active_bytes += copies * weight.used * read
                self.routed_bytes += copies * held if weight.stack else 0
                self.overlapped_bytes += read if weight.overlaps_experts and on_host else 0

    def with_drafter(self, drafter: "Footprint") -> "Footprint":
        return dataclasses.replace(
            self,
            token_bytes=self.token_bytes + drafter.token_bytes,
            state_bytes=self.state_bytes + drafter.state_bytes,
            tape_bytes=self.tape_bytes + drafter.tape_bytes,
            weight_bytes=self.weight_bytes + drafter.weight_bytes,
            host_bytes=self.host_bytes + drafter.host_bytes,
        )

    def states_in(self, room: float) -> int:
        """Count the fixed states in a cache of `room` bytes."""
        return states_that_fit(STATE_SHARE * room, self.state_bytes, self.wanted_states)

    def tokens_in(self, room: float) -> float:
        states = self.states_in(room)
        return (room - states * self.state_bytes) / max(1, self.token_bytes) if states > 0 else 0

    def token_seconds(self, bandwidth: float, host_bandwidth: float) -> float:
        """The least time for one token of one stream. Device and host take turns, but for the shared experts."""
        together = max(self.overlapped_bytes / bandwidth, self.host_active_bytes / host_bandwidth)
        return (self.active_bytes - self.overlapped_bytes) / bandwidth + together


def host_layers(model: ModelSpec, options: Options) -> list[int]:
    """Return this stage's layers that --cpu-experts moves. The flag counts from the model's first MoE layer."""
    if not options.cpu_experts or options.on_cpu_kernels:
        return []
    with_experts = [index for index, layer in enumerate(model.layers) if layer.experts]
    if str(options.cpu_experts).startswith(BELOW):
        moved = [index for index in with_experts if index < int(str(options.cpu_experts).removeprefix(BELOW))]
    else:
        moved = with_experts if options.cpu_experts == "all" else with_experts[: int(options.cpu_experts)]
    return [index for index in moved if index in model.own_layers]


def token_bytes(model: ModelSpec, options: Options, shard: Shard) -> float:
    held = model.cache_spec(dtype_name(model, options), options.fp8_cache, shard).token_bytes
    return held / shard.size if options.shard_cache or model.data_parallel else held


def state_bytes(model: ModelSpec, options: Options, shard: Shard) -> float:
    held = model.cache_spec(dtype_name(model, options), options.fp8_cache, shard, Store.STATES).page_bytes
    return held / shard.size if model.data_parallel else held


def wanted_states(options: Options) -> int:
    """The fixed states that a group can use: one for each running sequence, and the rest for snapshots."""
    return options.max_num_seqs + (max(options.max_num_seqs, SNAPSHOTS) if options.enable_prefix_caching else 0)


def states_that_fit(room: float, state_bytes: float, wanted: int) -> int:
    """`room` is the bytes that fixed states may take."""
    return min(wanted, int(room // state_bytes)) if state_bytes else wanted


def sequences_at_once(options: Options, states: int) -> int:
    """Lower --max-num-seqs to what this many fixed states allow, leaving some for snapshots."""
    return min(options.max_num_seqs, states - (states // 4 if options.enable_prefix_caching else 0))


def tensor_bytes(model: ModelSpec, weight: WeightSpec, dtype_bytes: int) -> tuple[float, float]:
    """What a rank holds for its slice of a tensor, and how much of that a decode reads."""
    size = weight.size
    if weight.role in (Role.FLOAT32, Role.INDICES):
        return 4 * size, 4 * size
    format = model.format_of(weight)
    inputs = weight.shape[1]
    columns = weight.columns or range(inputs)
    packed = size * dtype_bytes
    if format and (format.reordered or format.from_column(columns.start)):
        packed = size // len(columns) * format.shard_row_bytes(columns, inputs)
    copy = weight.copied * size * dtype_bytes
    return packed + copy, copy + (1 - weight.copied) * packed if weight.decode_reads_copy else packed


def slot_values(options: Options, weight: WeightSpec) -> int:
    """Estimate a matrix's part of all the adapter slots. Gate and up are fused, so their ranks add up."""
    targets = options.lora_target_modules
    if not options.enable_lora or options.device == "cpu" or len(weight.shape) != 2 or not weight.size:
        return 0
    if targets and not any(f".{target}." in f".{weight.name}" for target in targets):
        return 0
    rows, columns = len(weight.rows or range(weight.shape[0])), len(weight.columns or range(weight.shape[1]))
    rank = -(-options.max_lora_rank // RANK_STEP) * RANK_STEP
    return options.max_loras * rank * (columns + rows * (2 if weight.fused_with else 1))


def host_step_bytes(model: ModelSpec, options: Options, shard: Shard, layer: int) -> int:
    """The buffers in and out, and the CPU kernels' rows for each token's experts. All are float32."""
    width = 3 * model.hidden + model.layers[layer].mlp.routed_activations(shard)
    return 4 * width * max(options.step_tokens, options.max_num_seqs)  # Streaming may begin at any size.


def tape_bytes(model: ModelSpec, options: Options, rank: int, size: int) -> int:
    """The most that the CPU kernels' decode tapes hold. Layers share a tape's memory, so each kind counts once."""
    if not options.on_cpu_kernels:
        return 0
    shard = model.shard(rank, size)
    mixers = sum(mixer.activations(shard, options.shard_cache) for mixer in model.mixers)
    mlps = sum(mlp.activations(shard, options.shard_cache) for mlp in {layer.mlp for layer in model.layers})
    logits = 2 * len(model.vocabulary.own_tokens(shard))
    if rank == 0 and size > 1:  # Rank 0 gathers the ranks' logits, and joins them.
        logits += 3 * model.vocabulary.size
    page_table = pages_for(options.max_context or model.context)
    pooled = size if model.data_parallel else 1  # A tape holds this many of the step's tokens for each local one.
    each_token = 4 * (mixers + page_table + pooled * (8 * model.residual.width + mlps + logits))
    batches = [batch for batch in TAPED_BATCHES if batch <= options.decode_rows]
    return sum(batch * each_token + (len(model.own_layers) + 1) * CALL_BYTES for batch in batches)


def tower_bytes(model: ModelSpec, options: Options, rank: int) -> tuple[int, int]:
    """The vision tower's weights on a rank of this stage, and its peak. A CPU may use float32, and holds the cache."""
    if not model.tower or rank or not model.is_last_stage:
        return 0, 0
    each = DTYPE_BYTES["float32" if options.device == "cpu" else dtype_name(model, options)]
    cache = ENCODER_CACHE_BYTES if options.device == "cpu" else 0
    return each * model.tower.parameters, each * model.tower.activations + cache


def dtype_name(model: ModelSpec, options: Options) -> str:
    if options.dtype != "auto":
        return options.dtype
    return "float32" if model.stored_dtype == "float32" else "bfloat16"
