"""Replaces a graph's layers one at a time, whether their weights are FP32, FP16 or INT8."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto, helper

from cafcn_deploy.graphs.loading import rebuilt, tensor_types, weights_of
from cafcn_deploy.types import Array


def attributes(node: NodeProto) -> dict[str, Any]:
    return {item.name: helper.get_attribute_value(item) for item in node.attribute}


def is_plain(node: NodeProto) -> bool:
    """Whether a convolution is dense and undilated, with its padding spelt out."""
    own = attributes(node)
    unusual = own.get("auto_pad", b"NOTSET") != b"NOTSET" or "output_shape" in own or any(own.get("output_padding", ()))
    return not unusual and own.get("group", 1) == 1 and set(own.get("dilations", [1])) == {1}


class GraphEditor:
    """Applies rules to a graph, and drops what they leave unused."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model, self.weights = model, weights_of(model)
        self.producers = {name: node for node in model.graph.node for name in node.output}
        self.nodes: list[NodeProto] = []
        self._count = 0

    def apply(self, rules: Sequence[Callable[["GraphEditor", NodeProto], str | None]]) -> onnx.ModelProto:
        """A rule either returns None, or adds nodes and returns the tensor that replaces the node's output."""
        for node in self.model.graph.node:
            if any(rule(self, node) for rule in rules):
                self.nodes[-1].output[0] = node.output[0]
            else:
                self.nodes.append(node)
        return rebuilt(self.model, self._needed(), self.weights) if self._count else self.model

    def add(self, operator: str, *inputs: str | Array | list[int], **options: Any) -> str:
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        self.nodes.append(helper.make_node(operator, names, [output := self._fresh()], **options))
        return output

    def kernel(self, node: NodeProto) -> Array | None:
        """A layer's stored weights, if they are constant."""
        dequantiser = self._dequantiser(node)
        return self.weights.get(dequantiser.input[0] if dequantiser else node.input[1])

    def new_kernel(self, node: NodeProto, values: Array, repeats: int = 1) -> str:
        """A convolution's weights, stored as the node's are. Their output channels are the node's, repeated."""
        if dequantiser := self._dequantiser(node):
            scales = (np.tile(self.weights[name], repeats) for name in dequantiser.input[1:])
            return self.add("DequantizeLinear", values, *scales, axis=0)
        return self._constant(values)

    def rank(self, tensor: str) -> int:
        return len(self._shapes.get(tensor, []))

    def height(self, tensor: str) -> int:
        """A map's height, or 0 if it is not fixed."""
        shape = self._shapes.get(tensor, [])
        return shape[2] if len(shape) == 4 else 0

    @cached_property
    def _shapes(self) -> dict[str, list[int]]:
        return {name: [size.dim_value for size in kind.shape.dim] for name, kind in tensor_types(self.model).items()}

    def _dequantiser(self, node: NodeProto) -> NodeProto | None:
        source = self.producers.get(node.input[1])
        return source if source and source.op_type == "DequantizeLinear" else None

    def _constant(self, values: Array | list[int]) -> str:
        name = self._fresh()
        self.weights[name] = np.array(values, np.int64) if isinstance(values, list) else values
        return name

    def _fresh(self) -> str:
        self._count += 1
        return f"rewritten/{self._count}"

    def _needed(self) -> list[NodeProto]:
        wanted, kept = {output.name for output in self.model.graph.output}, []
        for node in reversed(self.nodes):
            if wanted.intersection(node.output):
                wanted.update(node.input)
                kept.append(node)
        return kept[::-1]
