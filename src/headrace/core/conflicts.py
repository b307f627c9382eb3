"""The launch options that cannot go together, or only together."""

from dataclasses import fields
from typing import TYPE_CHECKING

from headrace.core.errors import LaunchError
from headrace.core.flags import flag_of

if TYPE_CHECKING:
    from headrace.core.options import ServerArgs

_TIERS = ("enable_hierarchical_cache", "disaggregation_mode")
_SEED_INSTANCE = "remote_instance_weight_loader_seed_instance_ip"

# In both tables, an option counts as given when it is neither empty nor at its default.
NEEDS = {
    "ds_channel_config_path": "enable_double_sparsity",
    "enable_double_sparsity": "ds_channel_config_path",
    "enable_eplb": "ep_size",
    "enable_two_batch_overlap": "attn_dp_size",
    "enable_weights_cpu_backup": "enable_memory_saver",
    "ep_num_redundant_experts": "ep_size",
    "hicache_storage_backend": "enable_hierarchical_cache",
    "hicache_storage_dir": "hicache_storage_backend",
    "lora_target_modules": "enable_lora",
    "max_lora_rank": "enable_lora",
    "pdmux_prefill_sms": "enable_pdmux",
    "schedule_low_priority_values_first": "enable_priority_scheduling",
    "speculative_draft_model_path": "speculative_algorithm",
    "ssl_keyfile": "ssl_certfile",
}
EXCLUDES = {
    "allow_local_media_files": ("no_allow_local_media_files",),
    "attn_dp_size": ("pp_size", *_TIERS, "enable_return_routed_experts"),
    "enable_double_sparsity": (
        "kv_cache_dtype",
        "enable_deterministic_inference",
        "speculative_algorithm",
    ),
    "enable_pdmux": (
        *("tp_size", "pp_size", "speculative_algorithm", "enable_lora", "cpu_offload_gb"),
        *("disable_radix_cache", *_TIERS),
        *("enable_priority_scheduling", "enable_return_routed_experts"),
    ),
    "enable_response_store": ("api_processes",),
    "enable_two_batch_overlap": ("enable_lora", "enable_double_sparsity"),
    # Tiers copy pages even while the engine is idle, and copy no routes with them.
    "enable_memory_saver": _TIERS,
    "enable_return_routed_experts": (*_TIERS, "pp_size"),
    **dict.fromkeys(_TIERS, ("nnodes",)),
    # The order of a token's sum would depend on which ranks serve it.
    "ep_num_redundant_experts": ("enable_deterministic_inference",),
    "enable_eplb": ("enable_deterministic_inference", _SEED_INSTANCE),
}


def refuse_conflicts(args: "ServerArgs") -> None:
    defaults = {spec.name: spec.default for spec in fields(args)}
    given = {name for name, value in vars(args).items() if value and value != defaults[name]}
    _check_values(args, given)
    _check_ranks(args)
    for name, needed in NEEDS.items():
        if name in given and needed not in given:
            least = " above 1" if type(defaults[needed]) is int else ""
            raise LaunchError(f"{flag_of(name)} needs {flag_of(needed)}{least}")
    for name, others in EXCLUDES.items():
        for other in others:
            if {name, other} <= given:
                raise LaunchError(f"{flag_of(name)} cannot be combined with {flag_of(other)}")


def _check_values(args: "ServerArgs", given: set[str]) -> None:
    if args.disable_radix_cache and given.intersection(_TIERS):
        raise LaunchError(
            "Cache tiers and disaggregation need the prefix cache, which is off with "
            "--disable-radix-cache and for models that cannot resume a prompt"
        )
    if args.disaggregation_mode == "prefill" and args.dp_size > 1:
        raise LaunchError("A prefill server takes no --dp-size: give the router several")
    if args.max_host_loras is not None and args.max_host_loras < args.max_device_loras:
        raise LaunchError("--max-loaded-loras must be at least --max-loras-per-batch")
    if (args.load_format == "remote_instance") != (_SEED_INSTANCE in given):
        flag = flag_of(_SEED_INSTANCE)
        raise LaunchError(f"--load-format remote_instance and {flag} go together")


def _check_ranks(args: "ServerArgs") -> None:
    for name in ("ep_size", "attn_dp_size"):
        if args.tp_size % getattr(args, name):
            raise LaunchError(f"{flag_of(name)} must divide --tp-size, which is {args.tp_size}")
    if args.node_rank >= args.nnodes:
        raise LaunchError(f"--node-rank must be less than --nnodes, which is {args.nnodes}")
    on_ray = args.distributed_executor_backend == "ray"
    if on_ray and (args.nnodes == 1 or args.node_rank or args.base_gpu_id):
        raise LaunchError("Ray needs --nnodes above 1, and sets --node-rank and --base-gpu-id")
    if (ranks := args.tp_size * args.pp_size) % args.nnodes:
        raise LaunchError(f"--nnodes must divide --tp-size times --pp-size, which is {ranks}")
    if args.nnodes > 1 and args.dp_size > 1:
        raise LaunchError("--nnodes takes no --dp-size: put a router before several servers")
