"""Paged attention. A layer's pages are [pages, halves, kv heads, page size, head dim]."""

import torch
from torch import Tensor

from headrace.kernels.operands import Heads, Norm, Paging, Rope, Tokens
from headrace.kernels.reference.dense import normalize

# Queries scored at once, which bounds the memory that a long prompt takes.
_QUERY_BLOCK = 256


def rotate(x: Tensor, rope: Rope, positions: Tensor) -> Tensor:
    # Drafts may run past the end of the context; what they yield is dropped.
    angles = rope.table[positions.clamp(0, len(rope.table) - 1).long()]
    cos, sin = angles[:, None].chunk(2, -1)
    half = cos.shape[-1]
    low, high, rest = x.float().split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1).to(x.dtype)


def slots_of(tokens: Tokens, paging: Paging) -> tuple[Tensor, Tensor, Tensor]:
    """Which tokens are not padding, and the page and the slot of each of those."""
    real = tokens.rows >= 0
    places = tokens.places[real].long()
    page_ids = paging.table[tokens.rows[real].long(), places // paging.page_size].long()
    return real, page_ids, places % paging.page_size


def store_kv(
    qkv: Tensor,
    heads: Heads,
    pages: Tensor,
    paging: Paging,
    tokens: Tokens,
    rope: Rope | None,
    norms: tuple[Norm, Norm] | None,
    units: Tensor | None,
) -> Tensor:
    split = [heads.query_heads, heads.kv_heads, heads.kv_heads]
    queries, keys, values = qkv.unflatten(1, (-1, heads.head_dim)).split(split, 1)
    if norms is not None:
        queries, keys = normalize(queries, norms[0]), normalize(keys, norms[1])
    if rope is not None:
        queries, keys = (rotate(x, rope, tokens.positions) for x in (queries, keys))
    if not heads.kv_heads:
        return queries.flatten(1)
    real, page_ids, slots = slots_of(tokens, paging)
    both = torch.stack([keys[real], values[real]], 1)
    if units is not None:
        both = both / units[..., None]
    if pages.itemsize == 1:  # saturate, where a cast would give NaN
        both = both.float().clamp(-torch.finfo(pages.dtype).max, torch.finfo(pages.dtype).max)
    pages[page_ids, :, :, slots] = both.to(pages.dtype)
    return queries.flatten(1)


def _seen(tokens: Tokens, indexes: Tensor, heads: Heads) -> Tensor:
    """[tokens, keys]: which of their row's keys these tokens see."""
    visible = tokens.visible[indexes, None]
    length = max(int(visible.max()), int(tokens.places[indexes].max()) + 1)
    keys = torch.arange(length, device=visible.device)
    leading, bit = keys < visible, keys - visible
    in_tree = (tokens.ancestors[indexes, None] >> bit.clamp(0, 63)) & 1 == 1
    in_tree &= (bit >= 0) & (bit < 64)
    if heads.window is not None:
        positions = tokens.positions[indexes, None]
        oldest = positions - (positions % heads.window if heads.chunked else heads.window - 1)
        leading &= keys >= oldest
        if heads.chunked:
            in_tree &= visible + in_tree.cumsum(1) > oldest
    return leading | in_tree


def attend(
    queries: Tensor,
    heads: Heads,
    pages: Tensor,
    paging: Paging,
    tokens: Tokens,
    scale: float,
    softcap: float | None,
    lse: Tensor | None,
    sinks: Tensor | None = None,
    units: Tensor | None = None,
) -> Tensor:
    grouped = queries.unflatten(1, (heads.kv_heads, -1, heads.head_dim))
    out = torch.zeros_like(grouped)
    for row in tokens.rows[tokens.rows >= 0].unique().tolist():
        for indexes in (tokens.rows == row).nonzero()[:, 0].split(_QUERY_BLOCK):
            seen = _seen(tokens, indexes, heads)
            places = seen.any(0).nonzero()[:, 0]
            page_ids = paging.table[row, places // paging.page_size].long()
            slots = pages[page_ids, :, :, places % paging.page_size].float()
            if units is not None:
                slots = slots * units[..., None]
            keys, values = slots[:, 0], slots[:, -1]
            scores = torch.einsum("thgd,khd->thgk", grouped[indexes].float(), keys) * scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            scores.masked_fill_(~seen[:, None, None, places], -torch.inf)
            mixed = torch.einsum("thgk,khd->thgd", scores.softmax(-1), values)
            if sinks is not None:
                kept = (scores.logsumexp(-1) - sinks.view(heads.kv_heads, -1)).sigmoid()
                mixed *= kept[..., None]
            out[indexes] = mixed.to(out.dtype)
            if lse is not None:
                lse[indexes] = scores.logsumexp(-1).flatten(1)
    return out.flatten(1)
