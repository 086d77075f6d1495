"""TensorRT's rules for Q/DQ graphs. It builds some graphs that break them, into wrong or slow engines."""

from collections.abc import Iterator

import numpy as np
import onnx
from onnx import NodeProto, numpy_helper

from cafcn_deploy.types import Array

_QUANTISE, _DEQUANTISE = "QuantizeLinear", "DequantizeLinear"
_OUTPUT_AXES = {"Conv": 0, "ConvTranspose": 1, "MatMul": 1}


def qdq_faults(model: onnx.ModelProto) -> list[str]:
    """One line for each rule that a node breaks."""
    graph = _Graph(model)
    rules = {_QUANTISE: graph.quantiser, _DEQUANTISE: graph.dequantiser} | dict.fromkeys(_OUTPUT_AXES, graph.layer)
    nodes = [node for node in model.graph.node if node.op_type in rules]
    return [f"{node.output[0]}: {fault}" for node in nodes for fault in rules[node.op_type](node)]


class _Graph:
    def __init__(self, model: onnx.ModelProto) -> None:
        self.tensors = {tensor.name: tensor for tensor in model.graph.initializer}
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self.quantised: set[str] = set()

    def quantiser(self, node: NodeProto) -> Iterator[str]:
        yield from self._parameters(node)
        if self._made_by(node.input[0], _DEQUANTISE):
            yield "converts a tensor straight back to INT8"
        if node.input[0] in self.quantised:
            yield "converts a tensor to INT8 a second time"
        self.quantised.add(node.input[0])

    def dequantiser(self, node: NodeProto) -> Iterator[str]:
        yield from self._parameters(node)
        if source := self._made_by(node.input[0], _QUANTISE):
            ours, theirs = self._constant(node, 1), self._constant(source, 1)
            if ours is not None and theirs is not None and not np.array_equal(ours, theirs):
                yield "its scale is not its quantiser's"
        elif (values := self._constant(node, 0)) is None or values.dtype != np.int8:
            yield "reads neither a quantiser nor INT8 weights"

    def layer(self, node: NodeProto) -> Iterator[str]:
        activation, weights, *bias = (self._made_by(name, _DEQUANTISE) for name in node.input)
        if any(bias):
            yield "its bias is not floating-point"
        if weights and not activation:
            yield "has INT8 weights and a floating-point input, so it would not run in INT8"
        if activation and node.input[1] in self.tensors:
            yield "has an INT8 input and floating-point weights, so it would not run in INT8"
        if weights and self._is_weight(weights) and (scale := self._constant(weights, 1)) is not None:
            axis = next((item.i for item in weights.attribute if item.name == "axis"), 1)
            if scale.size > 1 and axis != _OUTPUT_AXES[node.op_type]:
                yield f"its weights are scaled along axis {axis}, not the output channels"

    def _parameters(self, node: NodeProto) -> Iterator[str]:
        scale, zero = self._constant(node, 1), self._constant(node, 2)
        if scale is None or not (np.isfinite(scale) & (scale > 0)).all():
            yield "its scale is not a positive constant"
        elif scale.size > 1 and not self._is_weight(node):
            yield "an activation is scaled by channel"
        if zero is None or zero.dtype != np.int8 or zero.any():  # left out, it means uint8
            yield "its zero point is not a signed INT8 zero"

    def _is_weight(self, node: NodeProto) -> bool:
        return (self._made_by(node.input[0], _QUANTISE) or node).input[0] in self.tensors

    def _made_by(self, name: str, kind: str) -> NodeProto | None:
        node = self.producers.get(name)
        return node if node and node.op_type == kind else None

    def _constant(self, node: NodeProto, index: int) -> Array | None:
        tensor = self.tensors.get(node.input[index]) if index < len(node.input) else None
        return None if tensor is None else numpy_helper.to_array(tensor)
