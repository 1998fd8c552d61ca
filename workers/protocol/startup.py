"""What a group is started with, what is known of its model, and how a start fails."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

STACK_BYTES = 512 << 20  # For threads that hold grammars. llguidance recurses along every chain of references.
DRAFTERS = ("auto", "off", "ngram", "mtp")  # Any other --speculate names a model.
MIN_MIXED_PREFILL = 160
CPU_STEP_TOKENS = 1024
GPU_STEP_TOKENS = 8192
MAX_DRAFTS = 15  # The most drafts for one sequence in one step.
BELOW = "below:"  # `--cpu-experts below:N` counts the dense layers too, as llama.cpp's --n-cpu-moe does.
NO_TOWER = "This model has no vision tower."


class StartupError(Exception):
    """The server cannot start. The message is one line that names the cause and the way out."""


class AdapterError(StartupError):
    """An adapter cannot be served. The message is one line that names what cannot be applied."""


@dataclass(frozen=True)
class Options:
    """How a group runs. The fields are the flags of the same names; `model` is None for the demo."""

    model: str | None = None
    dtype: str = "auto"
    kernels: str = "auto"
    cache_tokens: int | None = None
    max_context: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    tensor_parallel: int = 1
    device: str = "cpu"
    step_timeout: float = 120.0
    revision: str | None = None
    hf_token: str | None = field(default=None, repr=False, compare=False)
    trust_remote_code: bool = False
    shard_cache: bool = False
    spill_dir: str | None = None
    spill_gb: float = 50.0
    nccl: tuple[tuple[str, str], ...] = ()  # The ranks' NCCL_* variables.
    quantization: str | None = None
    cpu_experts: int | str | None = None  # "all", a count of MoE layers, or "below:N". None lets a GPU's ranks choose.
    expert_streaming_threshold: int | None = None  # For these two, None decides at the start, and 0 is off.
    expert_cache_gb: float | None = None
    kv_cache_dtype: str = "auto"
    speculate: str = "auto"
    fp8_activations: bool = True
    gpu_memory_utilization: float | None = None
    pipeline_parallel: int = 1
    data_parallel_attention: bool = False
    override_kv: tuple[str, ...] = ()  # Each is KEY=TYPE:VALUE, as for llama.cpp.
    enable_prefix_caching: bool = True
    enforce_eager: bool = False
    deterministic: bool | None = None  # None keeps the promise wherever the CPU kernels can.
    host_cache_gb: float | None = None
    enable_return_routed_experts: bool = False
    training_api: bool = False
    enable_lora: bool = False
    max_loras: int = 8
    max_lora_rank: int = 16
    lora_target_modules: tuple[str, ...] = ()
    language_model_only: bool = False
    threads: int | None = None

    @property
    def ranks(self) -> int:
        """The count of ranks in a group."""
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    @property
    def has_tiers(self) -> bool:
        """Whether pages are kept beneath the ranks' own memory."""
        return self.enable_prefix_caching and bool(self.host_cache_gb != 0 or self.spill_dir)

    @property
    def draft_model(self) -> str | None:
        return None if self.speculate in DRAFTERS else self.speculate

    @property
    def decode_rows(self) -> int:
        """The most tokens in a step of decodes. Drafts use what the sequences leave of it."""
        if self.speculate == "off":
            return self.max_num_seqs
        wanted = max(1 + MAX_DRAFTS, min(4 * self.max_num_seqs, 256))
        return max(self.max_num_seqs, min(wanted, self.step_tokens))

    @property
    def on_cpu_kernels(self) -> bool:
        return self.kernels == "cpu" or (self.kernels == "auto" and self.device == "cpu")

    @property
    def all_on_gpu(self) -> bool:
        return self.device == "cuda" and not self.cpu_experts

    @property
    def streams_experts(self) -> bool:
        return self._copies_experts(self.expert_streaming_threshold)

    @property
    def caches_experts(self) -> bool:
        return self._copies_experts(self.expert_cache_gb)

    @property
    def step_tokens(self) -> int:
        """With --cpu-experts, the start may lower the default."""
        prefills_on_gpu = self.all_on_gpu or self.streams_experts
        return self.max_num_batched_tokens or (GPU_STEP_TOKENS if prefills_on_gpu else CPU_STEP_TOKENS)

    @property
    def mixed_prefill(self) -> int:
        """The prefill tokens in a step with decodes. Far fewer make a GPU read every expert, so more are cheap."""
        if self.streams_experts:  # Its steps take many seconds, which no running reply should wait for.
            return MIN_MIXED_PREFILL
        return max(MIN_MIXED_PREFILL, self.step_tokens // (4 if self.all_on_gpu else 8))

    def _copies_experts(self, setting: float | None) -> bool:
        is_asked = self.device == "cuda" if setting is None else setting > 0
        return is_asked and bool(self.cpu_experts) and not self.on_cpu_kernels


@dataclass(frozen=True, slots=True)
class Vision:
    """How a model takes images."""

    family: str  # The model_type of config.json.
    placeholder: str  # What a chat template writes once for each image.
    token: int  # The placeholder's ID.
    config: str  # The tower's and the projector's settings, as JSON.
    processor: str  # The image processor's settings, as JSON.

    @property
    def digest(self) -> str:
        """A name for the settings that turn a picture into the tower's inputs."""
        return hashlib.sha256(f"{self.family} {self.processor}".encode()).hexdigest()[:32]


@dataclass(frozen=True, slots=True)
class ModelFacts:
    """What the ingress needs to know of a checkpoint."""

    folder: str  # The folder of the model's tokenizer.
    commit: str | None  # The model's commit on the hub.
    vocabulary: int
    context: int
    end_tokens: tuple[int, ...]
    generation: dict[str, Any]  # generation_config.json
    vision: Vision | None = None
    no_vision: str = NO_TOWER  # If `vision` is None, a sentence that says why.
