"""What the device runner needs: memory and streams from a `Device`, and the three graphs from `Programs`."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

import msgspec
import numpy as np

from cafcn_deploy.types import Array, Graph

BATCH = -1
BATCH_SIZES = (1, 2, 4, 8)
"""A CUDA graph has fixed shapes, so a batch is padded to the next of these."""
_ALIGNMENT = 256

Launch = Callable[[], None]


class Port(msgspec.Struct, frozen=True):
    shape: tuple[int, ...]
    """It may start with `BATCH`."""
    dtype: str

    def shape_for(self, batch: int) -> tuple[int, ...]:
        return tuple(batch if size == BATCH else size for size in self.shape)

    def bytes_for(self, batch: int) -> int:
        return math.prod(self.shape_for(batch)) * np.dtype(self.dtype).itemsize


class Ports(msgspec.Struct, frozen=True):
    inputs: dict[str, Port]
    outputs: dict[str, Port]


class Layout:
    """Tensors side by side in one block, so that one copy moves them all."""

    def __init__(self, ports: dict[str, Port], batch: int) -> None:
        self.ports, self.batch, self.size = ports, batch, 0
        self.spans: dict[str, slice] = {}
        for name, port in ports.items():
            self.spans[name] = slice(self.size, self.size + port.bytes_for(batch))
            self.size += -(-port.bytes_for(batch) // _ALIGNMENT) * _ALIGNMENT

    def addresses(self, block: int) -> dict[str, int]:
        return {name: block + span.start for name, span in self.spans.items()}

    def view(self, block: Array, name: str) -> Array:
        port = self.ports[name]
        return block[self.spans[name]].view(port.dtype).reshape(port.shape_for(self.batch))


class Device(Protocol):
    """Addresses are integers; streams and events are opaque. Copies are queued, and only `finish` waits."""

    def active(self) -> AbstractContextManager[None]:
        """Every other call is made inside this, on any thread. It turns failures into `BackendError`."""

    def allocate(self, size: int) -> int: ...

    def pinned(self, size: int) -> Array:
        """Bytes on the host that the device can read and write on its own."""

    def stream(self) -> Any: ...

    def event(self) -> Any: ...

    def upload(self, target: int, source: Array, stream: Any) -> None: ...

    def download(self, target: Array, source: int, stream: Any) -> None: ...

    def copy(self, target: int, source: int, size: int, stream: Any) -> None: ...

    def clear(self, target: int, size: int, stream: Any) -> None: ...

    def record(self, event: Any, stream: Any) -> None: ...

    def follow(self, event: Any, stream: Any) -> None:
        """Hold the stream's later work until the event."""

    def finish(self, event: Any) -> None: ...

    def close(self) -> None:
        """Free all that `allocate` and `pinned` gave."""


class Programs(Protocol):
    ports: dict[Graph, Ports]

    def prepare(self, graph: Graph, batch: int, addresses: dict[str, int], stream: Any) -> Launch:
        """Warm a graph up on tensors that never move. The result queues one run on the stream."""

    def close(self) -> None: ...
