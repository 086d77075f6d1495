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
from cafcn_deploy.engine.probe import training_groups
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
    peaks = _Peaks(graphs)
    for values in run_graphs(_exposing_inputs(graphs), manifest, *groups):
        peaks.add(values)
    return peaks.ranges()


def measure_probe(graphs: Graphs, manifest: Manifest) -> tuple[Ranges, dict[Graph, Moments]]:
    """On the probe's collages: the ranges, and how each INT8 layer's inputs vary together, which guides rounding."""
    layers = []
    for name in HEAVY_GRAPHS:
        shapes = {tensor.name: tuple(tensor.dims) for tensor in graphs[name].graph.initializer}
        fitted = [node for node in quantised_layers(graphs[name]) if can_fit(node, shapes[node.input[1]])]
        layers += [(name, node, shapes[node.input[1]]) for node in fitted]
    peaks = _Peaks(graphs)
    moments: dict[Graph, Moments] = {name: {} for name in HEAVY_GRAPHS}
    for values in run_graphs(_exposing_inputs(graphs), manifest, *training_groups(manifest.input_size)):
        peaks.add(values)
        for name, node, shape in layers:
            own = input_moments(node, shape, values[f"{name}:{node.input[0]}"])
            own += moments[name].get(node.output[0], 0)
            moments[name][node.output[0]] = own
    return peaks.ranges(), moments


def general_ranges(bundle: Bundle, probed: Ranges) -> Ranges:
    """The bundle's ranges, widened to the probe's: its training pictures may have been few, or all alike."""
    stored = msgspec.json.decode(bundle.read(RANGES), type=Ranges)
    return {
        name: {tensor: _widened(own, stored[name][tensor]) for tensor, own in tensors.items()}
        for name, tensors in probed.items()
    }


def calibrate(bundle: Bundle, groups: Sequence[Pixels]) -> Ranges:
    """Ranges from a user's photos. A few photos leave many channels asleep, so the general ranges fill those in."""
    graphs, manifest = load_graphs(bundle), bundle.manifest
    ranges = measure_ranges(graphs, manifest, groups)
    probed = measure_ranges(graphs, manifest, training_groups(manifest.input_size))
    for name, tensors in general_ranges(bundle, probed).items():
        for tensor, general in tensors.items():
            own = ranges[name][tensor]
            # They shrink only for a tensor that stays far below its usual level.
            share = min(1, _USUAL_SPREAD * sum(own.peaks) / max(sum(general.peaks), 1e-6))
            ranges[name][tensor] = _widened(own, general, share)
    return ranges


def _widened(own: Range, other: Range, share: float = 1) -> Range:
    return Range(own.signed or other.signed, np.maximum(own.peaks, share * np.array(other.peaks)).tolist())


class _Peaks:
    """Collects each picture's peak in each channel that an INT8 layer reads."""

    def __init__(self, graphs: Graphs) -> None:
        self._axes = {name: quantised_inputs(graphs[name]) for name in HEAVY_GRAPHS}
        self._rows: dict[tuple[Graph, str], list[Array]] = defaultdict(list)
        self._signed: set[tuple[Graph, str]] = set()

    def add(self, values: dict[str, Array]) -> None:
        for name, tensors in self._axes.items():
            for tensor, axis in tensors.items():
                value = np.moveaxis(values[f"{name}:{tensor}"], axis, 0)
                self._rows[name, tensor].append(np.abs(value).reshape(len(value), -1).max(1))
                if value.min() < 0:
                    self._signed.add((name, tensor))

    def ranges(self) -> Ranges:
        ranges: Ranges = {name: {} for name in self._axes}
        for (name, tensor), rows in self._rows.items():
            # One odd picture must not coarsen every step.
            channels = [float(f"{peak:.3g}") for peak in np.quantile(rows, 0.97, axis=0)]
            ranges[name][tensor] = Range(signed=(name, tensor) in self._signed, peaks=channels)
        return ranges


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
