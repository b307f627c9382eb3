"""What a model is given for one step. There is no other context."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from headrace.kernels.operands import Paging, Tokens
from headrace.layers.dispatch import Lane


@dataclass(frozen=True, eq=False)
class GroupPages:
    """One KV group on the device."""

    layers: Sequence[Tensor]  # a pool from `Ops.pages` for each layer of the group
    paging: Paging


@dataclass(frozen=True, eq=False)
class Batch:
    tokens: Tokens
    groups: Sequence[GroupPages]  # in the order of the model's `kv_groups`
    lane: Lane | None = None  # where the mesh scatters experts
