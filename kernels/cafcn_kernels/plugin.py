"""The kernel as a TensorRT plugin (IPluginV3, TensorRT 10.3 and later).

TensorRT comes as an argument, since its module has several names and the classes must derive from it.
"""

import ctypes
from collections.abc import Sequence
from functools import cache
from typing import Any

from cafcn_kernels.errors import KernelError
from cafcn_kernels.launch import Kernel
from cafcn_kernels.problem import INPUT_RANKS, Problem, batch_size

OP_TYPE = "CoAttention"
VERSION = "1"
NAMESPACE = "cafcn"

_FP32_INPUTS = (3, 4)  # bias and weights


class Runner:
    """What the plugin does at run time. A description is anything with TensorRT's `dims` and `type`."""

    def __init__(self) -> None:
        self._kernel: Kernel | None = None

    def on_shape_change(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        """TensorRT calls this before the first `enqueue` with new shapes, so compiling belongs here."""
        self._kernel = None  # if this fails, the last shapes' kernel must not run
        shapes = [tuple(description.dims) for description in inputs]
        problem = Problem.from_shapes(shapes, half=inputs[0].type.name == "HALF")
        self._kernel = Kernel(problem, batch_size([shape[0] for shape in shapes]))

    def enqueue(
        self,
        input_descriptions: Sequence[Any],
        output_descriptions: Sequence[Any],
        inputs: Sequence[int],
        outputs: Sequence[int],
        workspace: int,
        stream: int,
    ) -> None:
        if self._kernel is None:
            raise KernelError("The plugin was enqueued before it was given valid shapes")
        batches = [description.dims[0] for description in input_descriptions]
        self._kernel.launch(inputs, batches, outputs[0], stream)


def _plugin_class(trt: Any) -> Any:
    interfaces = (trt.IPluginV3, trt.IPluginV3OneCore, trt.IPluginV3OneBuild, trt.IPluginV3OneRuntime)

    class Plugin(Runner, *interfaces):  # type: ignore[misc]
        def __init__(self) -> None:
            for base in (Runner, *interfaces):
                base.__init__(self)
            self.plugin_name = OP_TYPE
            self.plugin_version = VERSION
            self.plugin_namespace = NAMESPACE
            self.num_outputs = 1
            # TensorRT deletes a plugin's native half, and Python would delete it again. So Python never frees one.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))

        def get_capability_interface(self, capability: Any) -> "Plugin":
            return self

        def clone(self) -> "Plugin":
            twin = Plugin()
            twin._kernel = self._kernel
            return twin

        def attach_to_context(self, context: Any) -> "Plugin":
            return self.clone()

        def get_fields_to_serialize(self) -> Any:
            # The tensors' shapes and types say everything, and the engine holds those.
            return trt.PluginFieldCollection([])

        def get_output_data_types(self, input_types: Sequence[Any]) -> list[Any]:
            return [input_types[0]]

        def get_output_shapes(self, inputs: Sequence[Any], shape_inputs: Any, builder: Any) -> list[Any]:
            batch = inputs[0][0]
            for index in range(1, len(INPUT_RANKS)):
                batch = builder.operation(trt.DimensionOperation.MAX, batch, inputs[index][0])
            shape = trt.DimsExprs(3)
            shape[0], shape[1], shape[2] = batch, inputs[0][1], inputs[2][3]
            return [shape]

        def supports_format_combination(self, position: int, tensors: Sequence[Any], inputs: int) -> bool:
            if position == 0:
                types = [trt.DataType.FLOAT, trt.DataType.HALF]
            else:
                types = [trt.DataType.FLOAT if position in _FP32_INPUTS else tensors[0].desc.type]
            tensor = tensors[position].desc
            linear = tensor.format == trt.TensorFormat.LINEAR
            return inputs == len(INPUT_RANKS) and linear and tensor.type in types

        def configure_plugin(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
            """Refuse a malformed node while the engine is built, not when it first runs."""
            Problem.from_shapes([tuple(tensor.max) for tensor in inputs], half=False)

        def set_tactic(self, tactic: int) -> None:
            """There is only the default one."""

    return Plugin


@cache  # The registry does not own a creator, so it has to stay alive here.
def register(trt: Any) -> Any:
    """Register the plugin, and return its creator. Call this before parsing a graph or loading an engine."""
    plugin_class = _plugin_class(trt)

    class Creator(trt.IPluginCreatorV3One):  # type: ignore[misc]
        def __init__(self) -> None:
            trt.IPluginCreatorV3One.__init__(self)
            self.name = OP_TYPE
            self.plugin_version = VERSION
            self.plugin_namespace = NAMESPACE
            self.field_names = trt.PluginFieldCollection([])

        def create_plugin(self, name: str, fields: Any, phase: Any) -> Any:
            return plugin_class()

    creator = Creator()
    if not trt.get_plugin_registry().register_creator(creator, NAMESPACE):
        raise KernelError(f"Another plugin is already registered as {NAMESPACE}::{OP_TYPE} {VERSION}")
    return creator
