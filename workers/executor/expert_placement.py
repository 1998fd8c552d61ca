"""With --cpu-experts: gives spare GPU memory to streaming and the expert cache, and sizes steps by measured rates."""

import dataclasses
import functools
import logging
from collections.abc import Callable

import torch

from latentserve.kernels.cuda.needs import summary
from latentserve.kernels.fast_paths import host_seconds, relative_error
from latentserve.kernels.transfer import Fence
from latentserve.workers.distributed.rendezvous import Rendezvous
from latentserve.workers.executor.memory import MemoryShare, memory_for, spare_memory
from latentserve.workers.layers.offload.expert_cache import ExpertCache
from latentserve.workers.layers.offload.streaming import ExpertStream
from latentserve.workers.layers.offload.upload import Gated, Uploader
from latentserve.workers.models.decoder import Decoder
from latentserve.workers.planning.expert_memory import expert_memory
from latentserve.workers.protocol.features import EXPERT_CACHE, EXPERT_STREAMING
from latentserve.workers.protocol.messages import KernelChoice
from latentserve.workers.protocol.startup import CPU_STEP_TOKENS, Options, StartupError

# These two are shares of --step-timeout. The rest allows for a busy host.
CPU_SHARE = 0.25
STREAMING_SHARE = 0.5  # Smaller steps would not shorten the copies.
MIN_STEP_TOKENS = 16
TRIAL_EXPERTS = 6  # In groups of two, these use both of streaming's buffers, and one of them again.
TRIAL_ERROR = 0.1  # This is far above the two devices' rounding, and far below the error of a wrong weight layout.
NO_ROOM = "the GPU has no spare memory; lower --max-context or --cache-tokens, or raise --cpu-experts"
log = logging.getLogger(__name__)


class ExpertPlacement:
    """Every rank takes part, since the ranks share a size of step. Each places its own experts, if it has any."""

    def __init__(
        self, ranks: Rendezvous, options: Options, decoder: Decoder, drafter: Decoder | None, memory: MemoryShare
    ) -> None:
        self.ranks = ranks
        self.options = options
        self.kernels = decoder.kernels
        self.cpu = decoder.cpu_experts
        on_host = [mlp for each in (decoder, drafter) if each for mlp in each.mlps_with_cpu_experts()]
        self.layers = [mlp.matrices for mlp in on_host if mlp.matrices]
        self.chosen = max((mlp.routing.chosen for mlp in on_host), default=0)
        self.activations = max((mlp.spec.routed_activations(decoder.shard) for mlp in on_host), default=0)
        # It runs steps, so all the ranks must call it together.
        self.spare = functools.partial(spare_memory, decoder, drafter, memory)
        self.stream: ExpertStream | None = None
        self.fault: str | None = None  # Why this rank's device cannot run copies of its experts.
        self.choices: list[KernelChoice] = []
        self.set_aside = 0  # The bytes of the device that are needed later, and that no warm-up shows.

    def settle(self) -> Options:
        """Return the options with the size of a step, and without streaming if no rank does it."""
        options = self.options
        tokens = options.max_num_batched_tokens or CPU_STEP_TOKENS
        if self.layers and (options.streams_experts or options.caches_experts):
            self.fault = self._try_copies()
        if options.streams_experts:
            self._open_stream(self._room(tokens))
            tokens = self._grow(tokens)
            self._time_stream(tokens)
        tokens = self._least("step tokens", options.max_num_batched_tokens or self._fit_timeout(tokens))
        if tokens < CPU_STEP_TOKENS and not options.max_num_batched_tokens and self.ranks.rank == 0:
            log.warning("Lowering --max-num-batched-tokens to %d, to stay within --step-timeout.", tokens)
        self._report_stream(tokens)
        if options.caches_experts:
            self._open_cache(self._room(tokens))
        if self._least("streams nothing", not self.stream):
            return dataclasses.replace(self._with(tokens), expert_streaming_threshold=0)
        return self._with(tokens)

    @functools.cached_property
    def uploader(self) -> Uploader:
        assert self.cpu
        return Uploader(self.cpu.kernels, self.kernels.device, self.layers)

    def _try_copies(self) -> str | None:
        """Compare the device with the CPU, on a few experts in each pair of formats. Return what is wrong."""
        try:
            layers = {(gate_up.format, down.format): (gate_up, down) for gate_up, down in self.layers}
            error = max(map(self._error_of_copies, layers.values()))
        except torch.OutOfMemoryError:
            return NO_ROOM
        except Exception as failure:
            return f"a trial on the GPU failed ({summary(failure) or type(failure).__name__})"
        return None if error <= TRIAL_ERROR else f"in a trial, the GPU's result was off by {error:.0%}"

    def _error_of_copies(self, layer: Gated) -> float:
        assert self.cpu
        count = min(TRIAL_EXPERTS, layer[1].count)
        few = dataclasses.replace(layer[0], count=count), dataclasses.replace(layer[1], count=count)
        sample = self._sample(MIN_STEP_TOKENS, few)
        x, experts, weights = self._on_device(*sample)
        found = ExpertStream(self.kernels, self.uploader, [few], 2).moe(x, experts, weights, few)
        return relative_error(found.cpu(), self.cpu.kernels.moe(*sample, *layer))

    def _room(self, tokens: int) -> int:
        """Measure the spare memory. Until something streams, no step shows the routed experts' activations."""
        unseen = 0 if self.stream else tokens * self.activations * self.kernels.activations.itemsize
        return self.spare(self._with(tokens)).bytes - unseen

    def _open_stream(self, spare: int) -> None:
        if self.fault:
            return self._report(EXPERT_STREAMING, "off", self.fault)
        if not self.layers:
            return
        largest = max(map(self.uploader.expert_bytes, self.layers))
        host_bytes = largest * self.layers[0][1].count
        room = expert_memory(self.options, host_bytes, 1, spare - self.uploader.scratch_bytes).streaming
        if most := room // (2 * largest):
            self._use(ExpertStream(self.kernels, self.uploader, self.layers, most))
        else:
            self._report(EXPERT_STREAMING, "off", NO_ROOM)

    def _grow(self, tokens: int) -> int:
        """Double a step while the memory allows. Twice the tokens take at most twice the memory."""
        if not self._least("may stream", bool(self.stream) or not self.layers):
            return tokens
        while tokens < self.options.step_tokens:
            spare = self.spare(self._with(tokens))
            if not self._least(f"room beyond {tokens}", spare.bytes >= spare.step_bytes):
                break
            tokens *= 2
        return tokens

    def _time_stream(self, most: int) -> None:
        if self.stream:
            asked = self.options.expert_streaming_threshold
            self.stream.threshold = asked or break_even(self._cpu_seconds, self._stream_seconds, most)

    def _fit_timeout(self, tokens: int) -> int:
        """Halve a step until the experts finish it well within --step-timeout."""
        if not self.layers:
            return tokens
        each_layer = self.options.step_timeout / self.options.pipeline_parallel / len(self.layers)
        while self.stream and tokens >= self.stream.threshold:
            longest_on_cpu = self._cpu_seconds(max(1, self.stream.threshold - 1))
            if max(longest_on_cpu, self._stream_seconds(tokens)) <= STREAMING_SHARE * each_layer:
                return tokens
            tokens //= 2
        tokens = max(MIN_STEP_TOKENS, min(tokens, CPU_STEP_TOKENS))
        while tokens > MIN_STEP_TOKENS and self._cpu_seconds(tokens) > CPU_SHARE * each_layer:
            tokens //= 2
        return tokens

    def _report_stream(self, tokens: int) -> None:
        if not self.stream:
            return
        if self.stream.threshold <= tokens:
            why = f"steps of {self.stream.threshold} to {tokens} tokens, {self.stream.group} experts at a time"
            self._report(EXPERT_STREAMING, self.kernels.name, why)
        else:
            limit = "--max-num-batched-tokens" if self.options.max_num_batched_tokens else "memory and --step-timeout"
            self._report(EXPERT_STREAMING, "off", f"it would not pay in steps of {tokens} tokens, the limit of {limit}")
            self._use(None)

    def _open_cache(self, spare: int) -> None:
        if self.fault:
            return self._report(EXPERT_CACHE, "off", self.fault)
        if not (self.cpu and self.layers):
            return
        scratch = 0 if self.stream else self.uploader.scratch_bytes
        count, each_slot = self.layers[0][1].count, sum(map(self.uploader.expert_bytes, self.layers))
        options = dataclasses.replace(self.options, expert_streaming_threshold=0)  # Its buffers are taken by now.
        room = expert_memory(options, count * each_slot, len(self.layers), spare - scratch).cache
        if room > max(0, spare - scratch):
            most = max(0, spare - scratch) / 1e9
            raise StartupError(f"The GPU has {most:,.1f} GB to spare for experts; lower --expert-cache-gb.")
        if slots := room // each_slot:
            with memory_for("the expert cache", "lower --expert-cache-gb"):
                self.cpu.cache = ExpertCache(self.kernels, self.uploader, self.layers, slots)
            self.set_aside = scratch
            self._report(EXPERT_CACHE, self.kernels.name, f"{slots} of each layer's {count} experts")
        else:
            small = f"one expert of each layer takes {each_slot / 1e9:.2g} GB; raise --expert-cache-gb"
            self._report(EXPERT_CACHE, "off", small if options.expert_cache_gb else NO_ROOM)

    def _cpu_seconds(self, tokens: int) -> float:
        assert self.cpu
        layer = self.layers[0]
        return best_seconds(functools.partial(self.cpu.kernels.moe, *self._sample(tokens, layer), *layer))

    def _stream_seconds(self, tokens: int) -> float:
        x, experts, weights = self._on_device(*self._sample(tokens, self.layers[0]))

        def run() -> torch.Tensor:
            assert self.stream
            out = self.stream.moe(x, experts, weights, self.layers[0])
            Fence(self.kernels.device).wait()
            return out

        return best_seconds(run)

    def _sample(self, tokens: int, layer: Gated) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Random tokens that pick only this rank's experts."""
        gate_up, down = layer
        experts = torch.rand(tokens, max(down.count, self.chosen)).topk(self.chosen).indices.int()
        experts.masked_fill_(experts >= down.count, -1)
        return torch.randn(tokens, gate_up.inputs), experts, torch.ones(tokens, self.chosen)

    def _on_device(self, x: torch.Tensor, *picks: torch.Tensor) -> list[torch.Tensor]:
        device = self.kernels.device
        return [x.to(device, self.kernels.activations), *(each.to(device) for each in picks)]

    def _use(self, stream: ExpertStream | None) -> None:
        assert self.cpu
        self.stream = self.cpu.stream = stream

    def _with(self, tokens: int) -> Options:
        return dataclasses.replace(self.options, max_num_batched_tokens=tokens)

    def _least(self, topic: str, value: int) -> int:
        return min(map(int, self.ranks.all_gather(topic, int(value))))

    def _report(self, feature: str, kernel: str, why: str) -> None:
        self.choices.append(KernelChoice(feature, kernel, why))
        if self.ranks.rank == 0:
            log.info("Turning off %s: %s." if kernel == "off" else "Using %s: %s.", feature, why)


def best_seconds(run: Callable[[], object]) -> float:
    """The first run may have to compile a kernel, or read the weights from disk."""
    return min(host_seconds(run) for _ in range(2))


def break_even(cpu_seconds: Callable[[int], float], stream_seconds: Callable[[int], float], most: int) -> int:
    """Return the fewest tokens for which streaming a layer beats the CPU, or `most` + 1 if it never does."""
    tokens = min(MIN_STEP_TOKENS, most)
    while (ratio := stream_seconds(tokens) / cpu_seconds(tokens)) >= 1:
        if tokens == most:
            return most + 1
        tokens = min(2 * tokens, most)
    return max(tokens // 2 + 1, int(tokens * ratio))  # The CPU's time grows with the tokens, and a copy's does not.
