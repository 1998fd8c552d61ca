"""The flags of vLLM, SGLang and llama.cpp, and how each is handled. docs/migrating.md shows the same table.

A row lists its flags in one string. `--flag=` takes a value, `--flag=...` takes several, and `--flag` is a switch.
`--flag-*` stands for every flag with that prefix that has no row of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from latentserve.cluster.settings.foreign_values import (
    CHECKPOINT_FORMATS,
    NOT_GIVEN,
    all_layers,
    device_for_layers,
    gguf_repository,
    is_off,
    is_several_ranks,
    layers_below,
    synonyms,
    traces_endpoint,
)


@dataclass(frozen=True, slots=True)
class Alias:
    """Flags for one of our settings. Our own flag is listed if it also takes their values."""

    flags: str
    setting: str  # `name.key` is one key of a JSON object.
    convert: Callable[[Any], Any] | None = None
    note: str = ""  # It is printed if `convert` changes the value to anything but False. `{}` is the new value.


@dataclass(frozen=True, slots=True)
class Ignored:
    """Flags that are accepted with a note. Ignoring them must change neither replies nor access."""

    flags: str
    reason: str


@dataclass(frozen=True, slots=True)
class Refused:
    """Flags that stop the start, unless they are switched off or have a value in `unless`."""

    flags: str
    instead: str
    unless: tuple[str, ...] = ()


Row = Alias | Ignored | Refused
ON_RAY = "Join the machines to one Ray, and run one command with --address auto --nodes N."
PENALTIES = "A penalty here has no window of 64 tokens. To set one all the same, use --override-generation-config."

TABLE: tuple[Row, ...] = (
    Alias("--model= --model-path= -m=", "model"),
    Alias("--hf-repo= -hf= -hfr=", "model", gguf_repository),
    Alias("--alias= -a=", "served_model_name", lambda names: str(names).split(",")),
    Alias("--lora-paths=...", "lora_modules"),
    Alias("--max-loras-per-batch=", "max_loras"),
    Alias("--tensor-parallel-size= --tp-size= --tp= -tp=", "tensor_parallel"),
    Alias("--data-parallel-size= --dp-size= --dp= -dp=", "groups"),
    Alias("--pipeline-parallel-size= --pp-size= --pp= -pp=", "pipeline_parallel"),
    Alias(
        "--attention-data-parallel-size= --attn-dp-size=",
        "data_parallel_attention",
        is_several_ranks,
        "is taken as --data-parallel-attention, which uses all of a stage's ranks.",
    ),
    Alias("--mem-fraction-static=", "gpu_memory_utilization"),
    Alias(
        "--decode-context-parallel-size= --dcp-size= -dcp=",
        "shard_cache",
        is_several_ranks,
        "is taken as --shard-cache, which uses all of a group's ranks.",
    ),
    Alias("--max-model-len= --context-length=", "max_context", synonyms({"auto|-1": None})),
    Alias("--ctx-size= -c=", "max_context", synonyms({"0": None})),
    Alias("--parallel= -np=", "max_num_seqs", synonyms({"-1": NOT_GIVEN})),
    Alias("--n-predict= --predict= -n=", "max_output_tokens", synonyms({"-1|-2": None})),
    Alias("--threads= -t=", "threads", synonyms({"0|-1": None})),
    Alias(
        "--n-gpu-layers= --gpu-layers= -ngl=",
        "device",
        device_for_layers,
        "is read only for whether it is 0. A GPU runs every layer, and experts that do not fit go to the host.",
    ),
    Alias("--n-cpu-moe= -ncmoe=", "cpu_experts", layers_below),
    Alias("--cpu-moe -cmoe", "cpu_experts", all_layers),
    Alias("--chat-template-file=", "chat_template"),
    Alias("--temp= --temperature=", "override_generation_config.temperature"),
    Alias("--top-k=", "override_generation_config.top_k"),
    Alias("--top-p=", "override_generation_config.top_p"),
    Alias("--min-p=", "override_generation_config.min_p"),
    Alias("--max-running-requests=", "max_num_seqs"),
    Alias("--max-queued-requests=", "max_waiting"),
    Alias("--limit-mm-data-per-request=", "limit_mm_per_prompt"),
    Alias("--max-total-tokens=", "cache_tokens"),
    Alias(
        "--chunked-prefill-size=",
        "max_num_batched_tokens",
        synonyms({"-1": None}),
        "is ignored. Prefill is always chunked.",
    ),
    Alias("--dtype=", "dtype", synonyms({"half|bf16": "bfloat16", "float|fp32": "float32"}), "is taken as {}."),
    Alias(
        "--kv-cache-dtype=",
        "kv_cache_dtype",
        synonyms({"fp8_(e4m3|e5m2|ds_mla)": "fp8", "bf16|bfloat16": "auto"}),
        "is taken as {}. The cache is in e4m3 with fp8, and in --dtype with auto.",
    ),
    Alias(
        "--quantization= --quant= -q=",
        "quantization",
        synonyms({CHECKPOINT_FORMATS: None}),
        "is ignored. A checkpoint's own format is read from its files.",
    ),
    Alias("--speculative-config= -sc=", "speculative_config"),
    Alias("--speculative-algorithm= --speculative-algo= --spec-method=", "speculative_config.method"),
    Alias(
        "--speculative-draft-model-path= --speculative-draft-model= --speculative-model= --spec-model= "
        "--spec-draft-model= --model-draft= -md=",
        "speculative_config.model",
    ),
    Alias("--disable-radix-cache", "enable_prefix_caching", is_off),
    Alias("--disable-cuda-graph", "enforce_eager"),
    Alias("--random-seed=", "seed"),
    Alias("--api-server-count= -asc= --tokenizer-worker-num=", "ingress_replicas"),
    Alias("--fastapi-root-path=", "root_path"),
    Alias("--watchdog-timeout=", "step_timeout"),
    Alias("--shutdown-timeout=", "drain_timeout"),
    Alias(
        "--log-level= --uvicorn-log-level=",
        "log_level",
        synonyms({"trace": "debug", "warn": "warning", "critical|fatal": "error"}),
    ),
    Alias("--otlp-traces-endpoint=", "otlp_endpoint", traces_endpoint),
    Ignored(
        "--enable-auto-tool-choice --tool-call-parser= --reasoning-parser= --enable-reasoning",
        "The formats of tool calls and reasoning are recognised from the model.",
    ),
    Ignored(
        "--tokenizer-mode= --config-format= --chat-template-content-format= --model-impl=",
        "The checkpoint's files say how it is read.",
    ),
    Ignored("--prefix-caching-hash-algo=", "Pages are always named by a cryptographic hash."),
    Ignored(
        "--enable-chunked-prefill --enable-mixed-chunk --max-prefill-tokens= --long-prefill-token-threshold= "
        "--max-num-partial-prefills= --max-long-partial-prefills=",
        "Prefill is always chunked, within --max-num-batched-tokens.",
    ),
    Ignored(
        "--scheduling-policy= --schedule-policy= --schedule-conservativeness= --async-scheduling "
        "--disable-overlap-schedule --num-scheduler-steps= --stream-interval=",
        "There is one scheduler, and it always honours a request's priority.",
    ),
    Ignored(
        "--block-size= --page-size= --swap-space= --disable-hybrid-kv-cache-manager",
        "The cache has pages of 16 tokens, and a preempted sequence is recomputed.",
    ),
    Ignored(
        "--enable-hierarchical-cache --hicache-write-policy= --hicache-io-backend= --hicache-mem-layout=",
        "Pages are written through to host memory by default; --host-cache-gb sets how much.",
    ),
    Ignored(
        "--enable-expert-parallel -ep --expert-parallel-size= --ep-size= --ep= --enable-ep-moe --enable-deepep-moe "
        "--enable-eplb --eplb-config= --all2all-backend= --moe-a2a-backend= --deepep-mode= --moe-dense-tp-size= "
        "--enable-ep-weight-filter --eplb-algorithm= --ep-dispatch-algorithm= --ep-num-redundant-experts= "
        "--enable-two-batch-overlap --enable-dbo",
        "The experts are always sharded across a group's ranks.",
    ),
    Ignored("--enable-dp-attention --enable-dp-lm-head", "A data-parallel size above 1 decides what it means."),
    Ignored(
        "--distributed-executor-backend= --data-parallel-backend= -dpb= --disable-custom-all-reduce --dist-timeout= "
        "--enable-p2p-check --enable-symm-mem --enable-nccl-nvls --numa-bind --disable-frontend-multiprocessing",
        "Ray places the ranks, and they choose how to connect.",
    ),
    Ignored(
        "--compilation-config= -cc= --optimization-level= -O= --performance-mode= "
        "--max-seq-len-to-capture= --max-cudagraph-capture-size= --cudagraph-capture-sizes=... --cuda-graph-bs=... "
        "--cuda-graph-max-bs= --enable-torch-compile --torch-compile-max-bs= --skip-server-warmup --warmup",
        "Graphs and warm-up are automatic; --enforce-eager turns graphs off.",
    ),
    Ignored(
        "--attention-backend= --attention-config= -ac= --prefill-attention-backend= --decode-attention-backend= "
        "--nsa-prefill-backend= --nsa-decode-backend= --enable-flashinfer-mla --moe-backend= --moe-runner-backend= "
        "--linear-backend= --sampling-backend= --kernel-config= --enable-flashinfer-autotune "
        "--enable-flashinfer-allreduce-fusion --disable-shared-experts-fusion",
        "The fastest kernels that load are used, unless --kernels names others.",
    ),
    Ignored(
        "--num-speculative-tokens= --spec-tokens= --speculative-num-steps= --speculative-num-draft-tokens= "
        "--speculative-eagle-topk= --ngram-prompt-lookup-max= --ngram-prompt-lookup-min=",
        "The draft length tunes itself.",
    ),
    Ignored("--calculate-kv-scales", "An FP8 cache always computes the scales of each row."),
    Ignored("--guided-decoding-backend= --grammar-backend=", "Structured output always uses llguidance."),
    Ignored(
        "--mm-encoder-tp-mode= --mm-processor-cache-gb= --mm-processor-cache-type= --skip-mm-profiling",
        "A group's first rank runs the vision tower, and sizes its own cache of encoded images.",
    ),
    Ignored(
        "--model-loader-extra-config= --safetensors-load-strategy= --max-parallel-loading-workers= --use-tqdm-on-load",
        "Each rank reads its own shard of the weights.",
    ),
    Ignored(
        "--enable-metrics --disable-log-stats --enable-prompt-tokens-details --enable-cache-report "
        "--enable-request-id-headers",
        "/metrics, cached tokens in usage and request IDs are always on.",
    ),
    Ignored(
        "--enable-log-requests --disable-log-requests --log-requests --log-requests-level= --max-log-len= "
        "--disable-uvicorn-access-log --log-level-http= --decode-log-interval= --enable-log-outputs",
        "A request is one line of the log, without its text; --log-level sets how much is logged.",
    ),
    Ignored(
        "--max-cpu-loras= --max-loaded-loras= --lora-dtype= --fully-sharded-loras --specialize-active-lora "
        "--enable-mixed-moe-lora-format --lora-split-k-reduction= --lora-extra-vocab-size= --lora-backend= "
        "--lora-eviction-policy= --max-lora-chunk-size= --max-expert-lora-rank=",
        "Every loaded adapter stays in host memory, and --max-loras and --max-lora-rank size the room on the device.",
    ),
    Ignored("--enable-trace", "Spans are sent whenever --otlp-endpoint is given."),
    Ignored("--jinja", "The model's chat template is always used."),
    Ignored("--kv-unified -kvu", "Sequences always share one cache. With it, --ctx-size is not divided by --parallel."),
    Ignored(
        "--flash-attn* -fa* --batch-size= -b= --ubatch-size= -ub= --threads-batch= -tb= --cont-batching -cb --mmap "
        "--mlock --numa= --metrics",
        "Kernels, batches and the placement of memory are chosen here, and /metrics is always on.",
    ),
    Ignored("--prio= --prio-batch=", "The ranks have the priority of the Ray that runs them; set it with nice."),
    Ignored("--fit= -fit=", "Experts that do not fit always go to the host, unless --cpu-experts is given."),
    Ignored("--cache-reuse=", "A cached prefix is always reused, and later parts of a prompt are never shifted."),
    Ignored("--webui --ui", "The page is always served, and can do only what the API allows its user."),
    Refused("--context-shift", "A reply ends when the context is full. Shorten the history in the client."),
    Refused(
        "--reasoning-format=",
        "A chat's reasoning is always in reasoning_content. For the unparsed text, use /v1/completions.",
        unless=("auto", "deepseek"),
    ),
    Refused("--reasoning-budget=", "Send thinking_token_budget with each request.", unless=("-1",)),
    Refused("--repeat-penalty=", PENALTIES, unless=("1", "1.0")),
    Refused("--presence-penalty= --frequency-penalty=", PENALTIES, unless=("0", "0.0")),
    Refused("--mmproj= -mm=", "A GGUF is served for text alone. For images, give the model in safetensors."),
    Refused("--override-tensor= -ot=", "Keep experts in host memory with --cpu-moe or --n-cpu-moe N."),
    Refused("--hf-file= -hff=", "Give the file's name as the tag: -hf OWNER/REPO:FILE."),
    Refused("--cache-type-k= -ctk= --cache-type-v= -ctv=", "Use --kv-cache-dtype fp8.", unless=("f16", "bf16")),
    Refused(
        "--split-mode= -sm= --tensor-split= -ts= --main-gpu= -mg=",
        "Choose the GPUs with CUDA_VISIBLE_DEVICES. They get equal parts, by --tensor-parallel or --pipeline-parallel.",
    ),
    Refused("--cpu-mask=", "Choose the cores with taskset."),
    Refused(
        "--prefill-context-parallel-size= -pcp= --attention-context-parallel-size= --attn-cp-size=",
        "Prefill is divided by heads. Use --tensor-parallel.",
        unless=("1",),
    ),
    Refused("--nnodes=", ON_RAY, unless=("1",)),
    Refused("--node-rank=", ON_RAY, unless=("0",)),
    Refused(
        "--dist-init-addr= --nccl-init-addr= --master-addr= --master-port= --headless --data-parallel-*",
        ON_RAY,
    ),
    Refused("--base-gpu-id= --device-ids=", "Choose the GPUs with CUDA_VISIBLE_DEVICES."),
    Refused(
        "--kv-transfer-config=",
        "Groups share one cache with no connector; size it with --host-cache-gb and --spill-dir. "
        "To separate prefill from decode, run one command with --prefill-groups N.",
    ),
    Refused(
        "--disaggregation-mode=",
        "One command runs both sides, with no proxy: give it --prefill-groups N.",
        unless=("null",),
    ),
    Refused(
        "--disaggregation-prefill-pp= --disaggregation-decode-tp= --disaggregation-decode-dp=",
        "Split prefill groups with --prefill-tensor-parallel and --prefill-pipeline-parallel, "
        "and the others with the usual flags.",
    ),
    Refused(
        "--disaggregation-* --num-reserved-decode-tokens=",
        "With --prefill-groups N, pages travel through the nodes' caches over TCP, with nothing to set up.",
    ),
    Refused(
        "--hicache-size= --hicache-ratio= --kv-offloading-size=",
        "Size the cache in host memory with --host-cache-gb, which counts for a whole node.",
    ),
    Refused(
        "--enable-lmcache --hicache-* --kv-offloading-*",
        "Groups fetch from every node's cache with no other server. Add a disk tier with --spill-dir and --spill-gb.",
        unless=("native",),
    ),
    Refused("--kv-cache-memory-bytes= --num-gpu-blocks-override=", "Size the cache with --cache-tokens."),
    Refused("--cpu-offload-gb= --kt-*", "Keep experts in host memory with --cpu-experts.", unless=("0",)),
    Refused("--ssl-* --enable-ssl-refresh", "HTTP is not encrypted here. Put a TLS proxy in front."),
    Refused("--uds= --grpc --grpc-*", "Only HTTP over TCP is served, on --host and --port."),
    Refused(
        "--middleware= --disable-fastapi-docs --allow-credentials --allowed-methods= --allowed-headers=",
        "Do that in a proxy in front. For browsers, --allowed-origins is enough.",
    ),
    Refused("--admin-api-key=", "List the key in --api-key-file, with `admin: true`."),
    Refused(
        "--default-mm-loras= --enable-tower-connector-lora --enable-lora-embedding-modules --enable-moe-shared-loras "
        "--max-lora-cls-labels=",
        "Adapters are peft's, and apply to a text model's linear layers.",
    ),
    Refused(
        "--hf-overrides= --json-model-override-args= --rope-scaling= --rope-theta= --hf-config-path= "
        "--disable-sliding-window",
        "Make the change in config.json, in a local copy of the model.",
    ),
    Refused(
        "--tokenizer= --tokenizer-path= --tokenizer-revision= --code-revision= --skip-tokenizer-init",
        "The tokenizer is the model's own. For another, put its files in a local copy of the model.",
    ),
    Refused(
        "--default-chat-template-kwargs= --chat-template-kwargs=",
        "Send chat_template_kwargs with each request, or set them in a --chat-template.",
    ),
    Refused(
        "--generation-config= --sampling-defaults= --preferred-sampling-params=",
        "Sampling defaults are the checkpoint's. Change them with --override-generation-config.",
        unless=("auto", "model"),
    ),
    Refused(
        "--tool-parser-plugin= --reasoning-parser-plugin= --logits-processors=... --structured-outputs-config=",
        "Parsers, logit processors and grammars are built in, and each request chooses among them.",
    ),
    Refused("--additional-config=", "It is for vLLM's hardware plugins. Leave it out."),
    Refused("--allow-auto-truncate", "Shorten long prompts in the client."),
    Refused("--enable-force-include-usage", "Send stream_options.include_usage with each request."),
    Refused("--response-role=", "A reply's role is always assistant.", unless=("assistant",)),
    Refused("--enable-server-load-tracking", "Read the load from /v1/cluster or /metrics."),
    Refused("--download-dir=", "Set HF_HUB_CACHE to that folder."),
    Refused(
        "--load-format=",
        "Give a model in safetensors or GGUF; the format is read from its files.",
        unless=("auto", "hf", "safetensors", "fastsafetensors", "gguf", "mistral"),
    ),
    Refused(
        "--task= --runner= --convert= --is-embedding",
        "Only text generation is served. Keep another server for embeddings and scores.",
        unless=("auto", "generate", "none"),
    ),
    Refused(
        "--enable-sleep-mode --enable-memory-saver --weight-transfer-config=",
        "Give --training-api, which offers sleep and weight updates to admins.",
    ),
)
