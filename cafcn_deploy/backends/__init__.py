"""The back ends, by name. Each is imported only when it is used."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple, cast

from cafcn_deploy.errors import BackendError, install_hint

if TYPE_CHECKING:
    from cafcn_deploy.backends.base import Runtime


class _Entry(NamedTuple):
    module: str
    needs: tuple[str, ...]
    """The packages whose presence makes `auto` try it."""
    extra: str | None = None
    for_gpus: bool = False
    """Whether `auto` leaves it out on a machine without one."""
    reads_onnx: bool = True
    build_time: str | None = None
    """What to tell the user, if a build takes more than seconds."""


RUNTIMES = {
    "tensorrt": _Entry(
        "cafcn_deploy.backends.cuda.tensorrt",
        ("tensorrt", "pycuda"),
        "tensorrt",
        for_gpus=True,
        build_time="some minutes, and ten or more on a small Jetson; if you stop it, the finished parts are kept",
    ),
    "tensorrt-rtx": _Entry(
        "cafcn_deploy.backends.cuda.tensorrt_rtx",
        ("tensorrt_rtx_bindings", "pycuda"),
        "tensorrt-rtx",
        for_gpus=True,
        build_time="up to a few minutes",
    ),
    "torch": _Entry("cafcn_training.torch_backend", ("torch", "timm"), "train", for_gpus=True, reads_onnx=False),
    "openvino": _Entry("cafcn_deploy.backends.cpu.openvino", ("openvino",)),
    "onnxruntime": _Entry("cafcn_deploy.backends.cpu.onnxruntime", ("onnxruntime",)),
}
"""In the order in which `auto` tries them."""


def installed() -> list[str]:
    """The back ends that `auto` tries."""
    present = [name for name, entry in RUNTIMES.items() if all(map(find_spec, entry.needs))]
    return [name for name in present if not RUNTIMES[name].for_gpus or _has_gpu()]


def why_unavailable(name: str) -> str | None:
    """Why a back end that may well build engines here cannot run them, if it cannot."""
    if name not in RUNTIMES or "pycuda" not in RUNTIMES[name].needs:
        return None
    if not _has_gpu():
        return "it needs an NVIDIA GPU with a working driver"
    return None if find_spec("pycuda") else "it needs pycuda; run: pip install pycuda"


def runtime(name: str) -> "Runtime":
    if name not in RUNTIMES:
        raise BackendError(f"no back end is called {name!r}; there are {', '.join(RUNTIMES)}")
    try:
        return cast("Runtime", import_module(RUNTIMES[name].module))
    except (ImportError, OSError) as error:
        raise BackendError(f"{name} cannot be imported ({error}); {install_hint(RUNTIMES[name].extra)}") from error


def _has_gpu() -> bool:
    from cafcn_deploy.backends.cuda.gpu import find_gpu

    return find_gpu() is not None
