"""Writes INT8 into a graph as Q/DQ pairs: zero points of 0, activations per tensor, weights per channel."""

from collections import defaultdict

import msgspec
import numpy as np
import onnx
from onnx import NodeProto, helper

from cafcn_deploy.graphs.loading import attribute, rebuilt, weights_of
from cafcn_deploy.types import Array

_FEWEST_WEIGHTS = 512  # smaller layers are logits and cues: cheap, and the first to suffer
# Without VNNI, x86 adds each pair of products in 16 bits, and 2 × 255 × 127 does not fit.
_CPU_WEIGHT_LIMIT = 63
_SMOOTHING = 0.6  # how much of the channels' unevenness moves from the activations into the weights


class Range(msgspec.Struct, frozen=True):
    signed: bool
    peaks: list[float]
    """The largest magnitude in each channel."""


Ranges = dict[str, dict[str, Range]]
"""By graph, then by tensor."""


def quantised_inputs(model: onnx.ModelProto) -> dict[str, int]:
    """The tensors that feed INT8 layers, each with its channel axis."""
    sizes = {tensor.name: int(np.prod(tensor.dims)) for tensor in model.graph.initializer}
    return {node.input[0]: -1 if node.op_type == "MatMul" else 1 for node in model.graph.node if _is_heavy(node, sizes)}


def to_int8(model: onnx.ModelProto, ranges: dict[str, Range], unsigned: bool) -> onnx.ModelProto:
    """`unsigned` gives tensors that are never negative the extra bit, which CPUs allow and TensorRT does not."""
    return _Quantiser(model, ranges, unsigned).rewrite()


def _is_heavy(node: NodeProto, sizes: dict[str, int]) -> bool:
    return node.op_type in ("Conv", "ConvTranspose", "MatMul") and sizes.get(node.input[1], 0) >= _FEWEST_WEIGHTS


def _along(values: Array, axis: int, rank: int) -> Array:
    return values.reshape([-1 if index == axis else 1 for index in range(rank)])


def _weight_axes(node: NodeProto) -> tuple[int, int]:
    """A weight's input and output channel axes."""
    if node.op_type != "Conv":
        return 0, 1
    return (1, 0) if attribute(node, "group", 1) == 1 else (0, 0)


class _Quantiser:
    def __init__(self, model: onnx.ModelProto, ranges: dict[str, Range], unsigned: bool) -> None:
        self.model, self.ranges, self.unsigned = model, ranges, unsigned
        self.weights = weights_of(model)
        self.sizes = {name: value.size for name, value in self.weights.items()}
        self.nodes = [NodeProto.FromString(node.SerializeToString()) for node in model.graph.node]
        self.producer = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto | None]] = defaultdict(list)
        for output in model.graph.output:
            self.consumers[output.name].append(None)
        for node in self.nodes:
            for index, name in enumerate(node.input):
                self.consumers[name].append(node)
                if index and name in self.weights and node.op_type in ("Conv", "ConvTranspose", "MatMul"):
                    # Layers with equal weights share one tensor, and are about to scale it differently.
                    node.input[index] = f"{node.output[0]}/{index}"
                    self.weights[node.input[index]], self.sizes[node.input[index]] = (
                        self.weights[name],
                        self.sizes[name],
                    )

    def rewrite(self) -> onnx.ModelProto:
        pairs = {tensor: self._activation_pair(tensor) for tensor in quantised_inputs(self.model)}
        nodes: list[NodeProto] = []
        placed = set()
        for node in self.nodes:
            heavy = _is_heavy(node, self.sizes)
            # A skip connection that reads the INT8 copy too lets the runtime fuse the addition.
            for index in [0] if heavy else range(2) if node.op_type == "Add" else []:
                if (tensor := node.input[index]) in pairs and (heavy or len(pairs[tensor]) == 2):
                    nodes += [] if tensor in placed else pairs[tensor]
                    placed.add(tensor)
                    node.input[index] = pairs[tensor][-1].output[0]
            nodes += [self._weight_dequantiser(node), node] if heavy else [node]
        return rebuilt(self.model, nodes, self.weights)

    def _activation_pair(self, tensor: str) -> list[NodeProto]:
        peaks = np.maximum(np.array(self.ranges[tensor].peaks, np.float32), 1e-6)
        nodes, peaks = self._smooth(tensor, peaks)
        dtype = np.uint8 if self.unsigned and not self.ranges[tensor].signed else np.int8
        scale, zero = f"{tensor}/scale", f"{tensor}/zero"
        self.weights[scale] = np.array(peaks.max() / np.iinfo(dtype).max, np.float32)
        self.weights[zero] = np.zeros((), dtype)
        source = nodes[0].output[0] if nodes else tensor
        return [
            *nodes,
            helper.make_node("QuantizeLinear", [source, scale, zero], [f"{tensor}/int8"]),
            helper.make_node("DequantizeLinear", [f"{tensor}/int8", scale, zero], [f"{tensor}/rounded"]),
        ]

    def _smooth(self, tensor: str, peaks: Array) -> tuple[list[NodeProto], Array]:
        """Even out a tensor's channels and make up for it in the weights that read it, which changes no result."""
        readers = [node for node in self.consumers[tensor] if node and _is_heavy(node, self.sizes)]
        source = self._scalable_source(tensor) if len(readers) == len(self.consumers[tensor]) else None
        reads = [(self.weights[node.input[1]], _weight_axes(node)[0]) for node in readers]
        if any(weight.shape[axis] != len(peaks) for weight, axis in reads):
            return [], peaks
        if source is None and readers[0].op_type != "MatMul":
            return [], peaks
        strengths = np.max([np.abs(np.moveaxis(w, axis, 0)).reshape(len(peaks), -1).max(1) for w, axis in reads], 0)
        # A channel that calibration barely woke would otherwise be blown up, and clip on other pictures.
        floored = np.maximum(peaks, 0.3 * np.median(peaks) + 0.01 * peaks.max())
        depthwise = all(_weight_axes(node) == (0, 0) for node in readers)
        factors = (
            floored
            if depthwise
            else floored**_SMOOTHING / (strengths + 0.05 * strengths.mean() + 1e-9) ** (1 - _SMOOTHING)
        )
        for node, (weight, axis) in zip(readers, reads, strict=True):
            self.weights[node.input[1]] = weight * _along(factors, axis, weight.ndim)
        if source is None:
            self.weights[f"{tensor}/evener"] = 1 / factors
            return [helper.make_node("Mul", [tensor, f"{tensor}/evener"], [f"{tensor}/even"])], peaks / factors
        for index, name in enumerate(source.input[1:], start=1):
            source.input[index] = f"{source.output[0]}/{index}"
            self.weights[source.input[index]] = self.weights[name] / _along(factors, 0, self.weights[name].ndim)
        return [], peaks / factors

    def _scalable_source(self, tensor: str) -> NodeProto | None:
        """The layer whose weights alone set the scale of each of the tensor's channels."""
        node = self.producer.get(tensor)
        if node and node.op_type == "Relu" and len(self.consumers[node.input[0]]) == 1:
            node = self.producer.get(node.input[0])
        scalable = node and node.op_type in ("Conv", "LayerNormalization")
        return node if node and scalable and all(name in self.weights for name in node.input[1:]) else None

    def _weight_dequantiser(self, node: NodeProto) -> NodeProto:
        name, axis = node.input[1], _weight_axes(node)[1]
        weight = self.weights.pop(name)
        peaks = np.abs(np.moveaxis(weight, axis, 0)).reshape(weight.shape[axis], -1).max(1)
        depthwise = weight.ndim == 4 and weight.shape[1] == 1 and attribute(node, "group", 1) > 1  # summed in 32 bits
        limit = _CPU_WEIGHT_LIMIT if self.unsigned and not depthwise else 127
        scale = np.maximum(peaks / limit, 1e-7).astype(np.float32)
        stored = {
            f"{name}/int8": np.rint(weight / _along(scale, axis, weight.ndim)).astype(np.int8),
            f"{name}/scale": scale,
            f"{name}/zero": np.zeros(len(scale), np.int8),
        }
        self.weights |= stored
        return helper.make_node("DequantizeLinear", list(stored), [name], axis=axis)
