"""Ranks each KV head's channels by their part in its scores, on sample text."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from tqdm import tqdm

from headrace.kernels.operands import Paging, Tokens
from headrace.layers.attention import Attention, mix_plainly
from headrace.layers.batch import Batch, GroupPages
from headrace.layers.sparsity import full_layers
from headrace.models import Decoder
from headrace.runner.state import heads_of

_PAGE_SIZE, _STEP_TOKENS = 16, 512


class _Observer:
    """Adds up, by channel, the squares of a layer's rotated queries and the spread of its keys."""

    def __init__(self, layer: Attention) -> None:
        shape = 3, layer.heads.kv_heads, layer.heads.head_dim
        self._sums = torch.zeros(shape, dtype=torch.float64, device=layer.ops.device)
        self._count = 0

    def __call__(
        self, layer: Attention, queries: Tensor, pages: Tensor, paging: Paging, tokens: Tokens
    ) -> Tensor:
        places, heads = tokens.places.long(), layer.heads
        keys = pages[places // _PAGE_SIZE, 0, :, places % _PAGE_SIZE].double()
        grouped = queries.double().unflatten(1, (heads.kv_heads, -1, heads.head_dim))
        self._sums += torch.stack([grouped.square().mean(2), keys, keys.square()]).sum(1)
        self._count += len(keys)
        return mix_plainly(layer, queries, pages, paging, tokens)

    def weights(self) -> dict[str, Tensor]:
        """What all keys have in common moves every score alike, so only their variance counts."""
        queries, means, squares = self._sums / self._count
        keys = squares - means.square()
        return {"q": queries, "k": keys, "qk": queries * keys}


def calibrate(model: Decoder, texts: Sequence[Sequence[int]]) -> dict[tuple[int, str], Tensor]:
    """By layer and kind, [KV heads, head dim]. The model must have the reference operations."""
    layers, observers = full_layers(model), {}
    for number, layer in layers.items():
        layer.mix = observers[number] = _Observer(layer)
    for ids in tqdm(texts, "Calibrating", unit=" texts", delay=0.5):
        for batch in steps(model, ids):
            model.forward(batch)
    for layer in layers.values():
        layer.mix = mix_plainly
    return {
        (number, kind): weight.argsort(dim=1, descending=True, stable=True).int().cpu()
        for number, observer in observers.items()
        for kind, weight in observer.weights().items()
    }


def steps(model: Decoder, ids: Sequence[int]) -> Iterator[Batch]:
    """Those that compute one sequence, in pages that lie in order."""
    ops, count = model.ops, -(-len(ids) // _PAGE_SIZE)
    table = torch.arange(count, dtype=torch.int32, device=ops.device)[None]
    paging, groups = Paging(table, _PAGE_SIZE, table[0, :0]), []
    for group in model.kv_groups:
        heads = heads_of(group)
        assert heads is not None
        pools = [ops.pages(heads, count, _PAGE_SIZE) for _ in range(group.layers)]
        groups.append(GroupPages(pools, paging))
    tokens = torch.tensor(ids, dtype=torch.int32, device=ops.device)
    for places in torch.arange(len(ids), dtype=torch.int32, device=ops.device).split(_STEP_TOKENS):
        rows = torch.zeros_like(places)
        yield Batch(Tokens(tokens[places], rows, places, places, places + 1, rows.long()), groups)
