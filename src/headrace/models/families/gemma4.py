"""The text models of Gemma 4: wider heads for full attention, and layers that share KV."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from msgspec import Struct
from torch import Tensor

from headrace.core.capacity import KVGroup
from headrace.core.errors import LaunchError
from headrace.kernels.operands import Heads, Norm, Paging, Routing, Tokens
from headrace.layers.attention import own_heads
from headrace.layers.block import Block, SandwichBlock
from headrace.layers.decoder import Decoder
from headrace.layers.experts import Experts
from headrace.layers.layer_inputs import LayerInput, LayerInputs
from headrace.layers.linear import ColumnLinear, RowLinear
from headrace.layers.mlp import MLP
from headrace.layers.ranges import AboveOne, Count, Positive, Size
from headrace.layers.rope import Proportional, Rotary, Scaling, Unscaled
from headrace.layers.sharding import share_heads
from headrace.layers.weights import Scope
from headrace.models.config import ACTIVATIONS, ActivationName
from headrace.models.families.llama import WindowedConfig
from headrace.models.registry import architecture


class _LayerShape(Struct, frozen=True, forbid_unknown_fields=True):
    head_dim: Count | None = None
    num_key_value_heads: Count | None = None


class Gemma4Config(WindowedConfig, frozen=True, kw_only=True):
    vocab_size: Count = 262144
    hidden_size: Count = 2304
    intermediate_size: Count = 9216
    num_hidden_layers: Count = 30
    num_attention_heads: Count = 8
    num_key_value_heads: Count | None = 4
    head_dim: Count | None = 256
    max_position_embeddings: Count = 131072
    tie_word_embeddings: bool = True
    hidden_activation: ActivationName = "gelu_pytorch_tanh"
    final_logit_softcapping: Positive | None = None
    sliding_window: Count | None = 512
    use_bidirectional_attention: Literal["vision"] | None = None
    rope_theta: AboveOne = 1_000_000.0
    rope_scaling: Scaling = Proportional(partial_rotary_factor=0.25)
    rope_local_base_freq: AboveOne = 10_000.0
    rope_local_scaling: Scaling = Unscaled()
    # The heads of full attention, unless `per_layer_config` is given.
    global_head_dim: Count = 512
    num_global_key_value_heads: Count | None = None
    per_layer_config: dict[str, _LayerShape] | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: Size = 0
    use_double_wide_mlp: bool = False
    vocab_size_per_layer_input: Count = 262144
    hidden_size_per_layer_input: Size | None = 256
    enable_moe_block: bool = False
    num_experts: Count | None = None
    top_k_experts: Count | None = None
    moe_intermediate_size: Count | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.partial_rotary_factor and not isinstance(self.rope_scaling, Proportional):
            raise ValueError("a partial_rotary_factor needs the RoPE type proportional")
        self.lenders()  # refuses layers that have none

    @property
    def skipped_tensors(self) -> tuple[str, ...]:
        """Published checkpoints keep keys and values even for the layers that borrow them."""
        parts = "k_proj", "v_proj", "k_norm"
        return tuple(f"model.layers.{i}.self_attn.{p}." for i in self.lenders() for p in parts)

    def routing(self) -> Routing | None:
        if not self.enable_moe_block:
            return None
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("experts need num_experts, top_k_experts and moe_intermediate_size")
        return Routing(self.num_experts, self.top_k_experts, renormalize=True)

    def lenders(self) -> dict[int, int]:
        """For each of the last layers, the latest one of its type that has its own KV."""
        first = self.layers - self.num_kv_shared_layers
        latest = {self.slides(layer): layer for layer in range(first)}
        if first < 1 or any(self.slides(i) not in latest for i in range(first, self.layers)):
            raise ValueError("num_kv_shared_layers must leave a layer of each type")
        return {layer: latest[self.slides(layer)] for layer in range(first, self.layers)}

    def slides_by_default(self, layer: int) -> bool:
        return (layer + 1) % 6 != 0

    def slides(self, layer: int) -> bool:
        return layer < self.layers - 1 and super().slides(layer)

    def heads(self, layer: int) -> Heads:
        shape, usual = _LayerShape(), super().heads(layer)
        if self.per_layer_config is not None:
            shape = {int(i): each for i, each in self.per_layer_config.items()}.get(layer, shape)
        elif not self.slides(layer):
            kv_heads = self.num_global_key_value_heads if self.attention_k_eq_v else None
            shape = _LayerShape(self.global_head_dim, kv_heads)
        kv_heads = shape.num_key_value_heads or usual.kv_heads
        return replace(usual, kv_heads=kv_heads, head_dim=shape.head_dim or usual.head_dim)

    def rotary(self, layer: int) -> Rotary:
        local = self.rope_local_base_freq, self.rope_local_scaling
        theta, scaling = local if self.slides(layer) else (self.rope_theta, self.rope_scaling)
        return Rotary(self.heads(layer).head_dim, theta, scaling, self.max_position_embeddings)


class Gemma4UnifiedConfig(Gemma4Config, frozen=True, kw_only=True):
    max_position_embeddings: Count = 262144
    sliding_window: Count | None = 1024
    use_bidirectional_attention: Literal["vision"] | None = "vision"
    hidden_size_per_layer_input: Size | None = 0


class Gemma4Attention:
    """Normalizes values too. A layer that borrows its pages has only queries."""

    def __init__(self, scope: Scope, c: Gemma4Config, layer: int) -> None:
        self.ops = ops = scope.ops
        heads, borrows = c.heads(layer), layer in c.lenders()
        size, (queries, keys) = heads.head_dim, share_heads(heads, scope.mesh)
        self.heads = own_heads(heads, queries, keys, scope.context_tokens)
        self.group = KVGroup(1, **vars(self.heads), all_kv_heads=heads.kv_heads)
        self._made = replace(self.heads, kv_heads=0) if borrows else self.heads
        self._rope = scope.rope(c.rotary(layer))
        lender = scope.path.replace(f".{layer}.", f".{c.lenders().get(layer, layer)}.")
        self._units = replace(scope, path=lender).kv_units(keys)

        queries, keys = queries.times(size), keys.times(size)
        values = "k_proj" if c.attention_k_eq_v and not c.slides(layer) else "v_proj"
        projections = [("q_proj", queries)] + [("k_proj", keys), (values, keys)] * (not borrows)
        bias = c.attention_bias
        self._qkv = ColumnLinear(scope, c.hidden_size, projections, bias=bias, placed=True)
        query_norm = c.norm(scope / "q_norm", size)
        self._norms = query_norm, query_norm if borrows else c.norm(scope / "k_norm", size)
        self._value_norm = Norm(ops.zeros((size,), ops.activations), c.rms_norm_eps, offset=1.0)
        self._output = RowLinear(scope / "o_proj", queries, c.hidden_size, bias=bias)

    def __call__(
        self,
        x: Tensor,
        norm: Norm,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        add_to: Tensor | None,
    ) -> Tensor:
        ops, made, qkv = self.ops, self._made, self._qkv(x, norm)
        if width := made.kv_heads * made.head_dim:
            # Only all heads together can be viewed as rows.
            normalized = ops.normalize(qkv.view(-1, made.head_dim), self._value_norm)
            ops.copy_rows(normalized.view(qkv.shape)[:, -width:], qkv[:, -width:])
        place, units = (pages, paging, tokens), self._units
        queries = ops.store_kv(qkv, made, *place, self._rope, self._norms, units if width else None)
        return self._output(ops.attend(queries, self.heads, *place, 1.0, units=units), add_to)


class Gemma4Experts(Experts):
    """Experts beside the MLP. They, it and the router each normalize the stream in their way."""

    def __init__(self, scope: Scope, c: Gemma4Config, mlp: MLP) -> None:
        rule, size, ops = c.routing(), c.hidden_size, scope.ops
        assert rule is not None and c.moe_intermediate_size is not None
        inner_size, names = c.moe_intermediate_size, ("router.proj", "")
        super().__init__(scope, size, inner_size, mlp.activation, rule, names=names)
        self._mlp = mlp
        self._mlp_output_norm = c.norm(scope / "post_feedforward_layernorm_1")
        self._input_norm = c.norm(scope / "pre_feedforward_layernorm_2")
        self._output_norm = c.norm(scope / "post_feedforward_layernorm_2")
        self._router_norm = Norm(scope.vector("router.scale", size, neutral=1.0), c.rms_norm_eps)
        self._router_scale = ops.zeros((1,), torch.float32).fill_(size**-0.5)
        self._gains = scope.exact("router.per_expert_scale", rule.experts, neutral=1.0)

    def __call__(self, x: Tensor, norm: Norm, add_to: Tensor | None) -> Tensor:
        ops = self.ops
        dense = ops.normalize(self._mlp(x, norm, None), self._mlp_output_norm, add_to)
        keys = ops.normalize(x, self._router_norm)
        ops.multiply(keys, self._router_scale)
        routes = ops.route(keys, self.router)
        gains = torch.empty_like(routes.weights)
        ops.copy_rows(self._gains, gains.view(-1), routes.experts.view(-1))
        ops.multiply(routes.weights, gains)
        y = self._follow(ops.normalize(x, self._input_norm), routes, None)
        self.mesh.all_reduce(ops, y)
        return ops.normalize(y, self._output_norm, add_to=dense)


@dataclass(frozen=True, eq=False)
class Gemma4Block(SandwichBlock):
    own_input: LayerInput | None
    gain: Tensor  # one number, for the whole residual stream

    def __call__(self, x: Tensor, pages: Tensor, paging: Paging, tokens: Tokens) -> Tensor:
        if self.own_input is not None:
            self.own_input.prepare(x, tokens)
        x = super().__call__(x, pages, paging, tokens)
        if self.own_input is not None:
            x = self.own_input(x)
        self.attention.ops.multiply(x, self.gain)
        return x


_with_towers = partial(
    architecture,
    renames={r"^model\.language_model\.": "model."},
    extras=r"^(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder)\.",
)


@_with_towers("Gemma4UnifiedForConditionalGeneration", "gemma4_unified", Gemma4UnifiedConfig)
@architecture("Gemma4UnifiedForCausalLM", "gemma4_unified_text", Gemma4UnifiedConfig)
@_with_towers("Gemma4ForConditionalGeneration", "gemma4", Gemma4Config)
@architecture("Gemma4ForCausalLM", "gemma4_text", Gemma4Config)
def gemma4(c: Gemma4Config, scope: Scope) -> Decoder:
    lenders, activation, inputs = c.lenders(), ACTIVATIONS[c.hidden_activation], None
    if scope.mesh.pp_size > 1 and (lenders or c.hidden_size_per_layer_input):
        raise LaunchError("This Gemma 4's layers read from earlier ones, so --pp-size must be 1.")
    if width := c.hidden_size_per_layer_input:
        shape = c.vocab_size_per_layer_input, c.layers, width
        inputs = LayerInputs(scope / "model", c.hidden_size, shape, c.rms_norm_eps)

    def block(at: Scope, layer: int) -> Block:
        inner_size = c.intermediate_size * (2 if c.use_double_wide_mlp and layer in lenders else 1)
        mlp = MLP(at / "mlp", c.hidden_size, inner_size, activation)
        return Gemma4Block(
            c.norm(at / "input_layernorm"),
            Gemma4Attention(at / "self_attn", c, layer),
            c.norm(at / "pre_feedforward_layernorm"),
            Gemma4Experts(at, c, mlp) if c.enable_moe_block else mlp,
            c.norm(at / "post_attention_layernorm"),
            c.norm(at / "post_feedforward_layernorm"),
            LayerInput(at, inputs, layer, activation) if inputs else None,
            at.vector("layer_scalar", 1, neutral=1.0),
        )

    scale, softcap = c.hidden_size**0.5, c.final_logit_softcapping
    return Decoder(scope, c, block, c.norm, embedding_scale=scale, softcap=softcap, lenders=lenders)
