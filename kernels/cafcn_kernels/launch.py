"""Load the kernel into the current CUDA context, and launch it on raw device pointers."""

import ctypes
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from cuda.bindings import driver

from cafcn_kernels.compile import cached_cubin
from cafcn_kernels.errors import KernelError, checked
from cafcn_kernels.problem import INPUT_RANKS, Problem, batch_size
from cafcn_kernels.tiles import Tile, default_tile

ALIGNMENT = 16
_PARAMETER_TYPES = (*[ctypes.c_void_p] * 6, ctypes.c_uint)


@dataclass(frozen=True)
class Device:
    architecture: int
    multiprocessors: int


def _current_context() -> int:
    try:
        status, context = driver.cuCtxGetCurrent()
    except (RuntimeError, OSError) as error:
        raise KernelError("The NVIDIA driver is missing") from error
    if status != 0 or not int(context):
        raise KernelError("This thread has no current CUDA context")
    # Unlike a handle, an id is never reused.
    return int(checked(driver.cuCtxGetId(context), "identify the CUDA context"))


def current_device() -> Device:
    _current_context()
    device = checked(driver.cuCtxGetDevice(), "find the current GPU")
    names = driver.CUdevice_attribute
    major, minor, multiprocessors = (
        checked(driver.cuDeviceGetAttribute(name, device), "query the GPU")
        for name in (
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
            names.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            names.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        )
    )
    return Device(10 * major + minor, multiprocessors)


@cache
def _function(context: int, problem: Problem, tile: Tile, architecture: int) -> Any:
    # Never unloaded: a captured graph may outlive its Kernel, and the context frees its modules.
    module = checked(driver.cuModuleLoadData(cached_cubin(problem, tile, architecture)), "load the kernel")
    return checked(driver.cuModuleGetFunction(module, b"coattention"), "find the kernel")


class Kernel:
    """The operator for one problem, in the context that was current when it was made.

    Making one compiles and loads, so do that before a stream capture. It runs any batch;
    `batch` only guides the choice of tile.
    """

    def __init__(self, problem: Problem, batch: int = 1, tile: Tile | None = None) -> None:
        device = current_device()
        self.problem = problem
        self.tile = tile or default_tile(problem, batch, device.multiprocessors, device.architecture)
        self._function = _function(_current_context(), problem, self.tile, device.architecture)

    def launch(self, inputs: Sequence[int], batches: Sequence[int], out: int, stream: int) -> None:
        """Queue one run, without allocating or waiting.

        `inputs` are the addresses of contiguous Q, K, V, bias and weights; `batches`, their leading
        dimensions.
        """
        if not len(inputs) == len(batches) == len(INPUT_RANKS):
            raise ValueError("Expected five inputs: Q, K, V, bias and weights")
        if any(not address or address % ALIGNMENT for address in (*inputs, out)):
            raise ValueError(f"Every tensor must start at a non-null multiple of {ALIGNMENT} bytes")
        grid = self.tile.grid(self.problem, batch_size(batches))
        batched = sum(1 << index for index, size in enumerate(batches) if size > 1)
        parameters = ((*inputs, out, batched), _PARAMETER_TYPES)
        block = (32 * self.tile.warps, 1, 1)
        checked(
            driver.cuLaunchKernel(self._function, *grid, *block, 0, driver.CUstream(stream), parameters, 0),
            "launch the kernel",
        )
