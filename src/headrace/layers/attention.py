"""Multi-head and grouped-query attention over paged keys."""

from collections.abc import Callable
from typing import TypeAlias

from torch import Tensor

from headrace.core.capacity import KVGroup
from headrace.kernels.operands import Heads, Norm, Paging, Tokens
from headrace.layers.linear import ColumnLinear, RowLinear, interleaved
from headrace.layers.rope import Rotary
from headrace.layers.sharding import Share, share_heads
from headrace.layers.weights import Scope, Weight

# How a layer's queries meet its pages, once the step's keys are in them.
Mix: TypeAlias = Callable[["Attention", Tensor, Tensor, Paging, Tokens], Tensor]


def mix_plainly(
    layer: "Attention", queries: Tensor, pages: Tensor, paging: Paging, tokens: Tokens
) -> Tensor:
    return layer.attend(pages, paging, queries, layer.heads, tokens, None)


class Attention:
    """`names` are those of the query, key, value and output projections.

    With `output_gate`, each head's query is followed by as many gates for what the head yields.
    With `grouped`, one tensor holds for each KV head its queries, its key and its value.
    With `paired`, RoPE turns neighbouring channels together; they are moved apart on loading.
    `Ops.attend` explains `sinks`, and `Ops.temper` the interval and strength of `tempering`.
    """

    def __init__(
        self,
        scope: Scope,
        hidden_size: int,
        heads: Heads,
        *,
        rotary: Rotary | None = None,
        norms: tuple[Norm, Norm] | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        grouped: bool = False,
        paired: bool = False,
        sinks: bool = False,
        tempering: tuple[int, float] | None = None,
        qkv_bias: bool = False,
        output_bias: bool = False,
        output_gate: bool = False,
        names: tuple[str, str, str, str] = ("q_proj", "k_proj", "v_proj", "o_proj"),
        transposed: bool = False,
        mix: Mix = mix_plainly,
    ) -> None:
        self.ops, self.mix = scope.ops, mix
        queries, keys = share_heads(heads, scope.mesh)
        self.heads = own_heads(heads, queries, keys, scope.context_tokens)
        self.group = KVGroup(1, **vars(self.heads), all_kv_heads=heads.kv_heads)
        self.rope = None if rotary is None else scope.rope(rotary)
        self.norms, self.units = norms, scope.kv_units(keys)
        self.scale = heads.head_dim**-0.5 if scale is None else scale
        self.softcap, self.tempering = softcap, tempering
        self.sinks = None
        if sinks:
            self.sinks = self.ops.zeros((len(queries.own),), self.ops.activations)
            scope.declare(Weight("sinks", (queries,), self.sinks))
        query_heads, kv_heads = queries, keys
        queries, keys = queries.times(heads.head_dim), keys.times(heads.head_dim)
        projections = list(zip(names[:3], (queries, keys, keys), strict=True))
        if grouped:
            projections = _grouped(names[0], heads, query_heads, kv_heads)
        self.gates = None
        if output_gate:
            projections[:1], gates = interleaved(names[0], query_heads, [heads.head_dim] * 2)
            self.gates = ColumnLinear(scope, hidden_size, gates, bias=qkv_bias, placed=True)
        turned = rotary.channels if paired and rotary else 0
        self.qkv = ColumnLinear(
            scope,
            hidden_size,
            projections,
            bias=qkv_bias,
            placed=output_gate or grouped,
            paired=dict.fromkeys(names[:2], (heads.head_dim, turned)) if turned else None,
            transposed=transposed,
        )
        self.output = RowLinear(
            scope / names[3], queries, hidden_size, bias=output_bias, transposed=transposed
        )

    def __call__(
        self,
        x: Tensor,
        norm: Norm | None,
        pages: Tensor,
        paging: Paging,
        tokens: Tokens,
        add_to: Tensor | None,
    ) -> Tensor:
        ops = self.ops
        queries = self.remember(x, norm, pages, paging, tokens)
        if self.tempering is not None:
            ops.temper(queries, tokens.positions, *self.tempering)
        mixed = self.mix(self, queries, pages, paging, tokens)
        if self.gates is not None:
            mixed = ops.gate(mixed, self.gates(x, norm))
        return self.output(mixed, add_to)

    def attend(
        self,
        pages: Tensor,
        paging: Paging,
        queries: Tensor,
        heads: Heads,
        tokens: Tokens,
        lse: Tensor | None,
    ) -> Tensor:
        place = heads, pages, paging, tokens
        return self.ops.attend(
            queries, *place, self.scale, self.softcap, lse, self.sinks, self.units
        )

    def remember(
        self, x: Tensor, norm: Norm | None, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> Tensor:
        """Write the tokens' keys and values, and return their queries."""
        qkv, place = self.qkv(x, norm), (self.heads, pages, paging, tokens)
        return self.ops.store_kv(qkv, *place, self.rope, self.norms, self.units)


def own_heads(heads: Heads, queries: Share, keys: Share, context_tokens: int) -> Heads:
    """This rank's share of a layer's heads."""
    # A window that no sequence outgrows hides nothing, and full attention shares more work.
    window = heads.window if heads.window and heads.window < context_tokens else None
    shape = len(queries.own), len(keys.own), heads.head_dim
    return Heads(*shape, window, chunked=heads.chunked and window is not None)


def _grouped(name: str, heads: Heads, queries: Share, keys: Share) -> list[tuple[str, Share]]:
    """The placed rows of this rank's query heads, then of its keys, then of its values."""
    size, each = heads.head_dim, heads.query_heads // heads.kv_heads
    slots = [head + 2 * (head // each) for head in queries.own]
    slots += [head * (each + 2) + each + half for half in (0, 1) for head in keys.own]
    total = (heads.query_heads + 2 * heads.kv_heads) * size
    return [(name, Share(total, range(slot * size, (slot + 1) * size))) for slot in slots]
