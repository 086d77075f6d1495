"""Compiles a step's passes and replays them as a CUDA graph: small kernels take longer to launch than to run."""

from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])

WARM_UP_STEPS = 3


def compile_if(wanted: bool, function: Function) -> Function:
    return cast(Function, torch.compile(function, dynamic=False)) if wanted else function


class Replay:
    """`passes` sets the gradients and gives the loss. It is always handed tensors of the same shapes."""

    def __init__(self, passes: Callable[[Any], Tensor]) -> None:
        self._passes, self._calls = passes, 0
        self._stream, self._graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()

    def __call__(self, inputs: Any) -> Tensor:
        self._calls += 1
        if self._calls < WARM_UP_STEPS:  # compiling and choosing kernels cannot be captured
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                loss = self._passes(inputs)
            self._stream.synchronize()
            return loss
        if self._calls == WARM_UP_STEPS:
            self._inputs = _tensors(inputs)
            # Another thread may be pinning the next step's memory.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._passes(inputs)
        for kept, new in zip(self._inputs, _tensors(inputs), strict=True):
            kept.copy_(new)
        self._graph.replay()
        return self._loss.clone()


def _tensors(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = vars(value).values() if is_dataclass(value) else value if isinstance(value, tuple) else ()
    return [tensor for part in parts for tensor in _tensors(part)]
