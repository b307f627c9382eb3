"""NIXL and Mooncake, which read a prefill server's host memory over RDMA, or else over TCP.

Neither checks the cluster's secret, so without one they must keep to loopback or not run.
"""

import logging
import os
import re
import socket
import time
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from headrace.core.copies import address_of
from headrace.core.options import ServerArgs
from headrace.stores.transport import Rows, Unsettled, Window

Runs: TypeAlias = list[tuple[int, int, int]]  # own addresses, theirs, and lengths

_POLL_S = 0.0002
_READ_S = 30.0
_LEAST_MOONCAKE_TIMEOUT_S = 5.0


class _Link:
    """It reads one byte when it is made, so that a path that does not work means TCP."""

    def __init__(self, read: Callable[[Runs], None], own: int, theirs: int, scratch: int) -> None:
        self._read, self._own, self._theirs = read, own, theirs
        read([(scratch, theirs, 1)])

    def read(self, copies: Sequence[Rows]) -> None:
        runs = (run for copy in copies for run in copy.runs())
        self._read([(self._own + to, self._theirs + of, length) for to, of, length in runs])


class Nixl:
    name = "nixl"

    def __init__(self, args: ServerArgs, cells: NDArray[np.uint8]) -> None:
        nixl = _package("nixl", self.name)
        logging.getLogger("nixl").setLevel(logging.WARNING)
        self._cells, self._scratch = cells, np.zeros(1, np.uint8)
        self._links: weakref.WeakValueDictionary[bytes, _Link] = weakref.WeakValueDictionary()
        # UCX names a device with its port.
        devices = re.sub(r"(^|,)([^,:]+)(?=,|$)", r"\1\2:1", args.disaggregation_ib_device or "")
        with _translated():
            # That thread never sleeps. A decode server needs none, since it polls its own reads.
            settings = nixl.nixl_agent_config(
                enable_prog_thread=args.disaggregation_mode == "prefill",
                backends=[],
                sync_mode=nixl.nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT,
            )
            self._agent = agent = nixl.nixl_agent(uuid.uuid4().hex, settings)
            with _environment(UCX_NET_DEVICES=devices if args.cluster_secret else "lo"):
                agent.create_backend("UCX")
            for array in (cells, self._scratch):
                agent.register_memory([(address_of(array), array.nbytes, 0, "")], "DRAM")
            self.handle: bytes = agent.get_agent_metadata()

    def link(self, window: Window) -> _Link:
        if (link := self._links.get(window.handle)) is None:  # an agent can be added only once
            with _translated():
                name = self._agent.add_remote_agent(window.handle)
            own, scratch = address_of(self._cells), address_of(self._scratch)
            link = _Link(partial(self._read, name), own, window.address, scratch)
            self._links[window.handle] = link
            weakref.finalize(link, self._forget, name).atexit = False
        return link

    def _read(self, name: bytes, runs: Runs) -> None:
        agent, deadline_s = self._agent, time.monotonic() + _READ_S
        with _translated():
            own = agent.get_xfer_descs([(to, length, 0) for to, _, length in runs], "DRAM")
            theirs = agent.get_xfer_descs([(of, length, 0) for _, of, length in runs], "DRAM")
            transfer = agent.initialize_xfer("READ", own, theirs, name)
            state = agent.transfer(transfer)
            while state == "PROC" and time.monotonic() < deadline_s:
                time.sleep(_POLL_S)
                state = agent.check_xfer_state(transfer)
        if state != "DONE":
            raise (Unsettled if state == "PROC" else OSError)("NIXL could not read its memory")

    def _forget(self, name: bytes) -> None:
        with suppress(Exception):  # NIXL has itself dropped an agent that died
            self._agent.remove_remote_agent(name)


class Mooncake:
    name = "mooncake"

    def __init__(self, args: ServerArgs, cells: NDArray[np.uint8]) -> None:
        if not args.cluster_secret:
            raise OSError("it listens on every address, so it needs --cluster-secret")
        self._engine = engine = _package("mooncake.engine", self.name).TransferEngine()
        self._cells, self._scratch = cells, np.zeros(1, np.uint8)
        anywhere = args.host in ("0.0.0.0", "::")
        host = socket.gethostbyname(socket.gethostname()) if anywhere else args.host
        # Without a device for RDMA it takes TCP by itself.
        with _environment(MC_TCP_BIND_ADDRESS=host):
            if engine.initialize(host, "P2PHANDSHAKE", "rdma", args.disaggregation_ib_device or ""):
                raise OSError("its engine did not start")
        for array in (cells, self._scratch):
            if engine.register_memory(address_of(array), array.nbytes):
                raise OSError("it could not register host memory")
        host = f"[{host}]" if ":" in host else host
        self.handle = f"{host}:{engine.get_rpc_port()}".encode()

    def link(self, window: Window) -> _Link:
        read = partial(self._read, window.handle.decode(errors="replace"))
        return _Link(read, address_of(self._cells), window.address, address_of(self._scratch))

    def _read(self, name: str, runs: Runs) -> None:
        began_s = time.monotonic()
        if self._engine.batch_transfer_sync_read(name, *map(list, zip(*runs, strict=True))):
            # It does not say whether the read has failed or has only been given up.
            late = time.monotonic() - began_s >= _LEAST_MOONCAKE_TIMEOUT_S
            raise (Unsettled if late else OSError)("Mooncake could not read its memory")


def _package(module: str, extra: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise OSError(f"it needs headrace[{extra}] ({error})") from None


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors have no base of their own
        raise OSError(f"NIXL answered {error}") from None


@contextmanager
def _environment(**settings: str) -> Iterator[None]:
    """These libraries take some settings only so. The user's own prevail."""
    added = {name: value for name, value in settings.items() if value and name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]
