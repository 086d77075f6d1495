"""ONNX Runtime on the CPU."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read at import

import onnxruntime

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cpu.host import HostBackend, Named, processor
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.types import GRAPHS, Graph

if TYPE_CHECKING:
    from onnx import ModelProto


def fingerprint() -> str:
    return f"{onnxruntime.__version__} {processor()}"


def uses_gpu() -> bool:
    return False


def variants() -> list[Variant]:
    return [Variant("onnxruntime", precision) for precision in ("int8", "fp32", "fp16")]


def build(graphs: dict[Graph, "ModelProto"], variant: Variant, bundle: Bundle, folder: Path) -> None:
    for name, model in graphs.items():
        (folder / f"{name}.onnx").write_bytes(model.SerializeToString())


def load(folder: Path, variant: Variant, bundle: Bundle, threads: int) -> HostBackend:
    return _Sessions(folder)


def open_session(model: bytes, threads: int) -> onnxruntime.InferenceSession:
    """`threads` share each inference; 0 means one a core."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def run_session(session: onnxruntime.InferenceSession, inputs: Named) -> Named:
    values = session.run(None, {port.name: inputs[port.name] for port in session.get_inputs()})
    return {port.name: value for port, value in zip(session.get_outputs(), values, strict=True)}


class _Sessions(HostBackend):
    def __init__(self, folder: Path) -> None:
        self._sessions = {name: open_session((folder / f"{name}.onnx").read_bytes(), threads=1) for name in GRAPHS}

    def run(self, graph: Graph, inputs: Named) -> Named:
        return run_session(self._sessions[graph], inputs)

    def close(self) -> None:
        self._sessions.clear()
