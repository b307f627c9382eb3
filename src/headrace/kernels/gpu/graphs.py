"""Recordings as graphs, in pieces wherever a foreign call breaks them."""

from collections.abc import Callable
from typing import Any

import torch

from headrace.kernels.accelerator import capture_mode, graph_type, runtime


class Graphs:
    def __init__(self, device: torch.device, stream: torch.Stream | None = None) -> None:
        self._runtime, self._graph_type = runtime(device), graph_type(device)
        self._stream = self._runtime.Stream(device) if stream is None else stream
        self._pool = self._runtime.graph_pool_handle()
        self._mode = capture_mode(device)
        self._pieces: list[Callable[[], None]] = []
        self._graph: Any = None
        with self._runtime.stream(self._stream):
            # cuBLAS sets up a workspace for each stream, which it cannot do while capturing.
            square = torch.ones(16, 16, device=device)
            torch.addmm(square[0], square, square @ square)
        # A pool cannot be used again once its last graph is gone, so one graph stays.
        self._anchor = self.record(square.zero_)

    def record(self, function: Callable[[], object]) -> Callable[[], None]:
        pieces = self._pieces = []
        self._stream.wait_stream(self._runtime.current_stream())
        with self._runtime.stream(self._stream):
            self._begin()
            try:
                function()
            finally:
                self._end()

        def replay() -> None:
            for piece in pieces:
                piece()

        return replay

    def foreign(self, function: Callable[[], None]) -> None:
        if self._graph is None:
            function()
            return
        self._end()
        self._pieces.append(function)
        self._begin()

    def _begin(self) -> None:
        self._graph = self._graph_type()
        self._graph.capture_begin(self._pool, **self._mode)

    def _end(self) -> None:
        graph, self._graph = self._graph, None
        graph.capture_end()
        self._pieces.append(graph.replay)


class TwinGraphs:
    """A graph keeps the multiprocessors of the stream that captured it. So each recording is also
    made on `stream`, for the replays that happen there.
    """

    def __init__(self, usual: "Graphs | TwinGraphs", stream: torch.cuda.Stream) -> None:
        self._both = usual, Graphs(stream.device, stream)
        self._handle = stream.cuda_stream

    def record(self, function: Callable[[], None]) -> Callable[[], None]:
        replays = [graphs.record(function) for graphs in self._both]
        return lambda: replays[self._is_there()]()

    def foreign(self, function: Callable[[], None]) -> None:
        self._both[self._is_there()].foreign(function)

    def _is_there(self) -> bool:
        return bool(torch.cuda.current_stream().cuda_stream == self._handle)
