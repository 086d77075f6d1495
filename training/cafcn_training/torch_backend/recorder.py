"""Captures PyTorch work as CUDA graphs."""

from collections.abc import Callable

import torch

from cafcn_training.torch_backend.devices import GPU

_TIMED_CALLS, _TIMED_REPLAYS = 10, 4


class Recorder:
    """Its graphs share their memory, so they must run one at a time and keep their results elsewhere."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream(GPU)
        self._pool = torch.cuda.graph_pool_handle()
        # All are kept: destroying one can free the pool, or the cuBLAS workspace, that the others use.
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, work: Callable[[], object], calls: int = 1) -> torch.cuda.CUDAGraph:
        with torch.cuda.stream(self.stream):
            work()  # compiling, planning and tuning must not be captured
            self.stream.synchronize()
            self._graphs.append(graph := torch.cuda.CUDAGraph())
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                for _ in range(calls):
                    work()
            finally:
                graph.capture_end()
        return graph

    def milliseconds(self, work: Callable[[], object]) -> float:
        graph = self.capture(work, _TIMED_CALLS)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(_TIMED_REPLAYS)]
        with torch.cuda.stream(self.stream):
            for mark in marks:
                graph.replay()
                mark.record(self.stream)
        self.stream.synchronize()
        return float(min(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))) / _TIMED_CALLS

    def close(self) -> None:
        self._graphs.clear()
