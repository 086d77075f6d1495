"""Runs the FP32 graphs over real pictures, to find the range of each tensor that INT8 will hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import onnx

from cafcn_deploy.backends.base import pad_bank, reference_weights
from cafcn_deploy.backends.cpu.onnxruntime import open_session, run_session
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.graphs.int8 import Range, Ranges, quantised_inputs
from cafcn_deploy.graphs.loading import HEAVY_GRAPHS, Graphs, inline_attention
from cafcn_deploy.types import Array, Graph, Pixels


def run_graphs(graphs: Graphs, manifest: Manifest, group: Pixels) -> Iterator[dict[str, Array]]:
    """Decode each picture against its group, and yield the encoder's and the decoder's outputs for it."""
    return _Reference(graphs, manifest).run(group)


def measure_ranges(graphs: Graphs, manifest: Manifest, groups: Sequence[Pixels]) -> Ranges:
    axes = {name: quantised_inputs(graphs[name]) for name in HEAVY_GRAPHS}
    watched = graphs | {name: _exposing(graphs[name], name, list(axes[name])) for name in HEAVY_GRAPHS}
    reference = _Reference(watched, manifest)
    peaks: dict[tuple[Graph, str], list[Array]] = defaultdict(list)
    signed = set()
    for group in groups:
        for values in reference.run(group):
            for name, tensors in axes.items():
                for tensor, axis in tensors.items():
                    value = np.moveaxis(values[f"{name}:{tensor}"], axis, 0)
                    peaks[name, tensor].append(np.abs(value).reshape(len(value), -1).max(1))
                    if value.min() < 0:
                        signed.add((name, tensor))
    ranges: Ranges = {name: {} for name in axes}
    for (name, tensor), rows in peaks.items():
        # One odd picture must not coarsen every step.
        channels = [float(f"{peak:.3g}") for peak in np.quantile(rows, 0.97, axis=0)]
        ranges[name][tensor] = Range(signed=(name, tensor) in signed, peaks=channels)
    return ranges


class _Reference:
    def __init__(self, graphs: Graphs, manifest: Manifest) -> None:
        self.manifest = manifest
        self.sessions = {
            name: open_session(inline_attention(model).SerializeToString(), threads=0) for name, model in graphs.items()
        }

    def run(self, group: Pixels) -> Iterator[dict[str, Array]]:
        group = group[: self.manifest.bank_capacity]
        encoded = [run_session(self.sessions["encoder"], {"pixels": pixels[None]}) for pixels in group]
        padded = pad_bank([values["summary"][0] for values in encoded], self.manifest)
        bank = run_session(self.sessions["bank"], padded)
        for slot, values in enumerate(encoded):
            weights = reference_weights(len(group), [slot], self.manifest)
            yield values | run_session(self.sessions["decoder"], values | bank | {"weights": weights})


def _exposing(model: onnx.ModelProto, prefix: str, tensors: list[str]) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    for tensor in tensors:
        copy.graph.node.append(onnx.helper.make_node("Identity", [tensor], [f"{prefix}:{tensor}"]))
        copy.graph.output.append(onnx.helper.make_tensor_value_info(f"{prefix}:{tensor}", onnx.TensorProto.FLOAT, None))
    return copy
