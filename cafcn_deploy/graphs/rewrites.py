"""Rewrites that change a graph's speed and not its results. They do the same products, summed in another order."""

import numpy as np
import onnx
from onnx import NodeProto

from cafcn_deploy.backends import RUNTIMES
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.graphs.editing import GraphEditor, attributes, is_plain

_LEAST_REACH = 3  # smaller kernels waste too little to pay for the extra layers


def rewrite_exactly(model: onnx.ModelProto, variant: Variant) -> onnx.ModelProto:
    if RUNTIMES[variant.backend].for_gpus:  # on a GPU, one large launch beats several small ones
        return model
    for_openvino = [shift_signed_concatenation, normalise_by_rows, convolve_tokens]
    repairs = for_openvino if variant.backend == "openvino" else []
    return GraphEditor(model).apply([deconvolve_by_phase, skip_padding, *repairs])


def shift_signed_concatenation(graph: GraphEditor, node: NodeProto) -> str | None:
    """Hold a signed INT8 concatenation as uint8 around 128, which is the same 256 levels.

    OpenVINO 2026.5 makes that change by itself after a concatenation, and the next convolution's sums come out wrong.
    """
    if not (quantiser := _signed_concatenation(graph, node.output[0])):
        return None
    tensor, scale, _ = quantiser.input
    middle = np.array(128, np.uint8)
    return graph.add("DequantizeLinear", graph.add("QuantizeLinear", tensor, scale, middle), scale, middle)


def deconvolve_by_phase(graph: GraphEditor, node: NodeProto) -> str | None:
    """A deconvolution of stride s and size 2s is a 2×2 convolution with s² times the channels, then a shuffle.

    This fills the vector lanes even where the deconvolution has a single output channel.
    """
    if node.op_type != "ConvTranspose" or not is_plain(node) or (kernel := graph.kernel(node)) is None:
        return None
    own, (inputs, outputs, *size) = attributes(node), kernel.shape
    stride = size[0] // 2
    if size != [2 * stride] * 2 or own.get("strides") != [stride] * 2 or not set(node.input[2:]) <= set(graph.weights):
        return None
    taps = kernel.reshape(inputs, outputs, 2, stride, 2, stride)[:, :, ::-1, :, ::-1]
    phases = graph.new_kernel(node, taps.transpose(3, 5, 1, 0, 2, 4).reshape(-1, inputs, 2, 2), stride**2)
    bias = [np.tile(graph.weights[name], stride**2) for name in node.input[2:]]
    stacked = graph.add("Conv", node.input[0], phases, *bias, pads=[1] * 4)
    pads = own.get("pads", [0] * 4)
    ends = [-pad or 2**31 - 1 for pad in pads[2:]]
    return graph.add("Slice", graph.add("DepthToSpace", stacked, blocksize=stride), pads[:2], ends, [2, 3])


def skip_padding(graph: GraphEditor, node: NodeProto) -> str | None:
    """Where a kernel is as tall as its map, each of its rows is applied only to the rows that it meets.

    That saves a quarter of a 7×7 layer's products on a 7×7 map. Splitting the columns too leaves pieces so small that
    it is slower.
    """
    if node.op_type != "Conv" or not is_plain(node) or (kernel := graph.kernel(node)) is None:
        return None
    own, reach = attributes(node), kernel.shape[2] // 2
    if kernel.shape[2:] != (2 * reach + 1,) * 2 or own.get("pads") != [reach] * 4 or reach < _LEAST_REACH:
        return None
    if set(own.get("strides", [1])) != {1} or not reach < (height := graph.height(node.input[0])) <= 2 * reach + 1:
        return None
    if _signed_concatenation(graph, node.input[0]):  # once shifted, OpenVINO would convolve its slices in FP32
        return None

    def convolve(rows: str, offset: int, *bias: str) -> str:
        row = graph.new_kernel(node, kernel[:, :, reach + offset, None])
        return graph.add("Conv", rows, row, *bias, pads=[0, reach] * 2)

    total = convolve(node.input[0], 0, *node.input[2:])
    for offset in (*range(-reach, 0), *range(1, reach + 1)):
        above, below = max(-offset, 0), max(offset, 0)
        part = convolve(graph.add("Slice", node.input[0], [below], [height - above], [2]), offset)
        total = graph.add("Add", total, graph.add("Pad", part, [0, 0, above, 0, 0, 0, below, 0]))
    return total


def normalise_by_rows(graph: GraphEditor, node: NodeProto) -> str | None:
    """Normalise and round the pixels as they lie, and only then put the channels first.

    OpenVINO convolves with channels last, so it then drops that step. Otherwise it turns the picture there and back.
    """
    chain = _chain(graph, node.output[0], "DequantizeLinear", "QuantizeLinear", "Sub", "Transpose", "Cast")
    if not chain or graph.weights[chain[1].input[1]].size > 1:
        return None
    _, quantiser, shifting, turning, widening = chain
    side = graph.height(turning.output[0])
    mean = np.tile(graph.weights[shifting.input[1]].ravel(), side)
    pixels = graph.add("Cast", graph.add("Reshape", widening.input[0], [0, side, -1]), **attributes(widening))
    rows = graph.add("Sub", pixels, mean)
    rounded = graph.add("DequantizeLinear", graph.add("QuantizeLinear", rows, *quantiser.input[1:]), *node.input[1:])
    return graph.add("Transpose", graph.add("Reshape", rounded, [0, side, side, 3]), perm=[0, 3, 1, 2])


def convolve_tokens(graph: GraphEditor, node: NodeProto) -> str | None:
    """A transformer's INT8 linear layer as a 1×1 convolution over one row of tokens.

    Without VNNI, OpenVINO's INT8 matrix product is no quicker than FP32's, and its convolution is twice as quick.
    """
    chain = _chain(graph, node.input[0], "DequantizeLinear", "QuantizeLinear") if node.op_type == "MatMul" else None
    if not chain or (weights := graph.kernel(node)) is None or graph.rank(node.input[0]) != 3:
        return None
    tokens, *steps = chain[1].input
    row = graph.add("Transpose", graph.add("Unsqueeze", tokens, [1]), perm=[0, 3, 1, 2])
    rounded = graph.add("DequantizeLinear", graph.add("QuantizeLinear", row, *steps), *steps)
    products = graph.add("Conv", rounded, graph.new_kernel(node, weights.T[:, :, None, None]))
    return graph.add("Squeeze", graph.add("Transpose", products, perm=[0, 2, 3, 1]), [1])


def _signed_concatenation(graph: GraphEditor, tensor: str) -> NodeProto | None:
    """The quantiser, if the tensor is a concatenation that was rounded to signed INT8."""
    chain = _chain(graph, tensor, "DequantizeLinear", "QuantizeLinear", "Concat")
    return chain[1] if chain and graph.weights[chain[1].input[2]].dtype == np.int8 else None


def _chain(graph: GraphEditor, tensor: str, *operators: str) -> list[NodeProto] | None:
    """The nodes that lead to the tensor through their first inputs, from the last, if they are of those operators."""
    chain = []
    for operator in operators:
        if not (node := graph.producers.get(tensor)) or node.op_type != operator:
            return None
        chain.append(node)
        tensor = node.input[0]
    return chain
