"""Rank 0's hold on the other ranks: starting them, hearing them, and knowing when one is gone."""

import select
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import contextmanager
from typing import NoReturn

import torch

from headrace.core.errors import LaunchError
from headrace.core.options import ServerArgs, node_ranks, without_secrets
from headrace.core.wire import Codec
from headrace.engine.child import Child, how_it_ended
from headrace.engine.nodes.hosting import LOST, RemoteRank, admit_ranks
from headrace.engine.pipe import Pipe, pipe_ends
from headrace.engine.ranks import RANK_MODULE, cores, pace
from headrace.engine.ranks.messages import (
    Answer,
    Broke,
    Done,
    Offer,
    Opened,
    Order,
    Pace,
    Probe,
    Stepped,
)
from headrace.engine.ranks.participant import Participant

_EXIT_S = 5.0  # how long a rank may take to end, once it is told to or has broken a transfer


class RankError(RuntimeError):
    """Another rank has died or failed, so the engine cannot go on."""


class Team(Participant):
    """With a single rank it has no members, and nothing but start-up goes through it."""

    def __init__(self, args: ServerArgs) -> None:
        if args.node_rank > 0:
            raise LaunchError("A --node-rank above 0 works only with `headrace serve`")
        super().__init__(args, rank=0)
        self.opened: dict[int, Opened | None] = {}  # by key; None until the answer comes
        self._children: dict[int, Child | RemoteRank] = {}  # by rank, like the next two
        self._pipes: dict[int, Pipe] = {}
        self._offers: dict[int, bytes] = {}
        self._stepped: defaultdict[int, deque[Stepped]] = defaultdict(deque)
        self._broken: list[tuple[int, Broke]] = []
        self._orders: Codec[Order] = Codec(Order)
        self._answers: Codec[Answer] = Codec(Answer)
        self._readable = select.poll()
        self._all_threads = torch.get_num_threads()
        self._paces, self._probed_s = pace.Paces(self.mesh.size), time.monotonic()
        self._failed = self._closed = False

    @contextmanager
    def starting(self, depth: int) -> Iterator["Team"]:
        """Start the other ranks, and end them again if the block does not get to its end."""
        try:
            self._spawn(depth)
            with self.blaming():
                yield self
        except BaseException:
            self._failed = True
            self.close()
            raise

    def _spawn(self, depth: int) -> None:
        if self.mesh.size == 1:
            return
        torch.set_num_threads(max(self._all_threads // node_ranks(self.args), 1))
        brief = {"options": without_secrets(self.args), "depth": depth}
        for rank, remote in admit_ranks(self.args, brief).items():
            self.addresses = remote.own_address, remote.own_address
            self._adopt(rank, remote, remote.descriptor)
        for rank in range(1, node_ranks(self.args)):
            ours, theirs = pipe_ends()
            own = {"rank": rank, "pipe": theirs, "addresses": self.addresses}
            self._adopt(rank, Child(RANK_MODULE, brief | own, [theirs]), ours)

    def _adopt(self, rank: int, child: Child | RemoteRank, descriptor: int) -> None:
        self._children[rank], self._pipes[rank] = child, Pipe(descriptor)
        self._readable.register(descriptor, select.POLLIN)
        child.exit_code.add_done_callback(lambda _: self._note_exit())

    def close(self) -> None:
        if self._closed or not self._children:
            return
        self._closed = True
        if self._failed:
            for child in self._children.values():
                child.kill()
            self.mesh.abort()
        self.tell_all(Done())
        self.mesh.close()
        for rank, child in self._children.items():
            child.close(_EXIT_S)
            self._pipes[rank].close()
        torch.set_num_threads(self._all_threads)
        if self._all_cpus is not None:
            cores.confine(self._all_cpus)

    def tell(self, rank: int, order: Order) -> None:
        self._pipes[rank].send(self._orders.encode(order))

    def tell_all(self, order: Order) -> None:
        message = self._orders.encode(order)
        for pipe in self._pipes.values():
            pipe.send(message)

    def listen(self, *, patiently: bool = False) -> None:
        """Take in what the ranks have said, waiting for something if `patiently`."""
        if not self._readable.poll(None if patiently else 0):
            return
        for rank, pipe in self._pipes.items():
            self._read(rank)
            if self._broken or pipe.ended:
                self._blame()

    def next_step(self, rank: int) -> Stepped:
        while not self._stepped[rank]:
            self.listen(patiently=True)
        return self._stepped[rank].popleft()

    def compare_paces(self) -> None:
        """Between steps, if it is time. Ranks on one GPU would only measure each other."""
        if time.monotonic() - self._probed_s < pace.INTERVAL_S:
            return
        self._probed_s = time.monotonic()
        if self.device.type == "cpu" or self.args.gpu_id_step > 0:
            self.listen()  # for the answers of the last round
            self.tell_all(Probe())
            self._paces.note(0, pace.probe(self.device))

    def check(self) -> None:
        """Raise if a rank has ended. This costs next to nothing."""
        if self._failed:
            self._blame()

    @contextmanager
    def blaming(self) -> Iterator[None]:
        """Where a transfer breaks because a rank is gone, say that instead."""
        try:
            yield
        except RuntimeError as error:
            if isinstance(error, RankError) or not self._children or not self._await_exit():
                raise
            self._blame()

    def _exchange(self, part: bytes) -> list[bytes]:
        while len(self._offers) < len(self._pipes):
            self.listen(patiently=True)
        parts = [part, *(self._offers.pop(rank) for rank in sorted(self._pipes))]
        self.tell_all(Offer(parts))
        return parts

    def _read(self, rank: int) -> None:
        for message in self._pipes[rank].receive():
            match answer := self._answers.decode(message):
                case Stepped():
                    self._stepped[rank].append(answer)
                case Opened(key=key) if key in self.opened:
                    self.opened[key] = answer
                case Offer(parts=[part]):
                    self._offers[rank] = part
                case Pace():
                    self._paces.note(rank, answer.seconds)
                case Broke():
                    self._broken.append((rank, answer))

    def _note_exit(self) -> None:
        """Runs in another thread, since this one may be waiting for the rank that ended."""
        if not self._closed:
            self._failed = True
            self.mesh.abort()

    def _await_exit(self) -> bool:
        exits = [child.exit_code for child in self._children.values()]
        return bool(wait(exits, _EXIT_S, FIRST_COMPLETED).done)

    def _blame(self) -> NoReturn:
        """One rank's end breaks the others' transfers, so a rank that said nothing comes first."""
        self._failed = True
        for rank in self._pipes:
            self._read(rank)
        spoke = dict(self._broken)
        for rank, child in self._children.items():
            if rank not in spoke and (self._pipes[rank].ended or child.exit_code.done()):
                child.close(_EXIT_S)
                if (code := child.exit_code.result()) == LOST:
                    raise RankError(f"rank {rank} was lost with its node")
                raise RankError(f"rank {rank} {how_it_ended(code)}")
        rank, broke = self._broken[0]
        if broke.at_launch:
            raise LaunchError(broke.message)
        raise RankError(f"rank {rank} raised {broke.message}")
