"""TensorRT-RTX, for RTX cards. It builds without a GPU, and takes no plugins."""

from pathlib import Path
from typing import TYPE_CHECKING

import tensorrt_rtx_bindings

from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.backends.cuda.engines import load_engines
from cafcn_deploy.backends.cuda.library import Library
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.types import Graph

if TYPE_CHECKING:
    from onnx import ModelProto

UNSIGNED_INT8 = False
_LIBRARY = Library(tensorrt_rtx_bindings, rtx=True)

fingerprint = _LIBRARY.fingerprint


def variants() -> list[Variant]:
    return [Variant("tensorrt-rtx", precision) for precision in ("fp32", "fp16", "int8")]


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    from cafcn_deploy.backends.cuda.builder import build_engines

    build_engines(_LIBRARY, graphs, variant, folder)


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> Backend:
    return load_engines(_LIBRARY, folder, variant, threads)
