"""The plugin against TensorRT-RTX's real bindings, which cannot build a network around it."""

import gc
import weakref

import numpy as np
import pytest

pytest.importorskip("cuda.bindings")
pytest.importorskip("tensorrt_rtx_bindings")

import tensorrt_rtx_bindings as trt

from cafcn_kernels.errors import KernelError
from cafcn_kernels.plugin import NAMESPACE, OP_TYPE, VERSION, register

HALF, FLOAT = trt.DataType.HALF, trt.DataType.FLOAT
SHAPES = [(8, 256, 128), (1, 1, 32, 128), (1, 1, 32, 64), (8, 1, 32), (1, 1)]


def create(fields, phase):
    register(trt)
    return trt.get_plugin_registry().get_creator(OP_TYPE, VERSION, NAMESPACE).create_plugin("node", fields, phase)


@pytest.fixture
def plugin():
    return create(trt.PluginFieldCollection([]), trt.TensorRTPhase.BUILD)


def describe(dtype=FLOAT, shape=(), layout=trt.TensorFormat.LINEAR):
    tensor = trt.DynamicPluginTensorDesc()
    tensor.desc.type, tensor.desc.format = dtype, layout
    tensor.desc.dims = tensor.max = trt.Dims(shape)
    return tensor


def test_registers_once_and_only_in_its_namespace():
    assert register(trt) is register(trt)
    registry = trt.get_plugin_registry()
    assert registry.get_creator("CoAttention", "1", "cafcn") is register(trt)
    assert registry.get_creator("CoAttention", "1", "") is None


def test_comes_back_from_its_serialised_fields(plugin):
    loaded = create(plugin.get_fields_to_serialize(), trt.TensorRTPhase.RUNTIME).attach_to_context(None)
    assert (loaded.plugin_name, loaded.plugin_version, loaded.plugin_namespace) == (
        "CoAttention",
        "1",
        "cafcn",
    )
    assert isinstance(loaded.get_capability_interface(trt.PluginCapabilityType.RUNTIME), trt.IPluginV3OneRuntime)
    assert loaded.num_outputs == 1


def test_accepts_two_combinations_of_types(plugin):
    choices, accepted = [FLOAT, HALF, trt.DataType.INT8], set()
    for indices in np.ndindex(*[len(choices)] * 6):
        types = tuple(choices[index] for index in indices)
        tensors = list(map(describe, types))
        if all(plugin.supports_format_combination(position, tensors, 5) for position in range(6)):
            accepted.add(types)
            assert plugin.get_output_data_types(types[:5]) == [types[5]]
    assert accepted == {(FLOAT,) * 6, (HALF, HALF, HALF, FLOAT, FLOAT, HALF)}


def test_refuses_a_blocked_layout(plugin):
    assert not plugin.supports_format_combination(0, [describe(layout=trt.TensorFormat.CHW32)] * 6, 5)


def test_refuses_a_malformed_node_at_build_time(plugin):
    plugin.configure_plugin([describe(shape=shape) for shape in SHAPES], [])
    with pytest.raises(ValueError, match="Expected Q"):
        plugin.configure_plugin([describe(shape=shape) for shape in [(8, 256, 96), *SHAPES[1:]]], [])


def test_does_not_launch_after_bad_shapes(plugin):
    tensors = [describe(shape=shape) for shape in [(3, 256, 128), *SHAPES[1:]]]
    descriptions = [tensor.desc for tensor in tensors]
    with pytest.raises(ValueError, match="leading dimension"):
        plugin.on_shape_change(descriptions, [])
    with pytest.raises(KernelError, match="valid shapes"):
        plugin.enqueue(descriptions, [], [0] * 5, [0], 0, 0)


def test_python_never_frees_a_plugin_since_tensorrt_does(plugin):
    twin = weakref.ref(plugin.clone())
    gc.collect()
    assert twin() is not None
