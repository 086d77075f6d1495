"""Runs the FP32 graphs over real pictures, and measures the tensors that INT8 will hold."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
import onnx

from cafcn_deploy.backends.base import pad_bank, reference_weights
from cafcn_deploy.backends.cpu.openvino import open_graph
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.bundle.manifest import RANGES, Manifest
from cafcn_deploy.graphs.int8 import Moments, Range, Ranges, quantised_inputs, quantised_layers
from cafcn_deploy.graphs.loading import HEAVY_GRAPHS, Graphs, inline_attention, load_graphs
from cafcn_deploy.graphs.rounding import can_fit, input_moments
from cafcn_deploy.types import Array, Graph, Pixels

_USUAL_SPREAD = 2  # between the peaks of one ordinary scene and of many


def run_graphs(graphs: Graphs, manifest: Manifest, *groups: Pixels) -> Iterator[dict[str, Array]]:
    """Decode each picture against its group in FP32, and yield the encoder's and the decoder's outputs for it."""
    run = {name: open_graph(inline_attention(model)) for name, model in graphs.items()}
    for group in groups:
        encoded = [run["encoder"]({"pixels": pixels[None]}) for pixels in group[: manifest.bank_capacity]]
        bank = run["bank"](pad_bank([values["summary"][0] for values in encoded], manifest))
        for slot, values in enumerate(encoded):
            weights = reference_weights(len(encoded), [slot], manifest)
            yield values | run["decoder"](values | bank | {"weights": weights})


def measure_ranges(graphs: Graphs, manifest: Manifest, groups: Sequence[Pixels]) -> Ranges:
    """The peak of each channel that an INT8 layer reads."""
    axes = {name: quantised_inputs(graphs[name]) for name in HEAVY_GRAPHS}
    peaks: dict[tuple[Graph, str], list[Array]] = defaultdict(list)
    signed = set()
    for values in run_graphs(_exposing_inputs(graphs), manifest, *groups):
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


def calibrate(bundle: Bundle, groups: Sequence[Pixels]) -> Ranges:
    """Ranges from a user's photos. A few photos leave many channels asleep, so the bundle's ranges fill those in."""
    ranges = measure_ranges(load_graphs(bundle), bundle.manifest, groups)
    for name, tensors in msgspec.json.decode(bundle.read(RANGES), type=Ranges).items():
        for tensor, general in tensors.items():
            own = ranges[name][tensor]
            # They shrink only with a tensor whose loudest channel stays far below its usual peak.
            share = min(1, _USUAL_SPREAD * max(own.peaks) / max(*general.peaks, 1e-6))
            peaks = np.maximum(own.peaks, share * np.array(general.peaks))
            ranges[name][tensor] = Range(own.signed or general.signed, peaks.tolist())
    return ranges


def measure_moments(graphs: Graphs, manifest: Manifest, groups: Sequence[Pixels]) -> dict[Graph, Moments]:
    """How the inputs of each INT8 layer vary together, which guides the rounding of its weights."""
    layers = []
    for name in HEAVY_GRAPHS:
        shapes = {tensor.name: tuple(tensor.dims) for tensor in graphs[name].graph.initializer}
        fitted = [node for node in quantised_layers(graphs[name]) if can_fit(node, shapes[node.input[1]])]
        layers += [(name, node, shapes[node.input[1]]) for node in fitted]
    moments: dict[Graph, Moments] = {name: {} for name in HEAVY_GRAPHS}
    for values in run_graphs(_exposing_inputs(graphs), manifest, *groups):
        for name, node, shape in layers:
            own = input_moments(node, shape, values[f"{name}:{node.input[0]}"])
            own += moments[name].get(node.output[0], 0)
            moments[name][node.output[0]] = own
    return moments


def _exposing_inputs(graphs: Graphs) -> Graphs:
    """The graphs, with each INT8 layer's input as an output called `<graph>:<tensor>`."""
    exposed = dict(graphs)
    for name in HEAVY_GRAPHS:
        exposed[name] = copy = onnx.ModelProto()
        copy.CopyFrom(graphs[name])
        for tensor in quantised_inputs(copy):
            copy.graph.node.append(onnx.helper.make_node("Identity", [tensor], [f"{name}:{tensor}"]))
            copy.graph.output.append(
                onnx.helper.make_tensor_value_info(f"{name}:{tensor}", onnx.TensorProto.FLOAT, None)
            )
    return exposed
