"""Memory and streams for the device runner: a GPU's through PyTorch, and the host's."""

import ctypes
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cafcn_deploy.backends.cuda.gpu import OUT_OF_MEMORY
from cafcn_deploy.errors import BackendError
from cafcn_deploy.types import Array

GPU = torch.device("cuda", 0)


def bytes_at(address: int, size: int, on_gpu: bool) -> Tensor:
    """A view of memory that something else owns."""
    if not on_gpu:
        return torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
    interface = {"shape": (size,), "typestr": "|u1", "data": (address, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=GPU)


class CudaDevice:
    def __init__(self) -> None:
        self.allocations: list[Tensor] = []
        self._views: dict[tuple[int, int], Tensor] = {}
        self._idle: Any = None

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:
            raise BackendError(OUT_OF_MEMORY) from error
        except RuntimeError as error:
            raise BackendError("PyTorch failed: " + str(error).partition("\n")[0]) from error

    def allocate(self, size: int) -> int:
        # On a stream that runs nothing, so the allocator cannot hand out a block that queued work still uses.
        if self._idle is None:
            self._idle = self.stream()
        with torch.cuda.stream(self._idle):
            self.allocations.append(block := torch.empty(size, dtype=torch.uint8, device=GPU))
        return block.data_ptr()

    def pinned(self, size: int) -> Array:
        return torch.empty(size, dtype=torch.uint8, pin_memory=True).numpy()

    def stream(self) -> Any:
        return torch.cuda.Stream(GPU)

    def event(self) -> Any:
        return torch.cuda.Event()

    def upload(self, target: int, source: Array, stream: Any) -> None:
        with torch.cuda.stream(stream):
            self._view(target, len(source)).copy_(torch.from_numpy(source), non_blocking=True)

    def download(self, target: Array, source: int, stream: Any) -> None:
        with torch.cuda.stream(stream):
            torch.from_numpy(target).copy_(self._view(source, len(target)), non_blocking=True)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        with torch.cuda.stream(stream):
            self._view(target, size).copy_(self._view(source, size), non_blocking=True)

    def clear(self, target: int, size: int, stream: Any) -> None:
        with torch.cuda.stream(stream):
            self._view(target, size).zero_()

    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    def follow(self, event: Any, stream: Any) -> None:
        stream.wait_event(event)

    def finish(self, event: Any) -> None:
        event.synchronize()

    def close(self) -> None:
        self._views.clear()
        self.allocations.clear()

    def _view(self, address: int, size: int) -> Tensor:
        if (address, size) not in self._views:
            with torch.inference_mode(False):  # other threads write to it, outside the caller's mode
                self._views[address, size] = bytes_at(address, size, on_gpu=True)
        return self._views[address, size]


class HostDevice:
    """Work is done as it is asked for, so streams and events have nothing to order."""

    def __init__(self) -> None:
        self.allocations: list[Tensor] = []

    def active(self) -> AbstractContextManager[None]:
        return nullcontext()

    def allocate(self, size: int) -> int:
        self.allocations.append(block := torch.empty(size, dtype=torch.uint8))
        return block.data_ptr()

    def pinned(self, size: int) -> Array:
        return np.empty(size, np.uint8)

    def stream(self) -> None: ...

    def event(self) -> None: ...

    def upload(self, target: int, source: Array, stream: None) -> None:
        ctypes.memmove(target, source.ctypes.data, len(source))

    def download(self, target: Array, source: int, stream: None) -> None:
        ctypes.memmove(target.ctypes.data, source, len(target))

    def copy(self, target: int, source: int, size: int, stream: None) -> None:
        ctypes.memmove(target, source, size)

    def clear(self, target: int, size: int, stream: None) -> None:
        ctypes.memset(target, 0, size)

    def record(self, event: None, stream: None) -> None: ...

    def follow(self, event: None, stream: None) -> None: ...

    def finish(self, event: None) -> None: ...

    def close(self) -> None:
        self.allocations.clear()
