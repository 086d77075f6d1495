"""Evens out the channels of the tensors that INT8 will hold, and makes up for it in the weights. No result changes.

A tensor has one scale, so one loud channel would leave the others only a few steps each.
"""

from collections import defaultdict
from dataclasses import dataclass, field

import numpy as np
from onnx import NodeProto

from cafcn_deploy.graphs.loading import attribute
from cafcn_deploy.types import Array

LAYERS = ("Conv", "ConvTranspose", "MatMul")
_SMOOTHING = 0.7  # how much of the channels' unevenness moves from the activations into the weights
_SCALE_FREE = {"Add": 2, "Relu": 1, "MaxPool": 1, "Resize": 1}
"""Operators whose output is scaled as their first inputs are, with the number of those inputs."""


def along(values: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis."""
    return values.reshape([-1 if index == axis else 1 for index in range(rank)])


def weight_axes(node: NodeProto) -> tuple[int, int]:
    """A weight's input and output channel axes."""
    if node.op_type != "Conv":
        return 0, 1
    return (1, 0) if attribute(node, "group", 1) == 1 else (0, 0)


def channel_peaks(weight: Array, axis: int) -> Array:
    return np.asarray(np.abs(np.moveaxis(weight, axis, 0)).reshape(weight.shape[axis], -1).max(1))


@dataclass
class _Stream:
    """Tensors whose channels must be scaled alike, such as those along a residual connection."""

    tensors: list[str]
    sources: list[NodeProto] = field(default_factory=list)
    readers: list[NodeProto] = field(default_factory=list)


class Equaliser:
    """Edits `weights` in place. No two layers may share one."""

    def __init__(self, nodes: list[NodeProto], outputs: set[str], weights: dict[str, Array]) -> None:
        self._outputs, self._weights = outputs, weights
        self._producers = {name: node for node in nodes for name in node.output}
        self._consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in nodes:
            for name in node.input:
                self._consumers[name].append(node)

    def equalise(self, tensor: str, peaks: dict[str, Array]) -> dict[str, Array]:
        """Divide the tensor's channels at their source, if that can be done. Returns each changed tensor's divisors."""
        stream = self._stream(tensor, len(peaks[tensor]))
        if stream is None:
            return {}
        shares = np.max([peaks[name] / peaks[name].mean() for name in stream.tensors if name in peaks], 0)
        divisors = self.compensate(stream.readers, shares)
        for source in stream.sources:
            for name in source.input[1:]:
                self._weights[name] = self._weights[name] / along(divisors, 0, self._weights[name].ndim)
        return dict.fromkeys(stream.tensors, divisors)

    def compensate(self, readers: list[NodeProto], peaks: Array) -> Array:
        """Choose divisors for the channels that these layers read, and multiply their weights by them."""
        # A channel that calibration barely woke would otherwise be blown up, and clip on other pictures.
        divisors = np.maximum(peaks, 0.5 * np.median(peaks) + 0.01 * peaks.max())
        # A depthwise layer has a scale for each channel, and feels a quiet channel's rounding in full.
        if all(weight_axes(node) != (0, 0) for node in readers):
            strengths = np.max([self._strengths(node) for node in readers], 0)
            divisors = divisors**_SMOOTHING / (strengths + 0.05 * strengths.mean() + 1e-9) ** (1 - _SMOOTHING)
        divisors = divisors / np.median(divisors)
        for node in readers:
            weight = self._weights[node.input[1]]
            self._weights[node.input[1]] = weight * along(divisors, weight_axes(node)[0], weight.ndim)
        return np.asarray(divisors)

    def reads_channels(self, node: NodeProto, channels: int) -> bool:
        """Whether it is a layer with constant weights, one slice of them for each of so many input channels."""
        if node.op_type not in LAYERS or node.input[1] not in self._weights:
            return False
        shape, groups = self._weights[node.input[1]].shape, attribute(node, "group", 1)
        return shape[weight_axes(node)[0]] == channels and groups in (1, channels)

    def _strengths(self, node: NodeProto) -> Array:
        """How much of the weights' range each input channel uses."""
        weight, (inputs, outputs) = self._weights[node.input[1]], weight_axes(node)
        return channel_peaks(weight / along(channel_peaks(weight, outputs) + 1e-12, outputs, weight.ndim), inputs)

    def _stream(self, tensor: str, channels: int) -> _Stream | None:
        stream = _Stream([tensor])
        for name in stream.tensors:  # it grows as we go
            producer = self._producers.get(name)
            if producer is None or name in self._outputs:
                return None
            if producer.op_type in _SCALE_FREE:
                joined = list(producer.input[: _SCALE_FREE[producer.op_type]])
            elif self._writes_channels(producer, channels):
                joined = []
                stream.sources.append(producer)
            else:
                return None
            for node in self._consumers[name]:
                if node.op_type in _SCALE_FREE:
                    joined.append(node.output[0])
                elif self.reads_channels(node, channels):
                    stream.readers.append(node)
                else:
                    return None
            stream.tensors += [other for other in dict.fromkeys(joined) if other not in stream.tensors]
        channels_last = {node.op_type in ("MatMul", "LayerNormalization") for node in stream.sources + stream.readers}
        return stream if len(channels_last) == 1 else None

    def _writes_channels(self, node: NodeProto, channels: int) -> bool:
        """Whether its weights alone set the scale of each output channel."""
        if node.op_type not in ("Conv", "LayerNormalization"):
            return False
        return all(name in self._weights and self._weights[name].shape[:1] == (channels,) for name in node.input[1:])
