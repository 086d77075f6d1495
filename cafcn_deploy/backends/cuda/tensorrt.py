"""TensorRT 10.3 to 11, on a Jetson or a desktop GPU."""

from pathlib import Path
from typing import TYPE_CHECKING

import tensorrt

from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.backends.cuda.engines import load_engines
from cafcn_deploy.backends.cuda.gpu import NO_GPU, find_gpu, kernel_obstacle
from cafcn_deploy.backends.cuda.library import Library
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.errors import BackendError
from cafcn_deploy.types import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

UNSIGNED_INT8 = False
_OLDEST = (10, 3)
_LIBRARY = Library(tensorrt, rtx=False)

fingerprint = _LIBRARY.fingerprint


def variants() -> list[Variant]:
    if tuple(map(int, tensorrt.__version__.split(".")[:2])) < _OLDEST:
        raise BackendError(f"TensorRT {tensorrt.__version__} is too old; 10.3 (JetPack 6.1) is the oldest that works")
    if not find_gpu():
        raise BackendError(f"tensorrt builds only on its target, and {NO_GPU}")
    precisions = ("fp32", "fp16", "int8")
    fused = [] if kernel_obstacle() else [Variant("tensorrt", precision, "plugin") for precision in precisions]
    return [Variant("tensorrt", precision) for precision in precisions] + fused


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    from cafcn_deploy.backends.cuda.builder import build_engines

    build_engines(_LIBRARY, graphs, variant, folder)


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> Backend:
    return load_engines(_LIBRARY, folder, variant, threads)
