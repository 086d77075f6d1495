"""Builds engines, the same way for TensorRT 10.3 to 11 and TensorRT-RTX: the graph's types are the precision."""

import hashlib
import logging
import time
from pathlib import Path
from typing import Any

import msgspec
import onnx

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cuda.device import BATCH, BATCH_SIZES, Port, Ports
from cafcn_deploy.backends.cuda.gpu import find_gpu
from cafcn_deploy.backends.cuda.library import PORTS, Library
from cafcn_deploy.backends.cuda.qdq import qdq_faults
from cafcn_deploy.errors import BackendError
from cafcn_deploy.types import Graph

log = logging.getLogger(__name__)

# Least, tuned for, and most. A camera's single frame gets kernels of its own.
_PROFILES = ((1, 1, 1), (2, BATCH_SIZES[-1], BATCH_SIZES[-1]))
_QUIET_SECONDS = 10


def build_engines(library: Library, graphs: dict[Graph, onnx.ModelProto], variant: Variant, folder: Path) -> None:
    for name, model in graphs.items():
        if faults := qdq_faults(model):
            raise BackendError(f"the {name} breaks TensorRT's INT8 rules in {len(faults)} places, first: {faults[0]}")
    library.register_plugin(variant)
    ports = {name: Ports(_ports(model.graph.input), _ports(model.graph.output)) for name, model in graphs.items()}
    # Each graph takes minutes, so a build that is stopped leaves the finished ones for the next.
    parts = {
        name: f"part-{hashlib.sha256(model.SerializeToString()).hexdigest()[:16]}" for name, model in graphs.items()
    }
    for name, model in graphs.items():
        engine = library.recall(parts[name])
        log.info("%s: %s the %s", variant, "reusing" if engine else "building", name)
        if not engine:
            engine = _build(library, model, ports[name], f"{variant}: {name}")
            library.remember(parts[name], engine)
        (folder / f"{name}.engine").write_bytes(engine)
    (folder / PORTS).write_bytes(msgspec.json.encode(ports))
    for part in parts.values():
        library.forget(part)


def _build(library: Library, model: onnx.ModelProto, ports: Ports, title: str) -> bytes:
    trt = library.trt
    builder = library.new_builder()
    # The flag's bit differs between versions.
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, library.logger)
    serialised = model.SerializeToString()
    if not parser.parse(serialised):
        reasons = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise BackendError(f"TensorRT cannot read the graph: {reasons}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # what the graph leaves in FP32 needs to be
    config.progress_monitor = _monitor(trt, title)
    batched = {name: port for name, port in ports.inputs.items() if BATCH in port.shape}
    for batches in _PROFILES if batched else ():
        profile = builder.create_optimization_profile()
        for name, port in batched.items():
            profile.set_shape(name, *map(port.shape_for, batches))
        config.add_optimization_profile(profile)
    if library.rtx:
        _aim_rtx(trt, config)
    # TensorRT-RTX times nothing, and a timing cache would make it ask for a GPU.
    timings = None if library.rtx else _attach_timings(config, library.recall("timings"))
    engine = builder.build_serialized_network(network, config)
    if engine is None:
        raise BackendError("TensorRT could not build it")
    if timings is not None:
        library.remember("timings", bytes(timings.serialize()))
    return bytes(engine)


def _attach_timings(config: Any, stored: bytes) -> Any:
    for data in (stored, b""):
        timings = config.create_timing_cache(data)
        if timings is not None and config.set_timing_cache(timings, ignore_mismatch=False):
            return timings
    return None


def _aim_rtx(trt: Any, config: Any) -> None:
    """Without a GPU, it builds for every RTX card from Ampere on."""
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or its runs cannot be captured
    if find_gpu():
        config.num_compute_capabilities = 1
        config.set_compute_capability(trt.ComputeCapability.CURRENT, 0)


def _ports(values: Any) -> dict[str, Port]:
    ports = {}
    for value in values:
        tensor = value.type.tensor_type
        shape = tuple(dimension.dim_value or BATCH for dimension in tensor.shape.dim)
        if BATCH in shape[1:]:
            raise BackendError(f"only the batch may vary in {value.name}, which is {shape}")
        ports[value.name] = Port(shape, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type).name)
    return ports


def _monitor(trt: Any, title: str) -> Any:
    class Monitor(trt.IProgressMonitor):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IProgressMonitor.__init__(self)
            self.phases: dict[str, tuple[int, int]] = {}
            self.spoke = time.monotonic()

        def phase_start(self, phase_name: str, parent_phase: str | None, num_steps: int) -> None:
            self.phases[phase_name] = (0, num_steps)

        def phase_finish(self, phase_name: str) -> None:
            self.phases.pop(phase_name, None)

        def step_complete(self, phase_name: str, step: int) -> bool:
            self.phases[phase_name] = (step + 1, self.phases.get(phase_name, (0, step + 1))[1])
            if time.monotonic() - self.spoke > _QUIET_SECONDS:
                self.spoke = time.monotonic()
                outermost = list(self.phases.items())[:3]
                log.info("%s: %s", title, ", ".join(f"{name} {done}/{steps}" for name, (done, steps) in outermost))
            return True

    return Monitor()
