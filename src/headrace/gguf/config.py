"""A GGUF file's metadata, as the `config.json` that it was converted from."""

import math
from typing import Any

from headrace.core.errors import LaunchError
from headrace.gguf.header import Header
from headrace.gguf.tokenizer import end_tokens

# By GGUF's name for an architecture, its model type.
_MODEL_TYPES = {
    "llama": "llama",
    "smollm3": "smollm3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen2moe": "qwen2_moe",
    "qwen3moe": "qwen3_moe",
    "gemma2": "gemma2",
    "gemma3": "gemma3_text",
    "phi3": "phi3",
}
_NEEDED = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "attention.head_count": "num_attention_heads",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}
_OPTIONAL = {
    "feed_forward_length": "intermediate_size",
    "attention.key_length": "head_dim",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
}
_OTHER_SIZES = ("attention.head_count_kv", "attention.sliding_window", "rope.dimension_count")
_YARN = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "original_context_length": "original_max_position_embeddings",
}
_SAMPLING = {
    "temp": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# The file does not say that the 27B models scale their queries by hidden size over heads.
_LARGE_GEMMAS = {("gemma2", 46), ("gemma3", 62)}
ROPE_TENSORS = ("rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight")


def model_config(header: Header) -> dict[str, Any]:
    name = header.need("general.architecture", str)
    if (kind := header.get("general.type", str)) not in (None, "model"):
        raise LaunchError(f"{header.path} holds no model: its type is {kind!r}.")
    if name not in _MODEL_TYPES:
        raise LaunchError(
            f"The architecture of {header.path}, {name!r}, cannot be read from GGUF. "
            f"Use the original checkpoint, or a file of one of {', '.join(_MODEL_TYPES)}."
        )
    if not (embedding := header.tensors.get("token_embd.weight")):
        raise LaunchError(f"{header.path} has no token_embd.weight. Convert the model again.")

    for key in (*_NEEDED, *_OPTIONAL, *_OTHER_SIZES):
        if not 0 <= (size := header.get(f"{name}.{key}", float) or 0) < math.inf:
            raise LaunchError(f"{header.path} states {size:g} as {name}.{key}. Convert it again.")
    config = _numbers(header, name, _NEEDED | _OPTIONAL)
    if absent := [key for key, field in _NEEDED.items() if not config.get(field)]:
        raise LaunchError(f"{header.path} does not state {name}.{absent[0]}. Convert it again.")
    spread = config["hidden_size"] // config["num_attention_heads"]
    if not (head_size := config.setdefault("head_dim", spread)):
        raise LaunchError(f"{header.path} leaves its attention heads no channel. Convert it again.")
    config |= {
        "model_type": _MODEL_TYPES[name],
        "dtype": _dtype(header),
        "vocab_size": embedding.shape[0],
        "num_key_value_heads": header.get(f"{name}.attention.head_count_kv", int),
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "attention_bias": "blk.0.attn_output.bias" in header.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in header.tensors,
        "rope_scaling": _rope_scaling(header, name),
    }
    if window := header.get(f"{name}.attention.sliding_window", int):
        config["sliding_window"] = window
    if (rotated := header.get(f"{name}.rope.dimension_count", int) or head_size) < head_size:
        config["partial_rotary_factor"] = (rotated + 0.5) / head_size  # which is rounded down
    if name == "llama" and config.get("num_local_experts"):
        config["model_type"] = "mixtral"
    if name == "qwen3moe":
        config["norm_topk_prob"] = True
    if name.startswith("gemma"):
        is_large = (name, config["num_hidden_layers"]) in _LARGE_GEMMAS
        config["query_pre_attn_scalar"] = spread if is_large else head_size
    return config


def generation_config(header: Header) -> dict[str, Any]:
    stated = _numbers(header, "general.sampling", _SAMPLING)
    return stated | {"eos_token_id": list(end_tokens(header))}


def _numbers(header: Header, prefix: str, fields: dict[str, str]) -> dict[str, Any]:
    """Those that are stated. Floats lose the digits that storing them in 32 bits added."""
    numbers = {}
    for key, field in fields.items():
        if (value := header.get(f"{prefix}.{key}", float)) is not None:
            numbers[field] = int(value) if value.is_integer() else float(f"{value:.7g}")
    return numbers


def _dtype(header: Header) -> str:
    """That of the KV cache too. Some families overflow float16, so it is never a guess."""
    types = {entry.type for entry in header.tensors.values()}
    return "float32" if types == {0} else "float16" if types <= {0, 1} else "bfloat16"


def _rope_scaling(header: Header, name: str) -> dict[str, Any] | None:
    prefix = f"{name}.rope.scaling"
    # Llama 3's scaling comes as a divisor for each pair of channels, which is what LongRoPE has.
    if lists := [header.floats(tensor) for tensor in ROPE_TENSORS if tensor in header.tensors]:
        stated = {"short_factor": lists[0], "long_factor": lists[-1], "attention_factor": 1.0}
        own = {"attn_factor": "attention_factor"}
        return stated | _numbers(header, prefix, _YARN | own) | {"rope_type": "longrope"}
    kind = header.get(f"{prefix}.type", str) or "linear"
    factor = header.get(f"{prefix}.factor", float) or header.get(f"{name}.rope.scale_linear", float)
    if kind == "none" or not factor:
        return None
    return _numbers(header, prefix, _YARN) | {"rope_type": kind, "factor": factor}
