"""A network's three graphs, as modules with flat inputs and as simplified ONNX."""

import logging
import warnings
from collections.abc import Sequence
from typing import Any

import onnx
import onnxsim
import torch
from torch import Tensor, nn

from cafcn_deploy.backends.base import pad_bank
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.graphs.loading import COATTENTION
from cafcn_deploy.types import Graph
from cafcn_training.models.network import Graphs, Tensors

_OPSET = 18  # the oldest that the exporter writes, and within what TensorRT 10.3 reads
# These would write operators that only ONNX Runtime has, or merge weights that are stored one by one.
_SKIPPED_PASSES = [
    "fuse_attention",
    "fuse_matmul_add_bias_into_gemm",
    "fuse_matmul_add_bias_into_gemm_batched",
    "fuse_qkv",
]


class _Graph(nn.Module):
    def __init__(self, network: Graphs) -> None:
        super().__init__()
        self.network = network
        self.eval()


class Encoder(_Graph):
    def forward(self, pixels: Tensor) -> Tensors:
        summary, features = self.network.encode(pixels)
        return summary, *features


class Bank(_Graph):
    def forward(self, *inputs: Tensor) -> Tensors:
        return self.network.make_bank(*inputs)


class Decoder(_Graph):
    def __init__(self, network: Graphs, feature_count: int) -> None:
        super().__init__(network)
        self.feature_count = feature_count

    def forward(self, *inputs: Tensor) -> Tensors:
        decoded = self.network.decode(inputs[: self.feature_count], inputs[self.feature_count : -1], inputs[-1])
        return decoded.logits.sigmoid()[:, 0], decoded.presence, decoded.attention[:, 0]


@torch.no_grad()
def trace(network: Graphs, manifest: Manifest, pixels: Tensor) -> dict[Graph, onnx.ModelProto]:
    pixels = pixels[:3]  # a batch of 1 would be frozen into the graphs
    summary, *features = Encoder(network)(pixels)
    capacity = manifest.bank_capacity
    bank_inputs = {name: torch.from_numpy(value) for name, value in pad_bank(list(summary.numpy()), manifest).items()}
    bank = _numbered("bank", Bank(network)(*bank_inputs.values()))
    named = _numbered("features", features)
    decoder_inputs = named | bank | {"weights": torch.ones(3, capacity)}
    return {
        "encoder": _to_onnx(Encoder(network), {"pixels": pixels}, ["summary", *named], shared=()),
        "bank": _to_onnx(Bank(network), bank_inputs, list(bank), shared=list(bank_inputs)),
        "decoder": _to_onnx(
            Decoder(network, len(features)), decoder_inputs, ["mask", "presence", "attention"], shared=list(bank)
        ),
    }


def _numbered(prefix: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}_{index}": tensor.contiguous() for index, tensor in enumerate(tensors)}


def _to_onnx(module: _Graph, inputs: dict[str, Tensor], outputs: list[str], shared: Sequence[str]) -> onnx.ModelProto:
    batch = torch.export.Dim("batch", max=1024)
    shapes = tuple(None if name in shared else {0: batch} for name in inputs)
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's own deprecations
        program = torch.onnx.export(
            module,
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            dynamic_shapes=shapes if isinstance(module, Encoder) else (shapes,),
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    model: onnx.ModelProto = onnxsim.simplify(program.model_proto, skipped_optimizers=_SKIPPED_PASSES)[0]
    if any(node.op_type == COATTENTION.name for node in model.graph.node):
        model.functions.append(COATTENTION)
    graph = model.graph
    parts: list[Any] = [model, graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer]
    for part in parts:
        del part.metadata_props[:]  # stack traces, with the paths of the machine that exported
        part.ClearField("doc_string")
    return model
