"""The GPU through pycuda. CUDA graphs come from cuda-bindings, since pycuda has none."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver

from cafcn_deploy.backends.cuda.device import Launch
from cafcn_deploy.backends.cuda.gpu import NO_GPU, OUT_OF_MEMORY, find_gpu
from cafcn_deploy.errors import BackendError
from cafcn_deploy.types import Array
from cafcn_kernels.errors import KernelError, checked

_NON_BLOCKING = 1  # a stream that does not wait for the default one


@cache  # Kept for the life of the process: releasing it would pull it from under objects not yet collected.
def _primary_context() -> Any:
    """The one that TensorRT and PyTorch use too. A private one would not see their memory."""
    cuda.init()
    return cuda.Device(0).retain_primary_context()


class PycudaDevice:
    def __init__(self) -> None:
        if not find_gpu():
            raise BackendError(NO_GPU)
        self.allocations: list[Any] = []
        self.graphs: list[Any] = []

    @contextmanager
    def active(self) -> Iterator[None]:
        try:
            _primary_context().push()
            try:
                yield
            finally:
                cuda.Context.pop()  # pycuda aborts the process if a thread ends with one pushed
        except cuda.MemoryError as error:
            raise BackendError(OUT_OF_MEMORY) from error
        except (cuda.Error, KernelError) as error:
            raise BackendError(f"CUDA failed: {error}") from error

    def allocate(self, size: int) -> int:
        self.allocations.append(allocation := cuda.mem_alloc(size))
        return int(allocation)

    def pinned(self, size: int) -> Array:
        array: Array = cuda.pagelocked_empty((size,), np.uint8)
        self.allocations.append(array.base)
        return array

    def stream(self) -> Any:
        return cuda.Stream(_NON_BLOCKING)

    def event(self) -> Any:
        # A thread that waits should sleep: a Jetson needs its few cores for decoding pictures.
        return cuda.Event(int(cuda.event_flags.DISABLE_TIMING) | int(cuda.event_flags.BLOCKING_SYNC))

    def upload(self, target: int, source: Array, stream: Any) -> None:
        cuda.memcpy_htod_async(target, source, stream)

    def download(self, target: Array, source: int, stream: Any) -> None:
        cuda.memcpy_dtoh_async(target, source, stream)

    def copy(self, target: int, source: int, size: int, stream: Any) -> None:
        cuda.memcpy_dtod_async(target, source, size, stream)

    def clear(self, target: int, size: int, stream: Any) -> None:
        cuda.memset_d8_async(target, 0, size, stream)

    def record(self, event: Any, stream: Any) -> None:
        event.record(stream)

    def follow(self, event: Any, stream: Any) -> None:
        stream.wait_for_event(event)

    def finish(self, event: Any) -> None:
        event.synchronize()

    def capture(self, enqueue: Launch, stream: Any) -> Launch:
        """`enqueue` as a CUDA graph, or as it is if it cannot be captured."""
        enqueue()  # what a first run sets up must not be captured
        stream.synchronize()
        handle = driver.CUstream(stream.handle)
        mode = driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
        checked(driver.cuStreamBeginCapture(handle, mode), "begin a capture")
        whole = False
        try:
            enqueue()
            whole = True
        except (BackendError, KernelError, cuda.Error):
            pass
        finally:
            status, graph = driver.cuStreamEndCapture(handle)
        if status != 0:
            return enqueue
        try:
            if not whole:
                return enqueue
            self.graphs.append(executable := checked(driver.cuGraphInstantiate(graph, 0), "instantiate a graph"))
        finally:
            driver.cuGraphDestroy(graph)
        return lambda: checked(driver.cuGraphLaunch(executable, handle), "launch a graph")

    def destroy_graphs(self) -> None:
        while self.graphs:
            driver.cuGraphExecDestroy(self.graphs.pop())

    def close(self) -> None:
        self.destroy_graphs()
        while self.allocations:
            self.allocations.pop().free()
