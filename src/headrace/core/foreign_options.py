"""SGLang's options that have no field in `ServerArgs`: those that are harmless, and the unknown."""

import logging
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from headrace.core.errors import LaunchError
from headrace.core.flags import flag_of

log = logging.getLogger(__name__)

# These only choose among SGLang's implementations, so a launch line that has them still works.
IGNORED_VALUES = (
    "attention_backend",
    "bf16_gemm_backend",
    "cuda_graph_backend_decode",
    "cuda_graph_backend_prefill",
    "cuda_graph_bs",
    "cuda_graph_bs_decode",
    "decode_attention_backend",
    "deepep_config",
    "deepep_mode",
    "dsa_decode_backend",
    "dsa_prefill_backend",
    "fp4_gemm_backend",
    "fp8_gemm_backend",
    "hicache_io_backend",
    "hicache_mem_layout",
    "linear_attn_decode_backend",
    "linear_attn_prefill_backend",
    "lora_backend",
    "mamba_backend",
    "mamba_full_memory_ratio",
    "mamba_radix_cache_strategy",
    "mm_attention_backend",
    "model_loader_extra_config",
    "moe_a2a_backend",
    "moe_runner_backend",
    "nccl_port",
    "nsa_decode_backend",
    "nsa_prefill_backend",
    "num_continuous_decode_steps",
    "pdmux_config_path",
    "prefill_attention_backend",
    "remote_instance_weight_loader_backend",
    "remote_instance_weight_loader_send_weights_group_ports",
    "sampling_backend",
    "sm_group_num",
    "speculative_draft_attention_backend",
    "swa_full_tokens_ratio",
    "torch_compile_max_bs",
)
IGNORED_SWITCHES = (
    "disable_cuda_graph_padding",
    "disable_custom_all_reduce",
    "disable_flashinfer_autotune",
    "disable_shared_experts_fusion",
    "enable_dp_lm_head",
    "enable_flashinfer_allreduce_fusion",
    "enable_nccl_nvls",
    "enable_p2p_check",
    "enable_piecewise_cuda_graph",
    "show_time_cost",
    "sleep_on_idle",
)
# Frameworks pass this switch even when it is off. When it is on, it is refused.
SENT_CODE = "enable_custom_logit_processor"


def note_ignored(name: str) -> None:
    log.warning("Ignoring %s: Headrace chooses its own implementation", flag_of(name))


def pass_over(name: str, value: Any, known: Iterable[str]) -> None:
    """Return if the launch can go on without this option, and otherwise say why it cannot."""
    is_set = value is not None and value is not False
    if name in IGNORED_VALUES or name in IGNORED_SWITCHES:
        if is_set:
            note_ignored(name)
    elif name != SENT_CODE:
        close = get_close_matches(name, list(known), n=1)
        hint = f"; did you mean {flag_of(close[0])}?" if close else ""
        raise LaunchError(f"there is no option {flag_of(name)}{hint}")
    elif is_set:
        advice = "name your own with --custom-logit-processors"
        raise LaunchError(f"{flag_of(name)} is not supported: a request sends no code; {advice}")
