"""Loads a bundle's ONNX graphs as plain FP32, and holds what the rewrites of them share."""

from collections.abc import Iterable, Iterator
from functools import cache

import numpy as np
import onnx
import onnx.inliner
import onnx.parser
from google.protobuf.message import DecodeError, Message
from onnx import NodeProto, TensorProto, helper, numpy_helper

from cafcn_deploy.bundle import Bundle
from cafcn_deploy.errors import BundleError
from cafcn_deploy.types import GRAPHS, Array, Graph

Graphs = dict[Graph, onnx.ModelProto]
HEAVY_GRAPHS: tuple[Graph, ...] = ("encoder", "decoder")
"""The bank's graph is tiny, and stays in FP32 in every engine."""

COATTENTION = onnx.parser.parse_function("""
<domain: "cafcn", opset_import: ["": 18]>
CoAttention (query, key, value, bias, weights) => (out) {
    one = Constant <value_ints = [1]> ()
    two = Constant <value_ints = [2]> ()
    two_three = Constant <value_ints = [2, 3]> ()
    tiny = Constant <value_float = 1e-20> ()
    query32 = Cast <to = 1> (query)
    key32 = Cast <to = 1> (key)
    value32 = Cast <to = 1> (value)
    queries = Unsqueeze (query32, one)
    keys = Transpose <perm = [0, 1, 3, 2]> (key32)
    products = MatMul (queries, keys)
    biases = Unsqueeze (bias, two)
    logits = Add (products, biases)
    attention = Softmax <axis = -1> (logits)
    attended = MatMul (attention, value32)
    total = ReduceSum <keepdims = 1> (weights, one)
    divisor = Max (total, tiny)
    shares = Div (weights, divisor)
    factors = Unsqueeze (shares, two_three)
    weighted = Mul (attended, factors)
    mean = ReduceSum <keepdims = 0> (weighted, one)
    out = CastLike (mean, query)
}
""")
"""The co-attention operator in plain ONNX. A graph calls it as one node, which the plugin can replace."""


def load_graphs(bundle: Bundle) -> Graphs:
    """Every weight becomes an FP32 initializer, read from the bundle's own files and nowhere else."""
    read = cache(lambda name: bundle.verified(name).read_bytes())
    graphs = {}
    for name in GRAPHS:
        try:
            model = onnx.load_from_string(bundle.read(f"{name}.onnx"))
            for tensor in _tensors(model):
                if tensor.data_location == TensorProto.EXTERNAL:
                    place = {entry.key: entry.value for entry in tensor.external_data}
                    start = int(place["offset"])
                    tensor.raw_data = read(place["location"])[start : start + int(place["length"])]
                    tensor.ClearField("external_data")
                    tensor.ClearField("data_location")
            graphs[name] = _fold_widening(model)
        except (DecodeError, KeyError, ValueError) as error:
            raise BundleError(f"{bundle.folder / name}.onnx: damaged ({error})") from error
    return graphs


def inline_attention(model: onnx.ModelProto) -> onnx.ModelProto:
    """Replace each co-attention node with the plain operators that define it."""
    inlined = onnx.inliner.inline_local_functions(model)
    for opset in [opset for opset in inlined.opset_import if opset.domain == COATTENTION.domain]:
        inlined.opset_import.remove(opset)
    return inlined


def tensor_types(model: onnx.ModelProto) -> dict[str, onnx.TypeProto.Tensor]:
    """The inferred element type and shape of every tensor that is not a weight."""
    graph = onnx.shape_inference.infer_shapes(inline_attention(model), data_prop=True).graph
    return {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info, *graph.output)}


def weights_of(model: onnx.ModelProto) -> dict[str, Array]:
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def rebuilt(model: onnx.ModelProto, nodes: Iterable[NodeProto], weights: dict[str, Array]) -> onnx.ModelProto:
    """The model with these nodes, and with those of the weights that they use."""
    nodes = list(nodes)
    used = {name for node in nodes for name in node.input}
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items() if name in used]
    graph = helper.make_graph(nodes, model.graph.name, model.graph.input, model.graph.output, tensors)
    return helper.make_model(
        graph, opset_imports=model.opset_import, functions=model.functions, ir_version=model.ir_version
    )


def attribute(node: NodeProto, name: str, default: int) -> int:
    return next((int(item.i) for item in node.attribute if item.name == name), default)


def _fold_widening(model: onnx.ModelProto) -> onnx.ModelProto:
    weights, nodes = weights_of(model), []
    for node in model.graph.node:
        source = weights.get(node.input[0]) if node.input else None
        if source is not None and node.op_type == "Cast" and attribute(node, "to", 0) == TensorProto.FLOAT:
            weights[node.output[0]] = source.astype(np.float32)
        elif source is not None and node.op_type == "Transpose" and source.ndim == 2:
            weights[node.output[0]] = source.T
        else:
            nodes.append(node)
    return rebuilt(model, nodes, weights)


def _tensors(message: Message) -> Iterator[TensorProto]:
    """Tensors at any depth: attributes and subgraphs can name files too."""
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if isinstance(value, Message) else value:
                yield from _tensors(part)
