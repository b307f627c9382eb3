"""Reading a model's weights back in the form that its checkpoint has them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from headrace.core.errors import RequestError
from headrace.layers.decoder import Decoder
from headrace.layers.weights import Weight
from headrace.models.checkpoint import Checkpoint


def parts_of(model: Decoder, served: Checkpoint, name: str) -> list[Weight]:
    """The weights that make up a tensor, under the checkpoint's name for it or the model's."""
    for own in (name, served.weight_name(name)):
        own = model.embedding.name if model.tied and own == model.head_name else own
        if parts := [weight for weight in model.weights if weight.name == own]:
            return parts
    raise RequestError(f"the model has no weight {name!r}", field="name")


def read_rows(parts: Sequence[Weight], rows: range) -> Tensor:
    """Those rows of the stored tensor in float32, with NaN where this rank holds nothing."""
    if parts[0].transposed:
        return _read(parts, range(parts[0].axes[0].total)).T[rows.start : rows.stop]
    return _read(parts, rows)


def _read(parts: Sequence[Weight], rows: range) -> Tensor:
    whole = torch.full((len(rows), *(axis.total for axis in parts[0].axes[1:])), torch.nan)
    for weight in parts:
        own, *others = (axis.own for axis in weight.axes)
        held = range(max(rows.start, own.start), min(rows.stop, own.stop))
        if weight.target is None or not held or not weight.elements:
            continue
        places = _unpaired(torch.arange(held.start, held.stop), weight.paired)
        places += weight.first_row - own.start
        first, end = int(places.min()), int(places.max()) + 1
        if isinstance(weight.target, Tensor):
            values = weight.target[first:end]
        else:
            values = weight.target.read(first, end - first)
        index = slice(held.start - rows.start, held.stop - rows.start)
        columns = (slice(axis.start, axis.stop) for axis in others)
        whole[index, *columns] = values.cpu()[places - first].reshape(len(held), *map(len, others))
    return whole


def _unpaired(rows: Tensor, paired: tuple[int, int] | None) -> Tensor:
    """Where `Weight.write` puts these rows."""
    if paired is None:
        return rows
    size, turned = paired
    within = rows % size
    moved = rows - within + within % 2 * (turned // 2) + within // 2
    return torch.where(within < turned, moved, rows)
