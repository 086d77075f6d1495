"""TensorRT-RTX, for RTX cards. It builds without a GPU, and takes no plugins."""

from pathlib import Path
from typing import TYPE_CHECKING

import tensorrt_rtx_bindings

from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.backends.cuda.engines import load_engines
from cafcn_deploy.backends.cuda.gpu import find_gpu
from cafcn_deploy.backends.cuda.library import PRECISIONS, Library
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.errors import BackendError, install_hint
from cafcn_deploy.types import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

_ARCHITECTURES = (80, 86, 89, 120, 121)
_LIBRARY = Library(tensorrt_rtx_bindings, rtx=True)

fingerprint = _LIBRARY.fingerprint


def uses_gpu() -> bool:
    return True


def variants() -> list[Variant]:
    gpu = find_gpu()
    if gpu and gpu.architecture not in _ARCHITECTURES:
        known = ", ".join(map(str, _ARCHITECTURES))
        raise BackendError(f"tensorrt-rtx builds for SM {known}, and not for {gpu}; use --backend tensorrt")
    _LIBRARY.require_driver("tensorrt-rtx-cu13-libs", f"use --backend tensorrt: {install_hint('tensorrt-cu12')}")
    return [Variant("tensorrt-rtx", precision) for precision in PRECISIONS]


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    from cafcn_deploy.backends.cuda.builder import build_engines

    build_engines(_LIBRARY, graphs, variant, folder)


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> Backend:
    return load_engines(_LIBRARY, folder, variant, threads)
