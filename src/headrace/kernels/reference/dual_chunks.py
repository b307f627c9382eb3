"""Dual-chunk attention, as ordinary attention over each part of the keys and a merge."""

from dataclasses import replace

import torch
from torch import Tensor

from headrace.kernels.long_context import TREE_KEYS, Attend, DualChunks
from headrace.kernels.operands import Heads, Rope, Tokens
from headrace.kernels.reference.attention import rotate


def attend(
    queries: Tensor, heads: Heads, chunks: DualChunks, tokens: Tokens, attend_part: Attend
) -> Tensor:
    by_head = queries.unflatten(1, (heads.query_heads, -1))
    earlier = (tokens.positions // chunks.length).clamp(max=2)
    parts = int(earlier.max()) + 1
    levels = by_head.new_empty((parts, *by_head.shape[:2]), dtype=torch.float32)
    mixed = by_head.new_empty((parts, *by_head.shape), dtype=torch.float32)
    for part in range(parts):
        back = earlier - part
        turned = _turn(by_head, chunks, tokens.positions, back).flatten(1)
        view = _view(tokens, chunks.length, back)
        out = attend_part(turned, chunks.heads(heads, part), view, levels[part])
        mixed[part] = out.view_as(by_head)
        levels[part, back < 0] = -torch.inf
    return (mixed * levels.softmax(0)[..., None]).sum(0).flatten(1).to(queries.dtype)


def _turn(queries: Tensor, chunks: DualChunks, positions: Tensor, back: Tensor) -> Tensor:
    """Queries that are rotated to their offsets, as they face the keys `back` chunks before."""
    offsets = positions % chunks.length
    targets = torch.where(back < 2, offsets + back * chunks.length, 2 * chunks.length - 1)
    cos, sin = chunks.rope.table[offsets.long()].chunk(2, 1)
    plain = rotate(queries.float(), Rope(torch.cat([cos, -sin], 1)), torch.arange(len(offsets)))
    turned = rotate(plain, chunks.rope, targets.clamp(max=chunks.farthest))
    if chunks.trained:
        turned *= 1 + 0.1 * ((positions + 1) / chunks.trained).log().clamp(min=0)[:, None, None]
    return turned.to(queries.dtype)


def _view(tokens: Tokens, length: int, back: Tensor) -> Tokens:
    """Tokens that see nothing after the chunk `back` before their own; if negative, one key."""
    ends = torch.where(back < 0, 1, (tokens.positions // length - back + 1) * length).int()
    visible = tokens.visible.minimum(ends)
    bits = torch.arange(TREE_KEYS, device=ends.device)
    path = (tokens.ancestors[:, None] >> bits) & 1
    ancestors = ((path * (path.cumsum(1) <= (ends - visible)[:, None])) << bits).sum(1)
    places = torch.where(ancestors != 0, tokens.places, visible - 1)
    positions = tokens.positions.minimum(ends - 1)
    return replace(tokens, positions=positions, places=places, visible=visible, ancestors=ancestors)
