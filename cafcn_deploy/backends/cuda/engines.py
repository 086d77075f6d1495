"""A model's three TensorRT engines, as programs for the device runner."""

import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from cafcn_deploy.backends import why_unavailable
from cafcn_deploy.backends.base import Backend, Variant
from cafcn_deploy.backends.cuda.device import BATCH, Launch, Ports
from cafcn_deploy.backends.cuda.device_runner import DeviceRunner
from cafcn_deploy.backends.cuda.library import PORTS, Library
from cafcn_deploy.errors import BackendError
from cafcn_deploy.types import GRAPHS, Graph

if TYPE_CHECKING:
    from cafcn_deploy.backends.cuda.pycuda_device import PycudaDevice

_REMEDY = "if the GPU has memory to spare, run `cafcn-deploy build-engine` again"
_TYPE_NAMES = {"float32": "FLOAT", "float16": "HALF", "uint8": "UINT8"}


def load_engines(library: Library, folder: Path, variant: Variant, threads: int) -> Backend:
    if reason := why_unavailable(variant.backend):  # without a driver, making a runtime can crash
        raise BackendError(f"{variant.backend} cannot run here: {reason}")
    try:
        from cafcn_deploy.backends.cuda.pycuda_device import PycudaDevice
    except ImportError as error:
        raise BackendError(f"{variant.backend} cannot run here ({error}); see `cafcn-deploy doctor`") from error
    library.register_plugin(variant)
    device = PycudaDevice()
    return DeviceRunner(device, lambda: _Engines(library, folder, device), threads)


class _Engines:
    def __init__(self, library: Library, folder: Path, device: "PycudaDevice") -> None:
        self.ports = msgspec.json.decode((folder / PORTS).read_bytes(), type=dict[Graph, Ports])
        self._library, self._device = library, device
        self._runtime = library.trt.Runtime(library.logger)
        self._contexts: list[Any] = []
        self._engines: dict[Graph, Any] = {}
        self._compilers: dict[Graph, _Compiler] = {}
        for graph in GRAPHS:
            data = (folder / f"{graph}.engine").read_bytes()
            self._engines[graph] = engine = self._runtime.deserialize_cuda_engine(data)
            if engine is None:
                raise BackendError(f"{folder}: TensorRT cannot load the {graph}; {_REMEDY}")
            if library.rtx:
                self._compilers[graph] = _Compiler(library, engine, f"kernels-{zlib.crc32(data):08x}")
        # The contexts run one at a time, so they share their working memory.
        self._scratch_size = max(1, *(engine.device_memory_size_v2 for engine in self._engines.values()))
        self._scratch = device.allocate(self._scratch_size)

    def prepare(self, graph: Graph, batch: int, addresses: dict[str, int], stream: Any) -> Launch:
        """Each CUDA graph has a context of its own, since changing a context's shapes would spoil it."""
        engine, ports, compiler = self._engines[graph], self.ports[graph], self._compilers.get(graph)
        strategy = self._library.trt.ExecutionContextAllocationStrategy.USER_MANAGED
        context = engine.create_execution_context(compiler.config if compiler else strategy)
        _require(context is not None, f"make a context for the {graph}")
        self._contexts.append(context)
        handle = stream.handle
        if batch > 1:
            try:
                context.set_optimization_profile_async(1, handle)
            except RuntimeError as error:  # unlike the other calls, it raises
                raise BackendError(f"TensorRT could not choose the batch profile; {_REMEDY}") from error
        for name, port in ports.inputs.items():
            if BATCH in port.shape:
                _require(context.set_input_shape(name, port.shape_for(batch)), f"set the shape of {name}")
        context.set_device_memory(self._scratch, self._scratch_size)
        for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
            port = (ports.inputs | ports.outputs)[name]
            found = tuple(context.get_tensor_shape(name)), engine.get_tensor_dtype(name).name
            _require(found == (port.shape_for(batch), _TYPE_NAMES.get(port.dtype)), f"give {name} as {port}: {found}")
            _require(context.set_tensor_address(name, addresses[name]), f"bind {name}")

        def enqueue() -> None:
            _require(context.execute_async_v3(handle), f"run the {graph}")

        if not compiler:
            return self._device.capture(enqueue, stream)
        enqueue()
        stream.synchronize()
        compiler.save()
        return self._device.capture(enqueue, stream) if context.is_stream_capturable(handle) else enqueue

    def close(self) -> None:
        self._device.destroy_graphs()
        self._contexts.clear()
        self._compilers.clear()
        self._engines.clear()
        self._runtime = None


class _Compiler:
    """TensorRT-RTX compiles its kernels when an engine is loaded. This keeps them for the next load."""

    def __init__(self, library: Library, engine: Any, name: str) -> None:
        trt, self._library, self._name = library.trt, library, name
        self.config = engine.create_runtime_config()
        self.config.set_execution_context_allocation_strategy(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # Left lazy, it would swap kernels in after the capture.
        self.config.dynamic_shapes_kernel_specialization_strategy = trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._cache = self.config.create_runtime_cache()
        stored = library.recall(name)
        self._stored_size = len(stored) if stored and self._cache.deserialize(stored) else 0
        self.config.set_runtime_cache(self._cache)

    def save(self) -> None:
        serialised = self._cache.serialize()
        if serialised is not None and len(data := bytes(serialised)) > self._stored_size:
            self._library.remember(self._name, data)
            self._stored_size = len(data)


def _require(done: bool, action: str) -> None:
    if not done:
        raise BackendError(f"TensorRT could not {action}; {_REMEDY}")
