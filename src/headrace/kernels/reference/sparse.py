"""Double sparsity. Pools come as views of keys and of values: [pages, kv heads, page size, dim]."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.long_context import Sparsity
from headrace.kernels.operands import Heads, Paging, Tokens
from headrace.kernels.reference.attention import slots_of


def attend(
    queries: Tensor,
    heads: Heads,
    sparsity: Sparsity,
    halves: tuple[Tensor, ...],
    paging: Paging,
    tokens: Tokens,
    scale: float,
    attend_densely: Callable[[Tensor, Tokens], Tensor],
) -> Tensor:
    queries = reorder(queries, sparsity, halves[0], paging, tokens)
    alone = (tokens.rows + 1).bincount()[tokens.rows + 1] == 1
    sparse = alone & (tokens.rows >= 0) & (tokens.places + 1 >= (heads.sparse_from or 0))
    # Dense attention has work for every token, so the sparse ones show it a single key.
    view = replace(
        tokens,
        places=tokens.places * ~sparse,
        visible=tokens.visible.masked_fill(sparse, 1),
        ancestors=tokens.ancestors * ~sparse,
    )
    out = attend_densely(queries, view)
    for own in sparse.nonzero():
        table, lengths = paging.table[int(tokens.rows[own])], tokens.places[own] + 1
        out[own] = attend_heavy(queries[own], lengths, sparsity, halves, table, scale)
    return out


def reorder(
    queries: Tensor, sparsity: Sparsity, keys: Tensor, paging: Paging, tokens: Tokens
) -> Tensor:
    """Put the channels of the step's stored keys in order, and return its queries likewise."""
    order = sparsity.order.long()
    _, page_ids, slots = slots_of(tokens, paging)
    keys[page_ids, :, slots] = keys[page_ids, :, slots].take_along_dim(order[None], 2)
    grouped = queries.unflatten(1, (len(order), -1, order.shape[1]))
    return grouped.take_along_dim(order[None, :, None], 3).flatten(1)


def attend_heavy(
    queries: Tensor,
    lengths: Tensor,
    sparsity: Sparsity,
    halves: tuple[Tensor, ...],
    page_ids: Tensor,
    scale: float,
) -> Tensor:
    """For queries of one row, each of which sees that many of its keys."""
    _, kv_heads, size, dim = halves[0].shape
    heavy, longest, device = sparsity.channels, int(lengths.max()), queries.device
    page_ids = page_ids[: -(-longest // size)].long()
    grouped = queries.float().unflatten(1, (kv_heads, -1, dim))
    labels = halves[0][page_ids, :, :, :heavy].float().transpose(0, 1).flatten(1, 2)[:, :longest]
    # A GPU keeps these scores in 16 bits, whose patterns count up with their size.
    rough = (torch.einsum("thgd,hkd->thgk", grouped[..., :heavy], labels) * scale).half()
    ranks = rough.abs().view(torch.int16).long() * rough.sign().nan_to_num().long()
    places = torch.arange(longest, device=device)
    ages = (lengths[:, None] - 1 - places)[:, None, None]
    ranks.masked_fill_(ages < sparsity.recent, 2**15).masked_fill_(ages < 0, -(2**15))
    chosen = (ranks * longest + places).topk(min(sparsity.keys, longest), sorted=False).indices

    slots = page_ids[chosen // size], torch.arange(kv_heads, device=device)[:, None, None]
    keys, values = (half[*slots, chosen % size].float() for half in halves)
    scores = (keys @ grouped[..., None])[..., 0] * scale
    weights = scores.masked_fill_(chosen >= lengths[:, None, None, None], -torch.inf).softmax(-1)
    return (weights[..., None, :] @ values).flatten(1).to(queries.dtype)
