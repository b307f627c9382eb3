"""Every launch option, with its type, default and help. The command line is derived from here."""

# ruff: noqa: RUF009 (`option` only wraps `field`)

import re
from dataclasses import dataclass, fields
from os import PathLike
from typing import Annotated, Any, Literal, TypeAlias

from msgspec import Meta

from headrace.core import flags
from headrace.core.adapters import parse_sources
from headrace.core.conflicts import refuse_conflicts
from headrace.core.errors import LaunchError
from headrace.core.flags import checked, flag_of
from headrace.core.foreign_options import pass_over
from headrace.core.lacking import leaves_off, refuse_if_lacking
from headrace.core.request import Kind

Count: TypeAlias = Annotated[int, Meta(ge=1, lt=2**31)]
Index: TypeAlias = Annotated[int, Meta(ge=0, lt=2**31)]
Name: TypeAlias = Annotated[str, Meta(min_length=1)]
Positive: TypeAlias = Annotated[float, Meta(gt=0, le=1e9)]
Json: TypeAlias = dict[str, Any]  # also accepted as JSON text
Quantization: TypeAlias = Literal[
    "fp8", "w8a8_fp8", "w8a8_int8", "int4", "awq", "awq_marlin", "gptq", "gptq_marlin", "moe_wna16",
    "compressed-tensors", "fbgemm_fp8", "modelopt", "modelopt_fp8", "modelopt_fp4", "mxfp4",
    "w4afp8", "gguf",
]  # fmt: skip

MODEL = "model"
MEMORY = "memory and scheduling"
API = "API"
MEDIA = "images, video and audio"
SAMPLING = "sampling"
SPECULATION = "speculative decoding"
SPECIALIST = "double sparsity and multiplexing"
LORA = "LoRA"
PARALLELISM = "parallelism"
TIERS = "cache tiers and disaggregation"
TRAINING = "training"
OPERATIONS = "operations"

ENGINE_SECRETS = ("cluster_secret", "hicache_storage_url")  # a URL may hold a password
SECRETS = ("api_key", "admin_api_key", *ENGINE_SECRETS)


def option(default: Any, topic: str, help: str, *aliases: str) -> Any:
    return flags.option(default, help, *aliases, topic=topic)


@dataclass(frozen=True, init=False, repr=False)
class ServerArgs:
    """Checked launch options. `None` leaves a value to be computed, or a feature off.

    Keywords are the flags with underscores, under any of their spellings.
    """

    model_path: Name = option(None, MODEL, "a folder, a GGUF file, a Hub id or a URL", "model")
    revision: Name | None = option(None, MODEL, "a branch, tag or commit on the Hub")
    download_dir: Name | None = option(None, MODEL, "where downloads are kept")
    tokenizer_path: Name | None = option(None, MODEL, "a tokenizer other than the model's")
    tokenizer_mode: Literal["auto", "slow"] = option("auto", MODEL, "the kind of tokenizer")
    skip_tokenizer_init: bool = option(False, MODEL, "load no tokenizer: ids in, ids out")
    trust_remote_code: bool = option(False, MODEL, "run code that comes with the checkpoint")
    dtype: Literal["auto", "half", "float16", "bfloat16", "float", "float32"] = option(
        "auto", MODEL, "precision; auto keeps the checkpoint's"
    )
    context_length: Count | None = option(None, MODEL, "most tokens of prompt plus output")
    load_format: Literal["auto", "safetensors", "pt", "gguf", "remote_instance", "dummy"] = option(
        "auto", MODEL, "the weights' format; dummy makes random ones"
    )
    quantization: Quantization | None = option(
        None, MODEL, "fp8, w8a8_int8 or int4 round the weights; the others name a checkpoint's"
    )
    torchao_config: str | None = option(None, MODEL, "round them so: int8wo, int4wo-128, ...")
    remote_instance_weight_loader_seed_instance_ip: Name | None = option(
        None, MODEL, "for remote_instance: the host of the server whose weights to copy"
    )
    remote_instance_weight_loader_seed_instance_service_port: Annotated[
        int, Meta(ge=1, le=65535)
    ] = option(30000, MODEL, "its port")
    json_model_override_args: Json | None = option(None, MODEL, "a patch to the model's config")
    model_impl: Literal["auto", "headrace", "sglang", "transformers"] = option(
        "auto", MODEL, "whose model code runs; auto takes Transformers' for an unknown architecture"
    )
    enable_torch_compile: bool = option(False, MODEL, "compile the model code of Transformers")
    is_embedding: bool = option(False, MODEL, "give a vector for each prompt instead of generating")
    device: Name | None = option(None, MODEL, "cuda, xpu or cpu; detected by default")
    random_seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = option(
        None, MODEL, "the source of seeds for requests that bring none"
    )
    skip_server_warmup: bool = option(False, MODEL, "send no trial request before serving")
    watchdog_timeout: Positive = option(300.0, MODEL, "exit if a step hangs this many seconds")

    mem_fraction_static: Annotated[float, Meta(gt=0, le=1)] | None = option(
        None, MEMORY, "share of the device's memory for weights and KV", "mem_fraction"
    )
    cpu_offload_gb: Annotated[float, Meta(ge=0, le=1e6)] = option(
        0.0, MEMORY, "GiB of each GPU's weights to keep in host memory and fetch at every step"
    )
    kv_cache_dtype: Literal["auto", "fp8_e4m3", "fp8_e5m2", "bf16", "bfloat16"] = option(
        "auto", MEMORY, "precision of keys and values; auto is the model's, and fp8 takes half"
    )
    max_total_tokens: Count | None = option(None, MEMORY, "size of the KV pool")
    max_running_requests: Count | None = option(None, MEMORY, "most requests in one step")
    max_queued_requests: Count | None = option(None, MEMORY, "most that wait; others get 503")
    chunked_prefill_size: Annotated[int, Meta(ge=-1, lt=2**31)] | None = option(
        None, MEMORY, "most tokens in one step; -1 leaves that to --max-prefill-tokens"
    )
    max_prefill_tokens: Count | None = option(None, MEMORY, "most prompt tokens in one step")
    mixed_step_tokens: Count | None = option(
        None, MEMORY, "most tokens in a step while other requests are streaming"
    )
    page_size: Count = option(16, MEMORY, "tokens in one KV page")
    schedule_policy: Literal["fcfs", "lpm", "lof", "dfs-weight", "random"] = option(
        "fcfs", MEMORY, "queue order: by arrival, longest cached prefix, longest output, ..."
    )
    schedule_conservativeness: Annotated[float, Meta(ge=0, le=1e9)] = option(
        1.0, MEMORY, "higher admits fewer requests, and so preempts fewer"
    )
    enable_priority_scheduling: bool = option(False, MEMORY, "larger `priority` goes first")
    schedule_low_priority_values_first: bool = option(False, MEMORY, "smaller goes first instead")
    disable_radix_cache: bool = option(False, MEMORY, "reuse no prefixes")
    radix_eviction_policy: Literal["lru", "lfu", "slru", "priority"] = option(
        "lru", MEMORY, "which cached prefix goes first"
    )
    enable_mixed_chunk: bool = option(False, MEMORY, "no effect: prompts and decoding always mix")
    disable_overlap_schedule: bool = option(False, MEMORY, "plan no step while another runs")
    cuda_graph_max_bs_decode: Count | None = option(
        None, MEMORY, "without prefill graphs, the largest batch with a graph", "cuda_graph_max_bs"
    )
    disable_cuda_graph: bool = option(False, MEMORY, "both of the next two")
    disable_decode_cuda_graph: bool = option(False, MEMORY, "decode without CUDA graphs")
    disable_prefill_cuda_graph: bool = option(False, MEMORY, "run prompts without CUDA graphs")

    host: Name = option("127.0.0.1", API, "the address to listen on")
    port: Annotated[int, Meta(ge=0, le=65535)] = option(30000, API, "the port; 0 takes a free one")
    api_key: Name | None = option(None, API, "the bearer key of every route but the probes")
    admin_api_key: Name | None = option(None, API, "the bearer key of administrative routes")
    allow_open_admin: bool = option(False, API, "admit administration off loopback without a key")
    api_processes: Annotated[int, Meta(ge=1, le=32)] = option(
        1, API, "processes that serve HTTP on the one port", "tokenizer_worker_num"
    )
    served_model_name: Name | None = option(None, API, "the model's name; its path by default")
    chat_template: Name | None = option(
        None, API, "a Jinja file, a name from the tokenizer, or a built-in name such as chatml"
    )
    tool_call_parser: Name | None = option(None, API, "the format of calls; detected by default")
    reasoning_parser: Name | None = option(None, API, "that of reasoning; detected by default")
    enable_response_store: bool = option(False, API, "no effect: one API process always has it")
    default_chat_template_kwargs: Json | None = option(None, API, "variables for the template")
    enable_cache_report: bool = option(False, API, "no effect: cached tokens are always reported")
    stream_interval: Count = option(1, API, "least tokens in a streamed chunk")
    incremental_streaming_output: bool = option(
        False, API, "native streams send what is new, not all so far", "stream_output"
    )
    allow_auto_truncate: bool = option(False, API, "cut overlong requests instead of refusing")
    ssl_keyfile: Name | None = option(None, API, "the private key for TLS")
    ssl_certfile: Name | None = option(None, API, "the certificate for TLS")

    enable_multimodal: bool = option(False, MEDIA, "fail at launch unless media can be served")
    disable_multimodal: bool = option(False, MEDIA, "load no encoder and serve only text")
    mm_process_config: dict[Kind, Json] | None = option(None, MEDIA, "processor options by kind")
    limit_mm_data_per_request: dict[Kind, Index] | None = option(
        None, MEDIA, 'the most of each kind in a request, like {"image": 4}'
    )
    mm_cache_mb: Index = option(1024, MEDIA, "MiB for encoders' outputs, and as many for inputs")
    mm_workers: Count | None = option(None, MEDIA, "processes that decode, for each API process")
    media_timeout: Positive = option(10.0, MEDIA, "seconds in which a URL must be read")
    allowed_media_domains: list[Name] | None = option(None, MEDIA, "the only hosts to fetch from")
    allow_private_media_hosts: bool = option(False, MEDIA, "fetch from private addresses too")
    allow_local_media_files: bool = option(False, MEDIA, "let requests name this machine's files")
    no_allow_local_media_files: bool = option(False, MEDIA, "no effect: that is the default")

    sampling_defaults: Literal["model", "openai"] = option(
        "model", SAMPLING, "whether chat takes its defaults from generation_config.json"
    )
    preferred_sampling_params: Json | None = option(
        None, SAMPLING, "sampling_params for whatever a request leaves out"
    )
    grammar_backend: Literal["llguidance", "xgrammar", "outlines", "none"] = option(
        "llguidance", SAMPLING, "none refuses constraints; every other value means llguidance"
    )
    constrained_json_disable_any_whitespace: bool = option(False, SAMPLING, "compact JSON")
    disable_jump_forward: bool = option(False, SAMPLING, "sample even tokens that a grammar forces")
    custom_logit_processors: Name | None = option(
        None, SAMPLING, "NAME=module:callable,... that a request may choose by name"
    )
    enable_return_hidden_states: bool = option(False, SAMPLING, "let requests ask for them")
    enable_deterministic_inference: bool = option(
        False, SAMPLING, "make output independent of batching; the default seed becomes 42"
    )

    speculative_algorithm: Literal["EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "NGRAM"] | None = (
        option(None, SPECULATION, "how tokens are drafted")
    )
    speculative_draft_model_path: Name | None = option(
        None, SPECULATION, "the drafter's folder or Hub id", "speculative_draft_model"
    )
    speculative_num_steps: Count | None = option(None, SPECULATION, "depth of a draft")
    speculative_eagle_topk: Count | None = option(None, SPECULATION, "branches at each depth")
    speculative_num_draft_tokens: Count | None = option(None, SPECULATION, "tokens verified a step")
    disable_adaptive_speculation: bool = option(
        False, SPECULATION, "verify whole drafts, even where that is slower"
    )

    enable_double_sparsity: bool = option(
        False, SPECIALIST, "decode long contexts from a few of their keys; approximate"
    )
    ds_channel_config_path: Name | None = option(
        None, SPECIALIST, "its file, from `headrace calibrate-channels`"
    )
    ds_heavy_channel_num: Count = option(32, SPECIALIST, "channels on which keys are chosen")
    ds_heavy_token_num: Annotated[int, Meta(ge=1, le=16384)] = option(
        256, SPECIALIST, "keys that each head attends to"
    )
    ds_heavy_channel_type: Literal["qk", "q", "k"] = option(
        "qk", SPECIALIST, "whether queries, keys or both make a channel heavy"
    )
    ds_sparse_decode_threshold: Index = option(4096, SPECIALIST, "shorter rows attend to all keys")
    enable_pdmux: bool = option(
        False, SPECIALIST, "compute long prompts beside decoding, on multiprocessors of their own"
    )
    pdmux_prefill_sms: Count | None = option(None, SPECIALIST, "how many; about half by default")

    enable_lora: bool = option(False, LORA, "make room for adapters; --lora-paths does too")
    lora_paths: list[Name | Json] | dict[str, Name] | None = option(
        None, LORA, "adapters to load: PATH, NAME=PATH, or JSON with lora_name, lora_path, pinned"
    )
    max_lora_rank: Annotated[int, Meta(ge=1, le=1024)] | None = option(
        None, LORA, "the largest rank to load; by default that of --lora-paths, or else 16"
    )
    lora_target_modules: list[Name] | None = option(
        None, LORA, "what adapters may change; by default what --lora-paths do, or else all"
    )
    max_device_loras: Annotated[int, Meta(ge=1, le=1024)] = option(
        8, LORA, "adapters in one step, beside the base", "max_loras_per_batch"
    )
    max_host_loras: Count | None = option(
        None, LORA, "adapters in the host's memory; others are read again", "max_loaded_loras"
    )

    tp_size: Count = option(1, PARALLELISM, "tensor-parallel ranks", "tensor_parallel_size", "tp")
    pp_size: Count = option(1, PARALLELISM, "pipeline stages", "pipeline_parallel_size", "pp")
    ep_size: Count = option(
        1, PARALLELISM, "groups of ranks that divide the experts", "expert_parallel_size", "ep"
    )
    dp_size: Count = option(1, PARALLELISM, "replicas behind the port", "data_parallel_size", "dp")
    attn_dp_size: Count = option(
        1, PARALLELISM, "groups among the --tp-size ranks, each with its own requests and KV"
    )
    enable_dp_attention: bool = option(False, PARALLELISM, "take --dp-size to mean --attn-dp-size")
    enable_two_batch_overlap: bool = option(
        False, PARALLELISM, "compute half of a step while the other travels to its experts"
    )
    ep_num_redundant_experts: Index = option(0, PARALLELISM, "further copies in each layer")
    enable_eplb: bool = option(False, PARALLELISM, "move experts to even out the measured load")
    eplb_rebalance_num_iterations: Count = option(1000, PARALLELISM, "the steps between moves")
    enable_torch_symm_mem: bool = option(
        False, PARALLELISM, "small all-reduces go through symmetric memory", "enable_symm_mem"
    )
    load_balance_method: Literal["auto", "round_robin", "total_requests", "total_tokens"] = option(
        "auto", PARALLELISM, "how a replica or attention group is chosen; auto: by prefix and load"
    )
    base_gpu_id: Index = option(0, PARALLELISM, "the first GPU to use")
    gpu_id_step: Index = option(1, PARALLELISM, "from one rank's GPU to the next; 0 shares one")
    nnodes: Count = option(1, PARALLELISM, "machines, among which the ranks are divided")
    node_rank: Index = option(0, PARALLELISM, "which of them this is; 0 has the server")
    dist_init_addr: Name | None = option(
        None, PARALLELISM, "HOST:PORT, where node 0 waits for the others", "nccl_init_addr"
    )
    distributed_executor_backend: Literal["mp", "ray"] = option(
        "mp", PARALLELISM, "ray has a Ray cluster start the other machines' ranks"
    )

    enable_hierarchical_cache: bool = option(
        False, TIERS, "keep prefixes in host memory too", "enable_hicache"
    )
    hicache_ratio: Positive | None = option(
        None, TIERS, "its size as a multiple of the KV pool; 2 by default, if memory allows"
    )
    hicache_size: Annotated[float, Meta(ge=0, le=1e9)] = option(
        0.0, TIERS, "its size in GB instead"
    )
    hicache_write_policy: Literal["write_through", "write_through_selective", "write_back"] = (
        option(
            "write_through", TIERS, "a page is saved when computed, when first hit, or when evicted"
        )
    )
    hicache_storage_backend: Literal["file", "hf3fs", "valkey"] | None = option(
        None, TIERS, "a store beneath host memory, which servers may share"
    )
    hicache_storage_dir: Name | None = option(
        None, TIERS, "for file; ~/.cache/headrace/kv by default"
    )
    hicache_storage_size: Positive = option(100.0, TIERS, "the most GB in that folder")
    hicache_storage_url: Name | None = option(None, TIERS, "for valkey: valkey://HOST:PORT")
    hicache_storage_prefetch_policy: Literal["best_effort", "timeout", "wait_complete"] = option(
        "timeout", TIERS, "how long a request waits for the store"
    )
    disaggregation_mode: Literal["null", "prefill", "decode"] = option(
        "null", TIERS, "compute prompts for decode servers, or fetch them from prefill servers"
    )
    disaggregation_bootstrap_port: Annotated[int, Meta(ge=1, le=65535)] = option(
        8998, TIERS, "where a prefill server hands out pages"
    )
    disaggregation_transfer_backend: Literal["tcp", "cuda_ipc", "mooncake", "nixl"] = option(
        "tcp", TIERS, "how pages travel; tcp where another cannot work"
    )
    disaggregation_ib_device: Name | None = option(None, TIERS, "RDMA devices for nixl or mooncake")
    disaggregation_timeout: Positive = option(
        120.0, TIERS, "seconds after which a decode server computes a prompt itself"
    )
    cluster_secret: Name | None = option(None, TIERS, "by which servers and nodes know each other")

    weight_version: str = option("default", TRAINING, "a label that replies repeat")
    enable_memory_saver: bool = option(False, TRAINING, "let the weights and pages be released")
    enable_weights_cpu_backup: bool = option(False, TRAINING, "keep released weights in RAM")
    enable_return_routed_experts: bool = option(False, TRAINING, "let requests ask for them")

    log_level: Literal["debug", "info", "warning", "error", "critical"] = option(
        "info", OPERATIONS, "the least severe messages to show"
    )
    decode_log_interval: Count = option(40, OPERATIONS, "steps between status lines")
    drain_timeout: Positive = option(30.0, OPERATIONS, "seconds for requests to end after SIGTERM")
    log_requests: bool = option(False, OPERATIONS, "log each request's arrival and end")
    log_requests_level: Annotated[int, Meta(ge=0, le=3)] = option(
        2, OPERATIONS, "0 ids and counts, 1 also settings, 2 also some text, 3 all text"
    )
    enable_metrics: bool = option(False, OPERATIONS, "no effect: /metrics is always on")
    metrics_prefix: Annotated[str, Meta(pattern=r"\A([a-zA-Z_:][a-zA-Z0-9_:]*)?\Z")] = option(
        "sglang:", OPERATIONS, "what the name of every metric starts with"
    )
    enable_trace: bool = option(False, OPERATIONS, "send OpenTelemetry spans for each request")
    otlp_traces_endpoint: Name = option(
        "localhost:4317", OPERATIONS, "the collector: HOST:PORT for gRPC, or a URL with a path"
    )

    def __init__(self, model_path: str | PathLike[str] | None = None, **options: Any) -> None:
        given = _by_field({"model_path": model_path} | options)
        if "model_path" not in given:
            raise LaunchError("name a model: a folder or a Hugging Face Hub id (--model-path)")
        if checked("disable_cuda_graph", bool, given.get("disable_cuda_graph", False)):
            given |= {"disable_decode_cuda_graph": True, "disable_prefill_cuda_graph": True}
        for spec in fields(self):
            value = given.get(spec.name, spec.default)
            value = checked(spec.name, spec.type, value, secret=spec.name in SECRETS)
            object.__setattr__(self, spec.name, value)
        if self.device == "cuda:0":  # lm-eval's default; SGLang drops any index
            object.__setattr__(self, "device", "cuda")
        if parse_sources(self.lora_paths):
            object.__setattr__(self, "enable_lora", True)
        if self.enable_dp_attention and self.dp_size > 1:
            if self.attn_dp_size not in (1, self.dp_size):
                raise LaunchError("With --enable-dp-attention, --dp-size is --attn-dp-size")
            object.__setattr__(self, "attn_dp_size", self.dp_size)
            object.__setattr__(self, "dp_size", 1)
        if self.chunked_prefill_size == 0:
            raise LaunchError("--chunked-prefill-size must be positive, or -1")
        if "@" in self.otlp_traces_endpoint:  # /server_info shows it
            advice = "must hold no password; use OTEL_EXPORTER_OTLP_HEADERS"
            raise LaunchError(f"--otlp-traces-endpoint {advice}")
        refuse_conflicts(self)
        if self.nnodes > 1 and (self.dist_init_addr or self.distributed_executor_backend != "ray"):
            first_node(self)

    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{'https' if self.ssl_certfile else 'http'}://{host}:{self.port}"

    def __repr__(self) -> str:
        defaults = {spec.name: spec.default for spec in fields(self)}
        chosen = (f"{k}={v!r}" for k, v in without_secrets(self).items() if v != defaults[k])
        return f"ServerArgs({', '.join(chosen)})"


_HOST_AND_PORT = re.compile(
    r"(?:tcp://)?(\[[0-9a-f:.]+\]|(?:[\w-]{1,63}\.)*[\w-]{1,63}\.?):(\d{1,5})", re.ASCII | re.I
)
FIELD_OF = {
    spelling: spec.name
    for spec in fields(ServerArgs)
    for spelling in (spec.name, *spec.metadata["aliases"])
}


def without_secrets(args: ServerArgs) -> dict[str, Any]:
    """Every option but the keys: safe to show, and enough for `ServerArgs(**...)`."""
    return {name: value for name, value in vars(args).items() if name not in SECRETS}


def node_ranks(args: ServerArgs) -> int:
    """How many ranks each machine has. They are consecutive."""
    return args.tp_size * args.pp_size // args.nnodes


def first_node(args: ServerArgs) -> tuple[str, int]:
    found = _HOST_AND_PORT.fullmatch(args.dist_init_addr or "")
    if not found or not 0 < int(found[2]) < 2**16:
        raise LaunchError("--nnodes needs --dist-init-addr as HOST:PORT or [IPv6]:PORT")
    return found[1].strip("[]"), int(found[2])


def uses_host_memory(args: ServerArgs) -> bool:
    return args.enable_hierarchical_cache or args.disaggregation_mode != "null"


def refuse_replicas(args: ServerArgs) -> None:
    if args.dp_size > 1:
        raise LaunchError("--dp-size works only with `headrace serve` and `headrace.Runtime`")


def _by_field(options: dict[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for spelling, value in options.items():
        if leaves_off(flag_of(spelling), value):
            continue
        refuse_if_lacking(flag_of(spelling), value)
        if spelling not in FIELD_OF:
            pass_over(spelling, value, known=FIELD_OF)
        elif value is not None and given.setdefault(FIELD_OF[spelling], value) != value:
            raise LaunchError(f"{flag_of(FIELD_OF[spelling])} is given twice, with two values")
    return given
