"""What a rank needs of the others while it starts. Every rank makes the same calls."""

import atexit
import logging
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

import torch
from torch.distributed import Store  # type: ignore[attr-defined]

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, node_ranks
from headrace.core.wire import Codec
from headrace.engine.ranks import cores
from headrace.parallel import Mesh, network

log = logging.getLogger(__name__)

Value = TypeVar("Value")

# Ranks wait for each other's compilers on the mesh, however short the watchdog's patience is.
_LEAST_TIMEOUT_S = 300


def share_device(args: ServerArgs, device: torch.device) -> bool:
    """Whether a machine's ranks are on one device. Otherwise each has its own."""
    return device.type == "cpu" or args.gpu_id_step == 0


class Participant(ABC):
    def __init__(self, args: ServerArgs, rank: int) -> None:
        self.args = args
        self.mesh = Mesh.of(args, rank)
        self.addresses: tuple[str, str] | None = None  # of this node and node 0, if there are nodes
        self.device = torch.device("cpu")
        self._all_cpus: set[int] | None = None  # those of this process before it was bound

    @abstractmethod
    def _exchange(self, part: bytes) -> list[bytes]: ...

    def exchange(self, value: Value) -> list[Value]:
        """Wait for every rank, and return the values that they gave, in their order."""
        codec: Codec[Value] = Codec(type(value))
        return [codec.decode(part) for part in self._exchange(codec.encode(value))]

    def wait_for_all(self) -> None:
        self._exchange(b"")

    def check_alike(self, facts: dict[str, str]) -> None:
        """Each node has its own files and devices. Where they differ, transfers would hang."""
        for rank, theirs in enumerate(everyone := self.exchange(facts)):
            for name in facts:
                if theirs[name] != everyone[0][name]:
                    node = rank // node_ranks(self.args)
                    raise LaunchError(f"Node {node} has another {name} than node 0")

    def connect(self, device: torch.device) -> Mesh:
        symmetric = self._sums_symmetrically(device)
        if (mesh := self.mesh).size == 1:
            return mesh
        self.device, ranks = device, node_ranks(self.args)
        if device.type == "cpu":
            self._all_cpus = cores.bind(mesh.rank % ranks, ranks)
        # The rendezvous would not notice a rank that has failed to start.
        self.wait_for_all()
        timeout_s = max(self.args.watchdog_timeout, _LEAST_TIMEOUT_S)
        with self._rendezvous(timeout_s) as (rendezvous, interface):
            self.mesh = mesh.connect(
                rendezvous,
                device,
                symmetric=symmetric,
                backend="gloo" if share_device(self.args, device) else None,
                interface=interface,
                timeout_s=timeout_s,
            )
            self.wait_for_all()
        return self.mesh

    def _sums_symmetrically(self, device: torch.device) -> bool:
        args, ranks = self.args, self.mesh.tp_size
        if not args.enable_torch_symm_mem:
            return False
        suits = ranks > 1 and not share_device(args, device) and node_ranks(args) % ranks == 0
        if not suits and self.mesh.rank == 0:
            log.warning(
                "Ignoring --enable-torch-symm-mem: it is for tensor-parallel GPUs of one machine"
            )
        return suits

    @contextmanager
    def _rendezvous(self, timeout_s: float) -> Iterator[tuple[Path | Store, str]]:
        """Where the ranks meet, and the network interface that they use."""
        leads = self.mesh.rank == 0
        if self.addresses is not None:
            own, first = self.addresses
            store = network.open_store(own, timeout_s) if leads else None
            port = self.exchange(store.port if store else 0)[0]
            yield store or network.reach_store(first, port, timeout_s), network.interface_of(own)
            return
        # Only this user can enter the folder.
        own_folder = tempfile.mkdtemp(prefix="headrace-") if leads else ""
        try:
            yield Path(self.exchange(own_folder)[0], "rendezvous"), network.LOOPBACK
        finally:
            self._leave_folder(own_folder)

    def _leave_folder(self, folder: str) -> None:
        """Remove it now if possible, so that no crash leaves it. NCCL goes on using it."""
        if folder and self.mesh.on_device:
            atexit.register(shutil.rmtree, folder, ignore_errors=True)
        elif folder:
            shutil.rmtree(folder, ignore_errors=True)
