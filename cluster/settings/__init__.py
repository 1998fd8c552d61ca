"""Declares every setting. Each is a flag, a key of the --config file and a LATENTSERVE_* variable."""

import dataclasses
import ipaddress
import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, SecretStr, StringConstraints
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from latentserve.cluster.parameters import ANY_CASE, LOGPROBS_CEILING, MAX_LOGPROBS
from latentserve.cluster.settings.adapters import LoraModule, module_list
from latentserve.cluster.settings.profiler import ProfilerConfig
from latentserve.cluster.settings.urls import collector_url, host_names, media_domains, origins, path_prefix
from latentserve.cluster.settings.values import (
    MAX_IMAGES,
    drafter_name,
    duration,
    layer_count,
    media_limits,
    one_or_many,
    postgresql_url,
    sampling_values,
    template_text,
    token_count,
)
from latentserve.workers.protocol.messages import VERSION
from latentserve.workers.protocol.startup import Options, StartupError

APP_NAME = "latentserve"  # The application's name in Ray Serve.
DEMO_NAME = "latentserve-demo"
MAX_GROUPS = 1024
PILLOW_PIXELS = 178_956_970  # Pillow opens no larger image.
MODEL_FORMS = "A hub ID, a folder, a GGUF file, or OWNER/REPO:Q4_K_M for a GGUF on the hub"
Verbatim = Annotated[str, StringConstraints(strip_whitespace=False)]
Tokens = Annotated[int | None, BeforeValidator(token_count)]
Names = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], NoDecode, BeforeValidator(one_or_many)]
Keys = Annotated[tuple[Annotated[SecretStr, Field(min_length=1)], ...], NoDecode, BeforeValidator(one_or_many)]
# An entry of `models` may set these. A change to these alone is applied while serving.
PER_MODEL = {field.name for field in dataclasses.fields(Options)} - {"host_cache_gb", "training_api"} | {
    "served_model_name", "groups", "min_groups", "max_groups", "scale_down_delay", "rank_cpus", "max_output_tokens",
    "max_logprobs", "logprobs_mode", "return_tokens_as_token_ids", "exclude_tools_when_tool_choice_none",
    "max_waiting", "override_generation_config", "chat_template", "force_think", "seed", "lora_modules",
    "prefill_groups", "prefill_tensor_parallel", "prefill_pipeline_parallel", "prefill_threshold",
    "limit_mm_per_prompt", "max_image_bytes", "max_image_pixels",
}  # fmt: skip


def count(default: int | None, description: str) -> Any:
    return Field(default, ge=1, description=description)


def seconds(default: float, description: str) -> Any:
    return Field(default, gt=0, allow_inf_nan=False, description=description)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="LATENTSERVE_",
        env_ignore_empty=True,
        str_strip_whitespace=True,
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
    )

    model: str | None = Field(None, description=f"{MODEL_FORMS}. Without one, the demo model.")
    revision: str | None = Field(None, description="A hub model's branch, tag or commit.")
    hf_token: SecretStr | None = Field(None, description="For a gated model. By default this machine's own.")
    trust_remote_code: bool = Field(False, description="Run the checkpoint's tokenizer code, if it has no other.")
    override_kv: Names = Field((), description="Set a GGUF file's metadata, as KEY=TYPE:VALUE. Repeatable.")
    served_model_name: Names = Field((), description="What clients call the model. Repeatable; replies give the first.")
    lora_modules: Annotated[tuple[LoraModule, ...], NoDecode, BeforeValidator(module_list)] = Field(
        (), description="LoRA adapters that a request may name as its model, each as NAME=PATH. Repeatable."
    )
    enable_lora: bool = Field(False, description="Keep room for adapters. --lora-modules turns this on.")
    max_loras: int = Field(8, ge=1, le=256, description="Adapters in one step. Any more take turns.")
    max_lora_rank: int = Field(16, ge=1, le=1024, description="The highest rank of an adapter.")
    lora_target_modules: Names = Field((), description="Keep room for adapters only in these modules. Repeatable.")
    host: str = Field("127.0.0.1", min_length=1, description="The address to listen on.")
    port: int = Field(8000, ge=1, le=65535, description="The port to listen on.")
    api_key: Keys = Field((), description="A key that clients may send, with every right. Repeatable.")
    api_key_file: str | None = Field(None, min_length=1, description="A YAML list of named keys, read as it changes.")
    insecure_no_api_key: bool = Field(False, description="Listen beyond loopback with no key.")
    allowed_origins: Annotated[tuple[str, ...], NoDecode, BeforeValidator(origins)] = Field(
        (), description="Origins whose pages may call from a browser, or *. Repeatable, or a list."
    )
    allowed_hosts: Annotated[tuple[str, ...], NoDecode, BeforeValidator(host_names)] = Field(
        (), description="Names that clients or a proxy may call a server with no key by, or *. Repeatable, or a list."
    )
    allowed_media_domains: Annotated[tuple[str, ...], NoDecode, BeforeValidator(media_domains)] = Field(
        (), description="Hosts that images may be fetched from. By default none. Repeatable, or a list."
    )
    root_path: Annotated[str, AfterValidator(path_prefix)] = Field(
        "", description="The prefix that a proxy serves this under, whether or not it strips it."
    )
    address: str | None = Field(None, description="A Ray to join, such as `auto`. Without one, the server's own.")
    nodes: int = count(1, "Nodes to wait for before deploying.")
    metrics_port: int | None = Field(
        None, ge=1, le=65535, description="The metrics port of the embedded Ray. By default 8080."
    )
    ingress_replicas: int = count(1, "Processes that speak HTTP and turn text into tokens.")
    groups: int = Field(1, ge=1, le=MAX_GROUPS, description="Copies of the model, each on ranks of its own.")
    min_groups: int | None = Field(None, ge=0, le=MAX_GROUPS, description="With --max-groups. By default 1.")
    max_groups: int | None = Field(None, ge=1, le=MAX_GROUPS, description="Let the number of groups follow the queue.")
    scale_down_delay: float = seconds(300, "Seconds that a group must be spare before it is removed.")
    prefill_groups: int = Field(0, ge=0, le=MAX_GROUPS, description="Further copies, which compute the long prompts.")
    prefill_tensor_parallel: int | None = count(
        None, "--tensor-parallel of a prefill group. By default it has as many ranks in all as the other groups."
    )
    prefill_pipeline_parallel: int | None = count(None, "--pipeline-parallel of a prefill group. By default the same.")
    prefill_threshold: Tokens = count(
        None, "Uncached tokens that send a prompt to a prefill group. By default 2048 on GPUs, and 512 on CPUs."
    )
    rank_cpus: float | None = Field(None, gt=0, le=1024, description="CPUs that a rank without a GPU reserves.")
    device: Annotated[Literal["auto", "cpu", "cuda"], ANY_CASE] = Field(
        "auto", description="Where ranks run: auto, cpu or cuda."
    )
    tensor_parallel: int | None = count(
        None, "Ranks in a group, or in each of its stages. By default all the GPUs, or NUMA nodes, are used."
    )
    pipeline_parallel: int = count(1, "Stages in a group, each with a run of the layers. For nodes with no fast link.")
    data_parallel_attention: bool = Field(
        False, description="Give each sequence to one rank, so that N ranks hold N times the tokens."
    )
    dtype: Annotated[Literal["auto", "bfloat16", "float32"], ANY_CASE] = Field(
        "auto", description="The type of the weights and the cache: auto, bfloat16 or float32."
    )
    quantization: Annotated[Literal["int4", "int8", "fp8"] | None, ANY_CASE] = Field(
        None, description="Quantize a 16-bit checkpoint as it loads: int4, int8 or fp8."
    )
    cpu_experts: Annotated[int | str | None, BeforeValidator(layer_count)] = Field(
        None, description="Run the experts of all, or of the first N, MoE layers on the CPU. By default as few as fit."
    )
    expert_streaming_threshold: int | None = Field(
        None, ge=0, description="Stream CPU experts to the GPU in steps of at least this many tokens. 0 is off."
    )
    expert_cache_gb: float | None = Field(
        None, ge=0, le=1e6, description="GPU memory for each rank's most used CPU experts, in GB. 0 is off."
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="CPU threads that a group's ranks share on each node. By default one a core."
    )
    speculate: Annotated[str, BeforeValidator(drafter_name)] = Field(
        "auto", min_length=1, description="What drafts tokens: auto, off, ngram, mtp, or a smaller model."
    )
    kernels: Annotated[Literal["auto", "reference", "cpu", "triton", "flashinfer"], ANY_CASE] = Field(
        "auto", description="auto, reference, cpu, triton or flashinfer."
    )
    fp8_activations: bool = Field(True, description="On a GPU, let FP8 and NVFP4 weights take quantized activations.")
    enforce_eager: bool = Field(False, description="Run every step call by call, with no CUDA graphs or CPU replays.")
    deterministic: bool | None = Field(
        None, description="Make a seeded reply the same bits in any batch. By default on where the CPU kernels can."
    )
    gpu_memory_utilization: float | None = Field(
        None, gt=0, le=1, description="The share of each GPU's memory to use. By default nearly all that is free."
    )
    cache_tokens: Tokens = count(None, "Tokens that a group's cache holds. By default sized from free memory.")
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], ANY_CASE] = Field(
        "auto", description="auto keeps the cache in --dtype; fp8 quantizes it, and holds nearly twice the tokens."
    )
    enable_prefix_caching: bool = Field(True, description="Let a request reuse the cached prefixes of earlier ones.")
    shard_cache: bool = Field(False, description="Keep one copy of the cache in a group, not one on each rank.")
    host_cache_gb: float | None = Field(
        None, ge=0, le=1e6, description="Host memory for each node's cache, in GB. By default up to a quarter of it."
    )
    spill_dir: str | None = Field(None, min_length=1, description="A folder for reusable pages, on each node.")
    spill_gb: float = Field(50, gt=0, le=1e9, description="The most that --spill-dir holds, in GB.")
    cache_api: bool = Field(False, description="Let clients read and edit the cache.")
    training_api: bool = Field(False, description="Let admins update the weights, and pause, abort and sleep.")
    data_dir: str | None = Field(None, min_length=1, description="The folder for conversations, on the head.")
    database_url: Annotated[SecretStr | None, AfterValidator(postgresql_url)] = Field(
        None, description="A PostgreSQL for conversations, in place of --data-dir."
    )
    retention: Annotated[float | None, BeforeValidator(duration)] = Field(
        None, ge=1, le=1e10, description="Delete stored objects that have not changed for this long, such as 30d."
    )
    max_context: Tokens = count(None, "Tokens in a prompt and its reply together. By default the model's.")
    max_num_seqs: int = count(256, "Sequences that a group runs at once.")
    max_num_batched_tokens: Tokens = count(
        None, "Tokens in one step. By default 8192 on GPUs, and 1024 on CPUs or with --cpu-experts."
    )
    max_output_tokens: Tokens = count(None, "Tokens in one reply. By default only the context limits it.")
    language_model_only: bool = Field(False, description="Skip the vision tower, and take no images.")
    limit_mm_per_prompt: Annotated[dict[str, NonNegativeInt], NoDecode, BeforeValidator(media_limits)] = Field(
        {"image": MAX_IMAGES}, description='Images in one prompt, as JSON: {"image": 4}. 0 is --language-model-only.'
    )
    max_image_bytes: Annotated[int, BeforeValidator(token_count)] = Field(
        20 << 20, ge=1, le=128 << 20, description="Bytes in one image's file."
    )
    max_image_pixels: Annotated[int, BeforeValidator(token_count)] = Field(
        64 << 20, ge=1, le=PILLOW_PIXELS, description="One image's width times its height."
    )
    max_waiting: int = Field(4096, ge=0, description="Sequences that may wait before requests get a 429.")
    max_logprobs: Annotated[int, AfterValidator(lambda most: LOGPROBS_CEILING if most < 0 else most)] = Field(
        MAX_LOGPROBS, ge=-1, le=LOGPROBS_CEILING, description="Top logprobs that a request may ask for. -1 is 1024."
    )
    logprobs_mode: Annotated[Literal["raw_logprobs", "processed_logprobs"], ANY_CASE] = Field(
        "raw_logprobs", description="raw_logprobs, or processed_logprobs: after penalties, temperature and filters."
    )
    enable_return_routed_experts: bool = Field(False, description="Return the experts that each token was routed to.")
    return_tokens_as_token_ids: bool = Field(False, description="By default, name tokens in logprobs as token_id:N.")
    override_generation_config: Annotated[dict[str, Any], NoDecode, BeforeValidator(sampling_values)] = Field(
        {}, description='Sampling defaults that override the checkpoint\'s, as JSON: {"temperature": 0.6}.'
    )
    seed: int | None = Field(None, description="Requests with no seed take theirs from this one, in order of arrival.")
    chat_template: Annotated[Verbatim | None, BeforeValidator(template_text)] = Field(
        None, description="A Jinja file to use in place of the checkpoint's chat template."
    )
    exclude_tools_when_tool_choice_none: bool = Field(
        True, description="If off, tool_choice none shows the tools and leaves any calls as text, as vLLM does."
    )
    force_think: bool = Field(False, description="Open the think block for the model, unless the template has.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], ANY_CASE] = Field(
        "info", description="debug, info, warning or error."
    )
    log_format: Annotated[Literal["text", "json"], ANY_CASE] = Field("text", description="text or json.")
    otlp_endpoint: Annotated[str | None, AfterValidator(collector_url)] = Field(
        None, description="An OpenTelemetry collector to send spans to. Without one, none are sent."
    )
    profiler_config: Annotated[ProfilerConfig | None, NoDecode] = Field(
        None, description='Offer /start_profile and /stop_profile, as JSON: {"torch_profiler_dir": "traces"}.'
    )
    heartbeat_timeout: float = Field(10, ge=2, le=3600, description="Seconds until a silent process counts as dead.")
    step_timeout: float = seconds(120, "Seconds that one step or collective may take.")
    recovery_timeout: float = seconds(600, "Seconds that requests wait for a group to come back.")
    stall_timeout: float = seconds(600, "Seconds that nodes, a download or a load may make no progress.")
    drain_timeout: float = Field(30, ge=0, le=86400, description="Seconds that streams get to end at a stop.")
    lease: float = seconds(120, "Seconds that ranks wait for a router before they exit.")
    nccl: tuple[tuple[str, str], ...] = Field((), exclude=True)  # No flag: `settle` takes them from the environment.
    models: tuple["Settings", ...] = Field((), exclude=True)  # No flag. Each holds the server's settings too.

    def with_each_model(self, change: Callable[["Settings"], "Settings"]) -> "Settings":
        if not self.models:
            return change(self)
        return self.model_copy(update={"models": tuple(map(change, self.models))})

    def check_access(self, host: str) -> None:
        """`host` is where HTTP is served. On an existing Ray, another application may have chosen it."""
        if self.has_keys or self.insecure_no_api_key:
            return
        try:
            addresses = [str(entry[4][0]) for entry in socket.getaddrinfo(host, None)]
        except (OSError, UnicodeError) as error:
            raise StartupError(f"--host {host} is not an address here ({error}).") from error
        if not all(ipaddress.ip_address(address).is_loopback for address in addresses):
            raise StartupError(
                f"Anyone who can reach {host} could use the model; set --api-key, or --insecure-no-api-key."
            )

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.api_key_file)

    @property
    def served(self) -> tuple["Settings", ...]:
        """The settings of each model. A request that names no model gets the first."""
        return self.models or (self,)

    @property
    def hub_tokens(self) -> set[SecretStr]:
        return {each.hf_token for each in (self, *self.models) if each.hf_token}

    @property
    def names(self) -> tuple[str, ...]:
        """The names that clients call the model by."""
        return tuple(dict.fromkeys(self.served_model_name)) or (self.model or DEMO_NAME,)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def group_range(self) -> tuple[int, int]:
        """The minimum and maximum number of groups, unless `scale` is used."""
        if not self.max_groups:
            return self.groups, self.groups
        return 1 if self.min_groups is None else self.min_groups, self.max_groups

    @property
    def first_groups(self) -> int:
        """The number of groups that the model starts with."""
        return self.groups if "groups" in self.model_fields_set else self.group_range[0]

    @property
    def for_prefill(self) -> "Settings":
        """The settings that a prefill group is started with."""
        stages = self.prefill_pipeline_parallel or self.pipeline_parallel
        ranks = self.prefill_tensor_parallel or max(1, self.options.ranks // stages)
        return self.model_copy(update={"tensor_parallel": ranks, "pipeline_parallel": stages})

    @property
    def long_prompt(self) -> int:
        """The fewest uncached tokens that a prefill group is given."""
        return self.prefill_threshold or (2048 if self.options.all_on_gpu else 512)

    def each_group(self, decode_groups: int) -> list["Settings"]:
        """The settings of each group, when the model has this many decode groups. With none, it has no others."""
        return [self] * decode_groups + [self.for_prefill] * (self.prefill_groups if decode_groups else 0)

    @property
    def data_folder(self) -> Path:
        default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "latentserve")
        return Path(self.data_dir or default).expanduser()

    @property
    def identity(self) -> str:
        """The protocol version and the model. An ingress and a router work together only if theirs are equal."""
        return f"{VERSION} {self.model} {self.revision}"

    @property
    def options(self) -> Options:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(Options)}
        values["hf_token"] = self.hf_token and self.hf_token.get_secret_value()
        values["language_model_only"] = self.language_model_only or not self.limit_mm_per_prompt["image"]
        return Options(**{name: value for name, value in values.items() if value is not None})
