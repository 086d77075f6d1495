"""Writes INT8 into a graph as Q/DQ pairs: one scale for each activation, and one for each channel of a weight."""

import msgspec
import numpy as np
import onnx
from onnx import NodeProto, helper

from cafcn_deploy.graphs.equalising import LAYERS, Equaliser, along, channel_peaks, weight_axes
from cafcn_deploy.graphs.loading import rebuilt, weights_of
from cafcn_deploy.graphs.rounding import round_weights
from cafcn_deploy.types import Array

_FEWEST_WEIGHTS = 512  # smaller layers are logits and cues: cheap, and the first to suffer
_LIMIT = 127
# A ReLU's peaks vary widely from picture to picture, and clipping them costs more than coarser steps do.
_HEADROOM = 1.3
_WIDE, _WIDE_HEADROOM = 256, 2  # with so many channels, each wakes rarely, and calibration misses its peak
_GELU_DIP = 0.17  # how far below zero it goes


class Range(msgspec.Struct, frozen=True):
    signed: bool
    peaks: list[float]
    """The largest magnitude in each channel."""


Ranges = dict[str, dict[str, Range]]
"""By graph, then by tensor."""
Moments = dict[str, Array]
"""By a layer's output: what `rounding.input_moments` gives for it, summed over some pictures."""


def quantised_layers(model: onnx.ModelProto) -> list[NodeProto]:
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in model.graph.initializer}
    layers = [node for node in model.graph.node if node.op_type in LAYERS]
    return [node for node in layers if sizes.get(node.input[1], 0) >= _FEWEST_WEIGHTS]


def quantised_inputs(model: onnx.ModelProto) -> dict[str, int]:
    """The tensors that feed INT8 layers, each with its channel axis."""
    return {node.input[0]: -1 if node.op_type == "MatMul" else 1 for node in quantised_layers(model)}


def to_int8(
    model: onnx.ModelProto, ranges: dict[str, Range], for_cpu: bool, moments: Moments | None = None
) -> onnx.ModelProto:
    """The graph in INT8. Layers that have `moments` are rounded to suit them, and the others to the nearest step.

    `for_cpu` holds tensors that are never or barely negative as uint8, which TensorRT does not allow. It also keeps
    dense layers' weights small enough for x86 without VNNI, so that the same graph is right on every CPU.
    """
    return _Quantiser(model, ranges, for_cpu, moments or {}).rewrite()


def _pair_peaks(weight: Array, inputs: int, outputs: int) -> Array:
    """For each output channel, the largest sum of two weights that a CPU may multiply and add in one step.

    Without VNNI, x86 adds the products of neighbouring input channels in 16 bits. 255 × 127 fits there, but not twice.
    """
    if inputs == outputs or weight.shape[inputs] % 2:  # we cannot tell which two meet
        return 2 * channel_peaks(weight, outputs)
    even, odd = (weight.take(range(first, weight.shape[inputs], 2), inputs) for first in (0, 1))
    return channel_peaks(even + odd, outputs)


class _Quantiser:
    def __init__(self, model: onnx.ModelProto, ranges: dict[str, Range], for_cpu: bool, moments: Moments) -> None:
        self.model, self.ranges, self.for_cpu, self.moments = model, ranges, for_cpu, moments
        self.weights = weights_of(model)
        self.nodes = [NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        for node in self.nodes:
            if node.op_type in (*LAYERS, "LayerNormalization"):
                self._own_weights(node)
        self.producers = {name: node for node in self.nodes for name in node.output}
        quantised = {node.output[0] for node in quantised_layers(model)}
        self.layers = {node.output[0]: node for node in self.nodes if node.output[0] in quantised}
        self.peaks = {name: np.maximum(ranges[name].peaks, 1e-6, dtype=np.float32) for name in quantised_inputs(model)}
        self.equaliser = Equaliser(self.nodes, {output.name for output in model.graph.output}, self.weights)
        self.divisors: dict[str, Array] = {}

    def rewrite(self) -> onnx.ModelProto:
        pairs = {tensor: self._activation_pair(tensor) for tensor in self.peaks}
        nodes: list[NodeProto] = []
        placed = set()
        for node in self.nodes:
            reads = []
            if node.output[0] in self.layers:
                reads = [0]
            elif node.op_type == "Add":
                # A skip connection that reads the INT8 copy too lets the runtime fuse the addition.
                reads = [index for index, tensor in enumerate(node.input) if len(pairs.get(tensor, ())) == 2]
            dequantiser = [self._weight_dequantiser(node)] if node.output[0] in self.layers else []
            for index in reads:
                tensor = node.input[index]
                if tensor not in placed:
                    nodes += pairs[tensor]
                    placed.add(tensor)
                node.input[index] = pairs[tensor][-1].output[0]
            nodes += [*dequantiser, node]
        return rebuilt(self.model, nodes, self.weights)

    def _own_weights(self, node: NodeProto) -> None:
        """Layers with equal weights share one tensor, and are about to scale it differently."""
        for index, name in enumerate(node.input):
            if index and name in self.weights:
                node.input[index] = f"{node.output[0]}/{index}"
                self.weights[node.input[index]] = self.weights[name]

    def _activation_pair(self, tensor: str) -> list[NodeProto]:
        nodes = self._equalise(tensor)
        scale, zero = f"{tensor}/scale", f"{tensor}/zero"
        self.weights[scale], self.weights[zero] = self._scale_and_zero(tensor)
        source = nodes[0].output[0] if nodes else tensor
        return [
            *nodes,
            helper.make_node("QuantizeLinear", [source, scale, zero], [f"{tensor}/int8"]),
            helper.make_node("DequantizeLinear", [f"{tensor}/int8", scale, zero], [f"{tensor}/rounded"]),
        ]

    def _scale_and_zero(self, tensor: str) -> tuple[Array, Array]:
        divisors, signed = self.divisors.get(tensor, np.ones(1)), self.ranges[tensor].signed
        peak = (self.peaks[tensor] / divisors).max()
        if not signed:
            headroom = _WIDE_HEADROOM if len(self.peaks[tensor]) >= _WIDE else _HEADROOM
            peak *= headroom if self.for_cpu else np.sqrt(headroom)  # signed INT8 has half as many steps to spare
        if not self.for_cpu or (signed and not self._is_gelu(tensor)):
            return np.array(peak / _LIMIT, np.float32), np.zeros((), np.int8)
        below = _GELU_DIP / divisors.min() if signed else 0
        scale = ((_HEADROOM if signed else 1) * peak + below) / 255
        return np.array(scale, np.float32), np.array(min(np.ceil(below / scale), 255), np.uint8)

    def _is_gelu(self, tensor: str) -> bool:
        """Whether it is x (1 + erf(x / √2)) / 2, with its three factors in any order."""
        factors, operators = [tensor], []
        for name in factors:  # it grows as we go
            node = self.producers.get(name)
            if node and node.op_type == "Mul":
                factors += node.input
            elif node and node.op_type == "Add":
                operators += [self.producers[term].op_type for term in node.input if term in self.producers]
        return "Erf" in operators

    def _equalise(self, tensor: str) -> list[NodeProto]:
        """At the tensor's source if possible, which is free. A linear layer is worth a multiplication for it."""
        if tensor not in self.divisors:
            self.divisors |= self.equaliser.equalise(tensor, self.peaks)
        readers = [node for node in self.layers.values() if node.input[0] == tensor]
        channels = len(self.peaks[tensor])
        linear = all(node.op_type == "MatMul" and self.equaliser.reads_channels(node, channels) for node in readers)
        if tensor in self.divisors or not linear:
            return []
        self.divisors[tensor] = self.equaliser.compensate(readers, self.peaks[tensor])
        self.weights[f"{tensor}/evener"] = 1 / self.divisors[tensor]
        return [helper.make_node("Mul", [tensor, f"{tensor}/evener"], [f"{tensor}/even"])]

    def _weight_dequantiser(self, node: NodeProto) -> NodeProto:
        name, axis = node.input[1], weight_axes(node)[1]
        weight = self.weights.pop(name)
        depthwise = weight_axes(node) == (0, 0) and weight.shape[:2] == (len(self.peaks[node.input[0]]), 1)
        peaks = channel_peaks(weight, axis)
        if self.for_cpu and not depthwise:  # depthwise sums have 32 bits
            peaks = np.maximum(peaks, _pair_peaks(weight, *weight_axes(node)))
        scale = np.maximum(peaks / _LIMIT, 1e-7).astype(np.float32)
        steps = weight / along(scale, axis, weight.ndim)
        if node.output[0] in self.moments:
            steps = round_weights(steps.swapaxes(0, axis), _LIMIT, self._equalised_moments(node)).swapaxes(0, axis)
        stored: dict[str, Array] = {
            f"{name}/int8": np.rint(steps).astype(np.int8),
            f"{name}/scale": scale,
            f"{name}/zero": np.zeros(len(scale), np.int8),
        }
        self.weights |= stored
        return helper.make_node("DequantizeLinear", list(stored), [name], axis=axis)

    def _equalised_moments(self, node: NodeProto) -> Array:
        moments, divisors = self.moments[node.output[0]], self.divisors.get(node.input[0])
        if divisors is None:
            return moments
        groups, inputs, _ = moments.shape
        divisors = np.repeat(divisors, groups * inputs // len(divisors)).reshape(groups, inputs)
        return np.asarray(moments / (divisors[:, :, None] * divisors[:, None, :]))
