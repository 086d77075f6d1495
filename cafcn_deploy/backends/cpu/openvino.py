"""OpenVINO on the CPU: one single-threaded request for each thread that calls it."""

import importlib
import io
import itertools
import os
import platform
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cpu.host import HostBackend, Named, processor, usable_cores
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.types import GRAPHS, Graph

if TYPE_CHECKING:
    from onnx import ModelProto

_MOST_COPIED_BYTES = 100_000_000
_PATIENCE = 4  # waits for a request; a copy takes longer to load than a few photos take to run
_CONVERTER = "openvino.tools.ovc"


def _import_without_telemetry() -> Any:
    """The package imports its model converter, and that import reports to Intel. So it waits until it is asked for."""
    if "openvino" in sys.modules:
        return importlib.import_module("openvino")
    sys.modules[_CONVERTER] = None  # type: ignore[assignment]
    try:
        package: Any = importlib.import_module("openvino")
    finally:
        del sys.modules[_CONVERTER]

    def import_on_use(name: str) -> Any:
        if name == "convert_model":
            return importlib.import_module(_CONVERTER).convert_model
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")

    package.__getattr__ = import_on_use
    return package


openvino = _import_without_telemetry()
_core = cache(openvino.Core)
# The first reading of any tensor builds a table of types, and two threads that start it at once deadlock.
_ = openvino.Tensor(openvino.Type.f32, [1]).data


def fingerprint() -> str:
    return f"{openvino.__version__} {processor()}"


def uses_gpu() -> bool:
    return False


def variants() -> list[Variant]:
    """Without the instructions for a precision, OpenVINO would run FP32 under its name."""
    on_arm = platform.machine().lower() in ("aarch64", "arm64")  # where it runs most INT8 layers in floating point
    precisions = ("fp16", "fp32", "bf16", "int8") if on_arm else ("int8", "bf16", "fp16", "fp32")
    return [Variant("openvino", name) for name in precisions if _has(name)]


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    for name, graph in graphs.items():
        model = _with_native_features(_read(graph), _floats("encoder", variant))
        blob = io.BytesIO()
        _core().compile_model(model, "CPU", _settings(name, variant, threads=1)).export_model(blob)
        (folder / f"{name}.blob").write_bytes(blob.getbuffer())


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> HostBackend:
    return _Pools(folder, variant, threads)


def open_graph(graph: "ModelProto") -> Callable[[Named], Named]:
    """A function that runs the graph as it is, in FP32, on one picture at a time."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0, "ENABLE_CPU_PINNING": False}
    compiled = _core().compile_model(_read(graph), "CPU", settings | {"INFERENCE_NUM_THREADS": usable_cores()})
    names = [output.name for output in graph.graph.output]
    request = compiled.create_infer_request()

    def run(inputs: Named) -> Named:
        outputs = request.infer([inputs[value.name] for value in graph.graph.input])
        return dict(zip(names, outputs.to_tuple(), strict=True))

    return run


def _read(graph: "ModelProto") -> Any:
    """The model, for a batch of one."""
    model = _core().read_model(graph.SerializeToString())
    # A tensor that passed through an identity has several names, and any of them might be reported.
    for port, value in zip(model.outputs, graph.graph.output, strict=True):
        if not port.names & {given.name for given in graph.graph.input}:
            port.get_tensor().set_names(port.names & {output.name for output in graph.graph.output} or {value.name})
    model.reshape({port: [1, *list(port.partial_shape)[1:]] for port in model.inputs})
    return model


def _has(precision: str) -> bool:
    if precision in ("bf16", "fp16") and os.environ.get("ONEDNN_MAX_CPU_ISA") == "AVX2":
        return False  # it lists them all the same, and then cannot compile them
    return precision.upper() in _core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def _with_native_features(model: Any, floats: str) -> Any:
    """Feature maps pass from encoder to decoder as they were computed: channels last, and not widened."""
    editor = openvino.preprocess.PrePostProcessor(model)
    for ports, edit in ((model.inputs, editor.input), (model.outputs, editor.output)):
        for index, port in enumerate(ports):
            if any(name.startswith("features_") for name in port.names) and len(port.shape) == 4:
                edit(index).model().set_layout(openvino.Layout("NCHW"))
                edit(index).tensor().set_layout(openvino.Layout("NHWC")).set_element_type(
                    getattr(openvino.Type, floats)
                )
    return editor.build()


def _floats(graph: Graph, variant: Variant) -> str:
    if variant.precision == "int8" and graph == "encoder" and _has("bf16"):
        return "bf16"  # for what lies between INT8 layers, such as a transformer's attention
    return "f32" if graph == "bank" else {"bf16": "bf16", "fp16": "f16"}.get(variant.precision, "f32")


def _settings(graph: Graph, variant: Variant, threads: int) -> dict[str, object]:
    return {
        "INFERENCE_PRECISION_HINT": _floats(graph, variant),  # left alone, it picks BF16 wherever the CPU has it
        "NUM_STREAMS": threads,
        "INFERENCE_NUM_THREADS": threads,
        "ENABLE_CPU_PINNING": False,
    }


class _InferRequest:
    def __init__(self, compiled: Any) -> None:
        self.request = compiled.create_infer_request()
        self.inputs = {port.any_name: self.request.get_tensor(port).data for port in compiled.inputs}
        self.outputs = {port.any_name: self.request.get_tensor(port).data for port in compiled.outputs}

    def run(self, inputs: Named) -> Named:
        for name, buffer in self.inputs.items():
            buffer[...] = inputs[name]
        self.request.infer(share_outputs=True)
        return {name: buffer.copy() for name, buffer in self.outputs.items()}


class _Pool:
    """One graph's requests.

    A model with one stream runs on the thread that calls it. With more, each call is handed to another thread and
    back, which a small model feels. So a small model is copied for each thread, once threads keep waiting for it.
    """

    def __init__(self, path: Path, graph: Graph, variant: Variant, threads: int) -> None:
        self._blob, self._graph, self._variant = path.read_bytes(), graph, variant
        self._idle: SimpleQueue[_InferRequest] = SimpleQueue()
        self._waits = itertools.count(-_PATIENCE)
        streams = 1 if len(self._blob) * threads <= _MOST_COPIED_BYTES else threads
        self._copies_left = threads - streams
        self._add(streams)
        if not self._copies_left:
            self._blob = b""

    def run(self, inputs: Named) -> Named:
        if self._idle.empty() and 0 <= next(self._waits) < self._copies_left:
            self._add(streams=1)
        request = self._idle.get()
        try:
            return request.run(inputs)
        finally:
            self._idle.put(request)

    def _add(self, streams: int) -> None:
        compiled = _core().import_model(self._blob, "CPU", _settings(self._graph, self._variant, streams))
        requests = [_InferRequest(compiled) for _ in range(streams)]
        if streams > 1:  # two threads that make a model's first inference at once can deadlock
            requests[0].run({name: np.ones_like(buffer) for name, buffer in requests[0].inputs.items()})
        for request in requests:
            self._idle.put(request)


class _Pools(HostBackend):
    def __init__(self, folder: Path, variant: Variant, threads: int) -> None:
        def load(graph: Graph) -> _Pool:
            return _Pool(folder / f"{graph}.blob", graph, variant, 1 if graph == "bank" else threads)

        with ThreadPoolExecutor(2) as loaders:  # the encoder takes as long as the other two
            self._pools = dict(zip(GRAPHS, loaders.map(load, GRAPHS), strict=True))

    def run(self, graph: Graph, inputs: Named) -> Named:
        return self._pools[graph].run(inputs)

    def close(self) -> None:
        self._pools.clear()
