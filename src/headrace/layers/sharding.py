"""Which channels, heads, experts and layers fall to a rank."""

from dataclasses import dataclass

from headrace.core.errors import LaunchError
from headrace.kernels.operands import Heads
from headrace.parallel import Mesh
from headrace.parallel.placement import Placement


@dataclass(frozen=True)
class Share:
    """The part of an axis of length `total` that this rank holds."""

    total: int
    own: range

    @classmethod
    def whole(cls, total: int) -> "Share":
        return cls(total, range(total))

    def times(self, width: int) -> "Share":
        return Share(self.total * width, range(self.own.start * width, self.own.stop * width))


def share_channels(total: int, mesh: Mesh) -> Share:
    return Share(total, _part(total, mesh.tp_rank, mesh.tp_size))


def share_heads(heads: Heads, mesh: Mesh) -> tuple[Share, Share]:
    """The query heads and the KV heads that they read. Ranks need not hold equally many."""
    queries, keys = heads.query_heads, heads.kv_heads
    if mesh.tp_size > queries:
        sizes = f"1 to {queries}" + f" times {mesh.dp_size}" * (mesh.dp_size > 1)
        raise LaunchError(
            f"{queries} query heads cannot fill {mesh.tp_size} ranks. --tp-size can be {sizes}."
        )
    own = share_kv_heads(keys, mesh)
    readers = own.times(queries // keys).own
    if mesh.tp_size > keys:
        holders = _part(mesh.tp_size, own.own.start, keys)
        part = _part(len(readers), holders.index(mesh.tp_rank), len(holders))
        readers = readers[part.start : part.stop]
    return Share(queries, readers), own


def share_kv_heads(total: int, mesh: Mesh) -> Share:
    """With too few of them, neighbours hold the same one."""
    if mesh.tp_size <= total:
        return share_channels(total, mesh)
    head = total * mesh.tp_rank // mesh.tp_size
    return Share(total, range(head, head + 1))


def share_experts(routed: int, shared: int, channels: int, mesh: Mesh) -> tuple[Placement, Share]:
    """Each group's experts at launch, and this rank's channels of them.

    With attention groups, each has the shared experts, or one would be sent every token.
    """
    if mesh.ep_size > routed:
        raise LaunchError(f"{routed} experts cannot fill the {mesh.ep_size} groups of --ep-size.")
    if mesh.spare_experts > (most := routed * (mesh.ep_size - 1)):
        raise LaunchError(f"With this --ep-size, --ep-num-redundant-experts can be at most {most}.")
    pieces, groups = range(routed, routed + shared), mesh.ep_size
    placement = [list(_part(routed, group, groups)) for group in range(groups)]
    for _ in range(mesh.spare_experts):
        held = min(placement, key=len)
        held.append((held[-1] + 1) % routed)
    for group, held in enumerate(placement):
        held += pieces if mesh.dp_size > 1 else pieces[group::groups]
    ranks = mesh.stage_size // groups
    return placement, Share(channels, _part(channels, mesh.stage_rank % ranks, ranks))


def share_layers(total: int, mesh: Mesh) -> range:
    if mesh.pp_size > total:
        raise LaunchError(
            f"{total} layers cannot fill {mesh.pp_size} stages. --pp-size can be 1 to {total}."
        )
    return _part(total, mesh.stage, mesh.pp_size)


def _part(total: int, index: int, parts: int) -> range:
    # Rounding up never makes the last part a larger one: the last stage also has the head.
    return range(-(-total * index // parts), -(-total * (index + 1) // parts))
