"""Writes FP16 into a graph's types. Inputs, outputs, and whatever sums or divides stay in FP32."""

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


def to_fp16(model: onnx.ModelProto) -> onnx.ModelProto:
    weights = weights_of(model)
    floats = _float_tensors(model)
    outputs = {output.name for output in model.graph.output}
    nodes: list[NodeProto] = []
    # Each tensor's name in each type that it exists in so far.
    wide = {value.name: value.name for value in model.graph.input} | {name: name for name in weights}
    half: dict[str, str] = {}
    born_half: set[str] = set()

    def in_type(name: str, narrow: bool) -> str:
        have, other = (half, wide) if narrow else (wide, half)
        if name in floats and name not in have:
            have[name] = f"{name}/fp16" if narrow else name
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
                node.output[index] = half[name] = f"{name}/fp16"
                born_half.add(name)
            else:
                wide[name] = name
        nodes.append(node)
    for name in sorted(outputs):
        in_type(name, narrow=False)
    return rebuilt(model, nodes, weights)


def _runs_narrow(node: NodeProto, varying: list[str], born_half: set[str]) -> bool:
    if node.op_type in _ALWAYS or (node.op_type == "MatMul" and len(varying) == 1):
        return True
    squares = len(varying) == 2 and varying[0] == varying[1]  # overflows beyond 255
    divides = node.op_type == "Div" and node.input[1] in varying
    return node.op_type in _FOLLOWING and bool(varying) and born_half >= set(varying) and not (squares or divides)


def _float_tensors(model: onnx.ModelProto) -> set[str]:
    floats = {name for name, kind in tensor_types(model).items() if kind.elem_type == TensorProto.FLOAT}
    return floats | {tensor.name for tensor in model.graph.initializer if tensor.data_type == TensorProto.FLOAT}
