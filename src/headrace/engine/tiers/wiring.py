"""Builds the cache's lower tiers and disaggregation from the options, on rank 0."""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from headrace.cache import PrefixCache
from headrace.core.copies import CopyOrder
from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs
from headrace.core.seams import Gate, Ranks
from headrace.engine.tiers.cuda_ipc import CudaIpc
from headrace.engine.tiers.host_memory import GB, HostSide
from headrace.stores.entry import HEADER_BYTES
from headrace.stores.folder import Folder
from headrace.stores.peer import Peer
from headrace.stores.rdma import Mooncake, Nixl
from headrace.stores.store import Store
from headrace.stores.transport import Links, Transport
from headrace.stores.valkey import Valkey
from headrace.tiers.exporting import Exporting
from headrace.tiers.fetching import Fetching
from headrace.tiers.frames import Frames
from headrace.tiers.host import HostTier
from headrace.tiers.rooms import Rooms
from headrace.tiers.storage import Writer
from headrace.tiers.traffic import Traffic

log = logging.getLogger(__name__)

_LAST_WRITES_S = 3.0


class Outside:
    """The store and the port. They are opened before the weights load, so a fault shows early."""

    def __init__(self, args: ServerArgs) -> None:
        self.store = _open_store(args)
        self.listener = _listen(args) if args.disaggregation_mode == "prefill" else None
        self.shares_pages = self.store is not None or args.disaggregation_mode != "null"

    @classmethod
    @contextmanager
    def opening(cls, args: ServerArgs) -> Iterator["Outside"]:
        """The port is closed again if the block does not get to its end."""
        outside = cls(args)
        try:
            yield outside
        except BaseException:
            if outside.listener is not None:
                outside.listener.close()
            raise


class Tiers:
    """`gates` go after all others, and `ranks` replaces those that were given."""

    def __init__(
        self,
        args: ServerArgs,
        outside: Outside,
        side: HostSide,
        identity: bytes,
        cache: PrefixCache,
        ranks: Ranks,
        send: Callable[[CopyOrder], None],
    ) -> None:
        self.ranks, self.copier = ranks, side.copier
        self.gates: list[Gate] = []
        self.writer: Writer | None = None
        self._closing = closing = ExitStack()
        closing.callback(side.copier.close)
        frames, store, timeout_s = Frames(side.memory), outside.store, args.disaggregation_timeout
        if store is not None:
            self.writer = Writer(store, frames, identity)
            closing.callback(self.writer.close)
            closing.callback(self.writer.drain, _LAST_WRITES_S)
        self.host = HostTier(
            cache,
            frames,
            Traffic(frames, [pool.size for pool in cache.pools], send),
            identity,
            args.hicache_write_policy if args.enable_hierarchical_cache else None,
            self.writer.write if self.writer else None,
        )
        transport = _open_transport(args, side)
        # Before the fetch, whose pins would otherwise be held while more frames are waited for.
        if outside.listener is not None:
            rooms = Rooms(
                outside.listener, frames, identity, args.cluster_secret, timeout_s, transport
            )
            closing.callback(rooms.close)
            self.ranks = exporting = Exporting(self.host, rooms, ranks, timeout_s)
            self.gates.append(exporting)
        decodes = args.disaggregation_mode == "decode"
        if store is not None or decodes:
            if (links := Links(transport) if transport else None) is not None:
                closing.callback(links.close)
            peer_of = partial(
                Peer,
                identity=identity,
                secret=args.cluster_secret,
                timeout_s=timeout_s,
                entry_bytes=HEADER_BYTES + max(side.memory.layout.page_bytes),
                links=links,
            )
            policy = args.hicache_storage_prefetch_policy
            fetching = Fetching(self.host, store, policy, peer_of if decodes else None, timeout_s)
            closing.callback(fetching.close)
            self.gates.append(fetching)

    def close(self) -> None:
        self._closing.close()


def _open_store(args: ServerArgs) -> Store | None:
    backend = args.hicache_storage_backend
    if backend is None:
        return None
    if backend == "valkey":
        if args.hicache_storage_url is None:
            raise LaunchError("--hicache-storage-backend valkey needs --hicache-storage-url")
        return Valkey(args.hicache_storage_url)
    if backend == "hf3fs":
        log.warning("hf3fs is used as any other mount: name it with --hicache-storage-dir")
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "headrace", "kv")
    folder = Path(args.hicache_storage_dir or default).expanduser()
    return Folder(folder, int(args.hicache_storage_size * GB))


def _open_transport(args: ServerArgs, side: HostSide) -> Transport | None:
    backend, cells = args.disaggregation_transfer_backend, side.memory.cells
    if args.disaggregation_ib_device and backend not in ("nixl", "mooncake"):
        log.warning("--disaggregation-ib-device has no effect with the %s transport", backend)
    if backend == "tcp" or args.disaggregation_mode == "null":
        return None
    try:
        if backend == "cuda_ipc":
            return CudaIpc(args, cells, side.device)
        assert isinstance(cells, np.ndarray)
        return Nixl(args, cells) if backend == "nixl" else Mooncake(args, cells)
    except OSError as error:
        log.warning("Pages travel over TCP instead of %s: %s", backend, error)
        return None


def _listen(args: ServerArgs) -> socket.socket:
    port = args.disaggregation_bootstrap_port
    try:
        family, *_, address = socket.getaddrinfo(args.host, port, type=socket.SOCK_STREAM)[0]
        if not (args.cluster_secret or ipaddress.ip_address(address[0]).is_loopback):
            raise LaunchError("Off loopback, a prefill server needs --cluster-secret")
        return socket.create_server(address, family=family, backlog=1024)
    except OSError as error:
        problem = f"Cannot listen on --disaggregation-bootstrap-port {port}: {error.strerror}"
        raise LaunchError(problem) from None
