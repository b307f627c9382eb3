"""What every family's configuration has, and the spellings of `config.json` that lead to it.

Transformers takes seconds to import, so each family restates its fields and their defaults.
"""

from collections.abc import Mapping, Sized
from typing import Any, ClassVar, Literal, TypeAlias, get_args

import torch
from msgspec import Struct

from headrace.core.errors import LaunchError
from headrace.kernels.operands import Activation, Heads, Routing
from headrace.layers.codings import Codings
from headrace.layers.prediction import PredictionNames
from headrace.layers.ranges import Count, Size
from headrace.layers.rope import Scaling
from headrace.models.fused_experts import Fusion

ActivationName: TypeAlias = Literal[
    "silu", "swish", "gelu", "gelu_new", "gelu_fast", "gelu_pytorch_tanh"
]
ACTIVATIONS: dict[ActivationName, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class DecoderConfig(Struct, frozen=True, kw_only=True):
    """Fields are named as in Transformers. A `ValueError` on creation refuses the checkpoint."""

    # A family's own names for these fields.
    aliases: ClassVar[Mapping[str, str]] = {}
    fused_experts: ClassVar[Fusion] = Fusion()

    architecture: str
    wrapped: bool = False  # the checkpoint holds it beside encoders
    stored_dtype: Literal["float32", "float16", "bfloat16"] = "float32"
    vocab_size: Count
    hidden_size: Count
    num_hidden_layers: Count
    num_attention_heads: Count
    num_key_value_heads: Count | None = None
    head_dim: Count | None = None
    max_position_embeddings: Count
    tie_word_embeddings: bool = False
    num_nextn_predict_layers: Size = 0  # stored after the model's own, for drafting
    codings: Codings = Codings()  # not read from config.json

    def __post_init__(self) -> None:
        if self.num_attention_heads % (self.num_key_value_heads or 1):
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        if not self.head_size:
            raise ValueError("hidden_size must be at least num_attention_heads")
        self.routing()  # refuses a choice that cannot be made

    def check_each_layer(self, field: str, entries: Sized | None) -> None:
        if entries is not None and len(entries) < self.layers:
            raise ValueError(f"{field} needs an entry for each of {self.layers} layers")

    @property
    def dtype(self) -> torch.dtype:
        """The type that the checkpoint is kept in."""
        return getattr(torch, self.stored_dtype)

    @property
    def layers(self) -> int:
        return self.num_hidden_layers

    @property
    def context_tokens(self) -> int:
        """The longest sequence that the checkpoint is meant for."""
        return self.max_position_embeddings

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def skipped_tensors(self) -> tuple[str, ...]:
        """How the names begin of tensors that the checkpoint may hold in vain."""
        drafting = range(self.layers, self.layers + self.num_nextn_predict_layers)
        return tuple(f"model.layers.{layer}." for layer in drafting)

    def routing(self) -> Routing | None:
        """How tokens choose experts, in a family that has them."""
        return None

    def prediction_names(self) -> PredictionNames | None:
        """Where the checkpoint keeps an MTP head, if it should have one."""
        if not self.num_nextn_predict_layers:
            return None
        return PredictionNames(f"model.layers.{self.layers}")

    def window(self, layer: int) -> int | None:
        return None

    def heads(self, layer: int) -> Heads:
        kv_heads = self.num_key_value_heads or self.num_attention_heads
        return Heads(self.num_attention_heads, kv_heads, self.head_size, self.window(layer))


def architecture_names(fields: Mapping[str, Any]) -> list[str]:
    names = fields.get("architectures") or []
    return [*map(str, names if isinstance(names, list) else [names])]


def respell(fields: Mapping[str, Any]) -> dict[str, Any]:
    """One flat spelling of a configuration, or of a patch, so that a patch can simply replace."""
    flat = {**fields, **(fields.get("text_config") or {})}
    for key in ("architectures", "model_type"):
        if key in fields:
            flat[key] = fields[key]
    for source in (flat, fields):
        if dtype := source.get("dtype") or source.get("torch_dtype"):
            flat["stored_dtype"] = dtype
    return flat | _respell_rope(flat)


def _respell_rope(fields: Mapping[str, Any]) -> dict[str, Any]:
    """`rope_parameters`, perhaps given by type of layer, as `rope_theta` and `rope_scaling`."""
    respelled: dict[str, Any] = {}
    rope = fields.get("rope_parameters") or {}
    if local := rope.get("sliding_attention"):
        respelled["rope_local_scaling"] = _tagged(local)
        if "rope_theta" in local:
            respelled["rope_local_base_freq"] = local["rope_theta"]
    if "full_attention" in rope or "sliding_attention" in rope:
        rope = rope.get("full_attention") or {}
    scaling = fields.get("rope_scaling") or {}
    for key in ("rope_theta", "partial_rotary_factor"):
        if (value := scaling.get(key) or rope.get(key)) is not None:
            respelled[key] = value
    if rope or "rope_scaling" in fields:
        respelled["rope_scaling"] = _tagged(scaling or rope)
        if fraction := fields.get("partial_rotary_factor"):
            respelled["rope_scaling"].setdefault("partial_rotary_factor", fraction)
        if original := fields.get("original_max_position_embeddings"):
            respelled["rope_scaling"]["original_max_position_embeddings"] = original
    return respelled


def _tagged(scaling: Mapping[str, Any]) -> dict[str, Any]:
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    kind = "default" if kind == "mrope" else kind  # the axes are no scaling
    kinds = [known.__struct_config__.tag for known in get_args(Scaling)]
    if kind not in kinds:
        raise LaunchError(
            f"The RoPE type in config.json is {kind!r}. It can be {', '.join(kinds)}."
        )
    return {**scaling, "rope_type": kind}
