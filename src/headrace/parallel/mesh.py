"""One rank's place among the others.

The ranks of a pipeline stage are consecutive, and within it those of an attention group. Such a
group has its own requests, and divides everything but the experts among its `tp_size` ranks.
"""

import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import reduce
from math import prod
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import FileStore, Store  # type: ignore[attr-defined]

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.kernels.reference import Ops
from headrace.parallel.network import LOOPBACK
from headrace.parallel.symmetric import SymmetricSum

_CLOSING_S = 2.0


def _wait_briefly(calls: list[Callable[[], None]]) -> None:
    """NCCL goes on closing for as long as a graph holds its kernels. An exit cannot wait."""
    threads = [threading.Thread(target=call, daemon=True) for call in calls]
    deadline_s = time.monotonic() + _CLOSING_S
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(max(deadline_s - time.monotonic(), 0))


@dataclass(frozen=True)
class Mesh:
    """`Mesh()` is a single rank. A larger one can plan and load, but must `connect` to run.

    Transfers work in place on contiguous tensors, and may be part of a recording.
    """

    tp_size: int = 1
    pp_size: int = 1
    rank: int = 0
    backend: str | None = None
    tp_group: "distributed.ProcessGroup | None" = None
    ep_size: int = 1  # groups of consecutive ranks in a stage, each with its own experts
    dp_size: int = 1  # attention groups
    spare_experts: int = 0  # places in each layer for further copies of experts
    peer_group: "distributed.ProcessGroup | None" = None  # this `tp_rank` of each attention group
    symmetric_sum: SymmetricSum | None = None
    _scratch: dict[tuple[str, int], Tensor] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        if min(self.tp_size, self.pp_size) < 1:
            raise LaunchError("--tp-size and --pp-size must be at least 1.")
        if not 0 <= self.rank < self.size:
            raise LaunchError(f"Rank {self.rank} is not one of {self.size} ranks.")

    @classmethod
    def of(cls, args: ServerArgs, rank: int = 0) -> "Mesh":
        return cls(
            args.tp_size // args.attn_dp_size,
            args.pp_size,
            rank,
            ep_size=args.ep_size,
            dp_size=args.attn_dp_size,
            spare_experts=args.ep_num_redundant_experts,
        )

    def connect(
        self,
        rendezvous: Path | Store,
        device: torch.device,
        *,
        symmetric: bool = False,
        backend: str | None = None,
        interface: str = LOOPBACK,
        timeout_s: float = 300,
    ) -> "Mesh":
        """Wait for the other ranks, which name the same store, or new file in a private folder.

        Ranks that share one GPU must ask for Gloo.
        """
        size, tp_size = self.size, self.tp_size
        backend = backend or distributed.get_default_backend_for_device(device)
        # Left alone, both libraries would listen on the machine's public address.
        os.environ.setdefault(f"{backend.upper()}_SOCKET_IFNAME", interface)
        timeout = timedelta(seconds=timeout_s)
        if isinstance(rendezvous, Path):
            rendezvous = FileStore(str(rendezvous.absolute()), size)
            rendezvous.set_timeout(timeout)
        distributed.init_process_group(
            backend,
            store=rendezvous,
            rank=self.rank,
            world_size=size,
            timeout=timeout,
            device_id=None if backend == "gloo" else device,
        )
        tp_group, _ = distributed.new_subgroups(tp_size, timeout=timeout)
        peer_group: Any = None
        if self.dp_size > 1:
            assert self.pp_size == 1
            peers = [list(range(first, size, tp_size)) for first in range(tp_size)]
            peer_group, _ = distributed.new_subgroups_by_enumeration(peers, timeout=timeout)
        return replace(
            self,
            backend=backend,
            tp_group=tp_group,
            peer_group=peer_group,
            symmetric_sum=SymmetricSum(tp_group, device) if symmetric else None,
        )

    def close(self) -> None:
        if self.on_device:
            _wait_briefly([distributed.destroy_process_group])
        elif self.backend is not None:
            distributed.destroy_process_group()

    def abort(self) -> None:
        """From any thread: end transfers that wait for a dead rank. Gloo's end by themselves."""
        if self.on_device:
            groups = self.tp_group, self.peer_group, distributed.group.WORLD
            _wait_briefly([group.abort for group in groups if group is not None])

    @property
    def on_device(self) -> bool:
        """Whether transfers are kernels, as with NCCL and other makers' libraries like it."""
        return self.backend not in (None, "gloo")

    @property
    def size(self) -> int:
        return self.stage_size * self.pp_size

    @property
    def stage_size(self) -> int:
        return self.tp_size * self.dp_size

    @property
    def stage_rank(self) -> int:
        return self.rank % self.stage_size

    @property
    def dp_rank(self) -> int:
        return self.stage_rank // self.tp_size

    @property
    def scatters_experts(self) -> bool:
        """Whether some of what a token needs of them lies outside a rank's own stack."""
        return self.ep_size > 1 or self.dp_size > 1

    def expert_group(self, stage_ranks: Any) -> Any:
        """Of one rank, or of an array of them."""
        return stage_ranks * self.ep_size // self.stage_size

    @property
    def tp_rank(self) -> int:
        return self.rank % self.tp_size

    @property
    def stage(self) -> int:
        return self.rank // self.stage_size

    @property
    def is_first_stage(self) -> bool:
        return self.stage == 0

    @property
    def is_last_stage(self) -> bool:
        return self.stage == self.pp_size - 1

    @property
    def sampling_rank(self) -> int:
        """The first of this attention group's last stage, which alone draws tokens and drafts."""
        return self.size - self.stage_size + self.dp_rank * self.tp_size

    @property
    def samples(self) -> bool:
        return self.rank == self.sampling_rank

    def scratch(self, like: Tensor, *shape: int, owner: str = "") -> Tensor:
        """Room for one transfer, which the owner's next may overwrite.

        A recording keeps alive whatever its foreign calls name, so all of them name these few.
        """
        needed = prod(shape) * like.itemsize
        size = 1 << (needed - 1).bit_length()
        if (owner, size) not in self._scratch:
            self._scratch[owner, size] = like.new_empty(size, dtype=torch.uint8)
        return self._scratch[owner, size][:needed].view(like.dtype).view(shape)

    def enqueue(self, ops: Ops, function: Callable[[], object]) -> None:
        """Run a transfer, or torch code beside one. A graph cannot capture those of Gloo."""

        def run() -> None:
            function()

        if self.on_device:
            run()
        else:
            ops.foreign(run)

    def all_reduce(self, ops: Ops, x: Tensor) -> None:
        """Sum over the tensor-parallel ranks."""
        if self.tp_size == 1:
            return
        if ops.deterministic and self.tp_size > 2:
            self._sum_in_order(ops, x)
        elif self.symmetric_sum is not None and self.symmetric_sum.takes(x):
            self.symmetric_sum(x)
        elif self.on_device:
            distributed.all_reduce(x, group=self.tp_group)
        else:
            total = self.scratch(x, *x.shape)
            ops.copy_rows(x, total)
            self.enqueue(ops, lambda: distributed.all_reduce(total, group=self.tp_group))
            ops.copy_rows(total, x)

    def _sum_in_order(self, ops: Ops, x: Tensor) -> None:
        """A ring adds the ranks in an order that depends on where in the step a token lies."""
        terms = self.scratch(x, self.tp_size, *x.shape)
        ops.copy_rows(x, terms[self.tp_rank])
        self.all_gather(ops, terms[self.tp_rank], terms)
        self.enqueue(ops, lambda: reduce(Tensor.add_, terms))
        ops.copy_rows(terms[0], x)

    def all_gather(self, ops: Ops, x: Tensor, out: Tensor) -> None:
        """`out[i]` receives the `x` of `tp_rank` i, which may be its own `out[i]`."""
        self.enqueue(ops, lambda: distributed.all_gather(list(out), x, self.tp_group))

    def broadcast(self, ops: Ops, *tensors: Tensor) -> None:
        """Copy from the first tensor-parallel rank to the others, in one transfer."""
        if self.tp_size == 1:
            return
        pieces = [tensor.view(-1).view(torch.uint8) for tensor in tensors]
        sizes = [len(piece) for piece in pieces]
        packed = self.scratch(pieces[0], sum(sizes))

        def broadcast() -> None:
            if self.tp_rank == 0:
                torch.cat(pieces, out=packed)
            distributed.broadcast(packed, self.rank - self.tp_rank, self.tp_group)
            if self.tp_rank > 0:
                for piece, received in zip(pieces, packed.split(sizes), strict=True):
                    piece.copy_(received)

        self.enqueue(ops, broadcast)

    def swap(
        self,
        ops: Ops,
        x: Tensor,
        out: Tensor,
        sent: list[int] | None = None,
        received: list[int] | None = None,
    ) -> Callable[[], None]:
        """Begin an all-to-all of rows with the peers, in parts that are equal unless given.

        Neither tensor may be touched until the returned function has been called.
        """
        staged = self._via_host(x)
        under_way: list[tuple[Any, Tensor]] = []

        def begin() -> None:
            leaving, landing = (
                (x.cpu(), torch.empty_like(out, device="cpu")) if staged else (x, out)
            )
            work = distributed.all_to_all_single(
                landing, leaving, received, sent, self.peer_group, async_op=True
            )
            under_way.append((work, landing))

        def end() -> None:
            work, landing = under_way.pop()
            work.wait()
            if staged:
                out.copy_(landing)

        self.enqueue(ops, begin)
        return lambda: self.enqueue(ops, end)

    def send(self, ops: Ops, x: Tensor) -> None:
        """Pass a tensor to the same rank of the next stage."""
        peer = self.rank + self.stage_size
        self.enqueue(ops, lambda: distributed.send(x.cpu() if self._via_host(x) else x, peer))

    def receive(self, ops: Ops, out: Tensor) -> None:
        """Take what the previous stage sends."""
        landing = torch.empty_like(out, device="cpu") if self._via_host(out) else out

        def receive() -> None:
            distributed.recv(landing, self.rank - self.stage_size)
            if landing is not out:
                out.copy_(landing)

        self.enqueue(ops, receive)

    def _via_host(self, x: Tensor) -> bool:
        """Gloo cannot send a GPU's tensors from point to point."""
        return self.backend == "gloo" and not x.is_cpu
