"""Double sparsity, as a change to the full-attention layers of a model that is already built."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from torch import Tensor

from headrace.core.errors import LaunchError
from headrace.kernels.long_context import Sparsity
from headrace.kernels.operands import Paging, Tokens
from headrace.layers.attention import Attention, mix_plainly
from headrace.layers.decoder import Decoder
from headrace.layers.sharding import share_kv_heads

# Recent keys are found by the channels that RoPE turns fastest, which are seldom heavy.
_RECENT_SHARE = 8


def full_layers(model: Decoder) -> dict[int, Attention]:
    """By number, the layers that see every key. Refuses a model whose attention is unusual."""
    mixers = enumerate(block.attention for block in model.blocks)
    full = {number: mixer for number, mixer in mixers if not mixer.group.window}
    plain = {
        number: layer
        for number, layer in full.items()
        if type(layer) is Attention
        and layer.mix is mix_plainly
        and layer.softcap is None
        and layer.sinks is None
    }
    if not plain or plain != full:
        raise LaunchError(
            "Double sparsity needs layers of ordinary full attention: not latent, recurrent or "
            "dual-chunk, without softcaps, sinks or shared KV, and not the Transformers fallback's"
        )
    return plain


def sparsify(
    model: Decoder, orders: Mapping[int, Tensor], channels: int, keys: int, sparse_from: int
) -> None:
    """`orders` holds, for each of the `full_layers`, the channels of all KV heads."""
    for number, layer in full_layers(model).items():
        own = share_kv_heads(len(orders[number]), model.mesh).own
        order = orders[number][own.start : own.stop].to(model.ops.device)
        layer.mix = SparseMix(Sparsity(order, channels, keys, keys // _RECENT_SHARE))
        layer.heads = replace(layer.heads, sparse_from=sparse_from)
    model.kv_groups = tuple(
        group if group.window else replace(group, sparse_from=sparse_from)
        for group in model.kv_groups
    )


@dataclass(frozen=True)
class SparseMix:
    sparsity: Sparsity

    def __call__(
        self, layer: Attention, queries: Tensor, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> Tensor:
        place = pages, paging, tokens
        return layer.ops.attend_sparsely(queries, layer.heads, self.sparsity, *place, layer.scale)
