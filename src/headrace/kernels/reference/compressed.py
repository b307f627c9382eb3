"""Latent attention in its absorbed form: the expansion acts on queries and results, not on keys."""

import torch
from torch import Tensor

from headrace.kernels.operands import Latent, Paging, Tokens
from headrace.kernels.reference import attention
from headrace.kernels.reference.dense import normalize


def _rotate(x: Tensor, latent: Latent, tokens: Tokens) -> Tensor:
    halves = x.unflatten(2, (-1, 2)).mT.flatten(2) if latent.interleaved else x
    halves = attention.rotate(halves, latent.rope, tokens.positions)
    return halves.unflatten(2, (2, -1)).mT.flatten(2)


def store(slots: Tensor, latent: Latent, pages: Tensor, paging: Paging, tokens: Tokens) -> None:
    plain, rotated = slots[:, None].split([latent.heads.latent, latent.rotated], 2)
    slots = torch.cat([normalize(plain, latent.norm), _rotate(rotated, latent, tokens)], 2)
    real, page_ids, places = attention.slots_of(tokens, paging)
    pages[page_ids, 0, :, places] = slots[real].to(pages.dtype)


def attend(
    queries: Tensor, latent: Latent, pages: Tensor, paging: Paging, tokens: Tokens
) -> Tensor:
    heads = latent.heads
    by_head = heads.query_heads, -1
    expansion = latent.expansion.float().unflatten(0, by_head)
    to_keys, to_values = expansion.split([latent.key_dim, latent.value_dim], 1)
    plain, rotated = (
        queries.float().unflatten(1, by_head).split([latent.key_dim, latent.rotated], 2)
    )
    parts = torch.einsum("thd,hdl->thl", plain, to_keys), _rotate(rotated, latent, tokens)
    absorbed = torch.cat(parts, 2).flatten(1)
    mixed = attention.attend(absorbed, heads, pages, paging, tokens, latent.scale, None, None)
    latents = mixed.unflatten(1, by_head)[..., : heads.latent]
    return torch.einsum("thl,hdl->thd", latents, to_values).flatten(1).to(queries.dtype)
