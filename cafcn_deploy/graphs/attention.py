"""Hands a graph's co-attention nodes to the TensorRT plugin."""

import onnx

from cafcn_deploy.bundle import Bundle
from cafcn_deploy.graphs.loading import COATTENTION, load_graphs


def has_attention(bundle: Bundle) -> bool:
    graphs = load_graphs(bundle).values()
    return any(node.op_type == COATTENTION.name for model in graphs for node in model.graph.node)


def with_plugin(model: onnx.ModelProto) -> onnx.ModelProto:
    from cafcn_kernels.plugin import NAMESPACE, OP_TYPE, VERSION

    fused = onnx.ModelProto()
    fused.CopyFrom(model)
    del fused.functions[:]  # the parser would prefer the operator's plain definition
    for node in fused.graph.node:
        if node.op_type == COATTENTION.name:
            node.op_type = OP_TYPE
            # Before 10.10, the parser ignores a node's domain.
            for name, value in {"plugin_version": VERSION, "plugin_namespace": NAMESPACE}.items():
                node.attribute.append(onnx.helper.make_attribute(name, value))
    return fused
