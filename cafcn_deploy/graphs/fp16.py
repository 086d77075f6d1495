"""Writes FP16 into a graph's types. Whatever sums or divides stays in FP32, as does all that the host sees."""

from collections.abc import Collection

import numpy as np
import onnx
from onnx import NodeProto, TensorProto, helper

from cafcn_deploy.graphs.loading import COATTENTION, rebuilt, tensor_types, weights_of

_ALWAYS = {"Conv", "ConvTranspose", COATTENTION.name}
# These follow their inputs: FP16 after a convolution, and FP32 inside a normalisation.
_FOLLOWING = {
    *("Add", "AveragePool", "Clip", "Concat", "DepthToSpace", "Erf", "Gelu", "HardSigmoid", "HardSwish"),
    *("LayerNormalization", "MatMul", "MaxPool", "Mul", "Div", "Pad", "Relu", "Reshape", "Resize", "Slice"),
    *("Softmax", "Transpose"),
}
_NARROWED_INPUTS = {"Resize": 1, COATTENTION.name: 3}  # the rest are scales, bias and weights


def to_fp16(model: onnx.ModelProto, half_inputs: Collection[str] = ()) -> onnx.ModelProto:
    """The graph in FP16. Features that are computed in FP16 leave in it; `half_inputs` names those that arrive so."""
    weights = weights_of(model)
    floats = _float_tensors(model)
    outputs = {output.name for output in model.graph.output}
    nodes: list[NodeProto] = []
    # Each tensor's name in each type that it exists in so far.
    half = {name: name for name in half_inputs}
    wide = {name: name for name in (*(value.name for value in model.graph.input), *weights) if name not in half}
    born_half = set(half)
    half_ports = {*half, *(name for name in outputs if name.startswith("features_"))}

    def in_type(name: str, narrow: bool) -> str:
        have, other = (half, wide) if narrow else (wide, half)
        if name in floats and name not in have:
            have[name] = f"{name}/fp16" if narrow else f"{name}/fp32" if name in half_ports else name
            if name in weights:
                weights[have[name]] = weights[name].clip(-65504, 65504).astype(np.float16)
            else:
                to = TensorProto.FLOAT16 if narrow else TensorProto.FLOAT
                nodes.append(helper.make_node("Cast", [other[name]], [have[name]], to=to))
        return have[name] if name in floats else name

    for original in model.graph.node:
        node = NodeProto.FromString(original.SerializeToString())
        varying = [name for name in node.input if name in floats and name not in weights]
        narrow = _runs_narrow(node, varying, born_half)
        limit = _NARROWED_INPUTS.get(node.op_type, len(node.input))
        node.input[:] = [in_type(name, narrow and index < limit) for index, name in enumerate(node.input)]
        for index, name in enumerate(original.output):
            if narrow and name in floats:
                node.output[index] = half[name] = name if name in half_ports else f"{name}/fp16"
                born_half.add(name)
            else:
                wide[name] = name
        nodes.append(node)
    half_ports &= born_half
    for name in sorted(outputs - half_ports):
        in_type(name, narrow=False)
    result = rebuilt(model, nodes, weights)
    for port in (*result.graph.input, *result.graph.output):
        if port.name in half_ports:
            port.type.tensor_type.elem_type = TensorProto.FLOAT16
    return result


def half_outputs(model: onnx.ModelProto) -> list[str]:
    return [port.name for port in model.graph.output if port.type.tensor_type.elem_type == TensorProto.FLOAT16]


def _runs_narrow(node: NodeProto, varying: list[str], born_half: set[str]) -> bool:
    if node.op_type in _ALWAYS or (node.op_type == "MatMul" and len(varying) == 1):
        return True
    squares = len(varying) == 2 and varying[0] == varying[1]  # overflows beyond 255
    divides = node.op_type == "Div" and node.input[1] in varying
    return node.op_type in _FOLLOWING and bool(varying) and born_half >= set(varying) and not (squares or divides)


def _float_tensors(model: onnx.ModelProto) -> set[str]:
    floats = {name for name, kind in tensor_types(model).items() if kind.elem_type == TensorProto.FLOAT}
    return floats | {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
