"""Asks the NVIDIA driver what GPU there is, without any of the packages that crash when it is missing."""

import ctypes
import sys
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

NO_GPU = "no NVIDIA GPU with a working driver was found"
OUT_OF_MEMORY = "the GPU is out of memory; close other programs that use it, or choose a smaller model"
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_*
_DRIVER_FILES = (Path("/proc/driver/nvidia/version"), Path("/etc/nv_tegra_release"))
_PACKAGES = ("tensorrt", "tensorrt_rtx_bindings", "pycuda", "torch", "cuda", "nvidia")


class Gpu(NamedTuple):
    name: str
    architecture: int
    cuda: int
    """The newest CUDA that the driver runs, as in 12060."""

    def __str__(self) -> str:
        return f"{self.name}, SM {self.architecture}, CUDA {self.cuda // 1000}.{self.cuda % 1000 // 10} driver"


@cache
def find_gpu() -> Gpu | None:
    """The first one that CUDA_VISIBLE_DEVICES leaves visible."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return None
    device, major, minor, version = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    failed = (
        driver.cuInit(0)
        or driver.cuDeviceGet(ctypes.byref(device), 0)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
        or driver.cuDriverGetVersion(ctypes.byref(version))
    )
    return None if failed else Gpu(name.value.decode(errors="replace"), 10 * major.value + minor.value, version.value)


def gpu_setup() -> str:
    """Text that changes with the GPU, its driver, or a package for it. None of those is imported."""
    drivers = [path.read_text(errors="replace").partition("\n")[0] for path in _DRIVER_FILES if path.exists()]
    specs = [spec for spec in map(find_spec, _PACKAGES) if spec]
    places = [
        Path(place)
        for spec in specs
        for place in ([spec.origin] if spec.origin else spec.submodule_search_locations or [])
    ]
    installs = [f"{place} {place.stat().st_mtime_ns}" for place in places if place.exists()]
    return "; ".join([str(find_gpu()), *drivers, *installs])


def why_kernel_unavailable() -> str | None:
    """Why the co-attention kernel cannot run here, if it cannot."""
    from cafcn_kernels.errors import KernelError

    if not (gpu := find_gpu()):
        return NO_GPU
    try:
        from cafcn_kernels.compile import OLDEST_ARCHITECTURE, nvrtc_version

        nvrtc_version()
    except (ImportError, KernelError) as error:
        return str(error)
    return None if gpu.architecture >= OLDEST_ARCHITECTURE else f"it needs SM {OLDEST_ARCHITECTURE} or later"
