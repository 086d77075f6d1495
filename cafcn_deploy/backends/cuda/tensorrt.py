"""TensorRT 10.3 to 11, on a Jetson or a desktop GPU."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

import tensorrt

from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.backends.cuda.engines import load_engines
from cafcn_deploy.backends.cuda.gpu import NO_GPU, find_gpu, why_kernel_unavailable
from cafcn_deploy.backends.cuda.library import PRECISIONS, Library
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.errors import BackendError, install_hint
from cafcn_deploy.types import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

_OLDEST = (10, 3)
_CUDA_13_WHEELS = "tensorrt-cu13 tensorrt-cu13-libs tensorrt-cu13-bindings"
_LIBRARY = Library(tensorrt, rtx=False)

fingerprint = _LIBRARY.fingerprint


def uses_gpu() -> bool:
    return True


def variants() -> list[Variant]:
    if tuple(map(int, tensorrt.__version__.split(".")[:2])) < _OLDEST:
        raise BackendError(f"TensorRT {tensorrt.__version__} is too old; 10.3 (JetPack 6.1) is the oldest that works")
    if not find_gpu():
        raise BackendError(f"tensorrt builds only on its target, and {NO_GPU}")
    _LIBRARY.require_driver(
        "tensorrt-cu13", f"pip uninstall -y {_CUDA_13_WHEELS}; then, {install_hint('tensorrt-cu12')}"
    )
    _LIBRARY.new_builder()
    attentions: list[Literal["native", "plugin"]] = ["native"] if why_kernel_unavailable() else ["native", "plugin"]
    return [Variant("tensorrt", precision, attention) for precision in PRECISIONS for attention in attentions]


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    from cafcn_deploy.backends.cuda.builder import build_engines

    build_engines(_LIBRARY, graphs, variant, folder)


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> Backend:
    return load_engines(_LIBRARY, folder, variant, threads)
