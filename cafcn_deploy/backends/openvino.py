"""OpenVINO on the CPU: one single-threaded stream for each thread that calls it."""

import importlib
import io
import sys
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.host import HostBackend, Named, processor
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.types import GRAPHS, Graph

if TYPE_CHECKING:
    from onnx import ModelProto

UNSIGNED_INT8 = True
_CONVERTER = "openvino.tools.ovc"


def _import_without_telemetry() -> Any:
    """The package imports its model converter if it can, and that import reports to Intel."""
    blocked = _CONVERTER not in sys.modules
    if blocked:
        sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("openvino")
    finally:
        if blocked:
            del sys.modules[_CONVERTER]


openvino = _import_without_telemetry()
_core = cache(openvino.Core)


def fingerprint() -> str:
    return f"{openvino.__version__} {processor()}"


def variants() -> list[Variant]:
    """Without the instructions for a precision, OpenVINO would run FP32 under its name."""
    return [Variant("openvino", name) for name in ("fp32", "bf16", "fp16", "int8") if _has(name)]


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    for name, graph in graphs.items():
        model = _core().read_model(graph.SerializeToString())
        model.reshape({port: [1, *list(port.partial_shape)[1:]] for port in model.inputs})
        blob = io.BytesIO()
        _core().compile_model(model, "CPU", _settings(name, variant, threads=1)).export_model(blob)
        (folder / f"{name}.blob").write_bytes(blob.getbuffer())


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> HostBackend:
    return _Requests(folder, variant, threads)


def _has(precision: str) -> bool:
    return precision.upper() in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _settings(graph: Graph, variant: Variant, threads: int) -> dict[str, object]:
    # Left alone, OpenVINO picks BF16 wherever the CPU has it.
    floats = {"bf16": "bf16", "fp16": "f16"}.get(variant.precision, "f32")
    if variant.precision == "int8" and graph == "encoder" and _has("bf16"):
        floats = "bf16"  # for what lies between INT8 layers, such as a transformer's attention
    return {
        "INFERENCE_PRECISION_HINT": "f32" if graph == "bank" else floats,
        "NUM_STREAMS": threads,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }


class _Request:
    def __init__(self, compiled: Any) -> None:
        self.request = compiled.create_infer_request()
        self.inputs = {port.any_name: self.request.get_tensor(port).data for port in compiled.inputs}
        self.outputs = {port.any_name: self.request.get_tensor(port).data for port in compiled.outputs}

    def run(self, inputs: Named) -> Named:
        for name, buffer in self.inputs.items():
            buffer[...] = inputs[name]
        self.request.infer(share_outputs=True)
        return {name: buffer.copy() for name, buffer in self.outputs.items()}


class _Requests(HostBackend):
    def __init__(self, folder: Path, variant: Variant, threads: int) -> None:
        self._idle: dict[Graph, SimpleQueue[_Request]] = {}
        for name in GRAPHS:
            count = 1 if name == "bank" else threads
            compiled = _core().import_model(
                (folder / f"{name}.blob").read_bytes(), "CPU", _settings(name, variant, count)
            )
            self._idle[name] = SimpleQueue()
            for _ in range(count):
                self._idle[name].put(request := _Request(compiled))
            # Two threads that make a model's first inference at once can deadlock.
            request.run(dict.fromkeys(request.inputs, 1))  # type: ignore[arg-type]

    def run(self, graph: Graph, inputs: Named) -> Named:
        idle = self._idle[graph]
        request = idle.get()
        try:
            return request.run(inputs)
        finally:
            idle.put(request)

    def close(self) -> None:
        self._idle.clear()
