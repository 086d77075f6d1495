"""The graphs that TensorRT gets, and real builds of them with TensorRT-RTX, which needs no GPU for that."""

import json
import subprocess
import sys
from functools import cache

import msgspec
import numpy as np
import onnx
import pytest
from onnx import TensorProto

pytest.importorskip("tensorrt_rtx_bindings")

from cafcn_deploy.backends import runtime, why_unavailable
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cuda.qdq import qdq_faults
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine.calibration import run_graphs
from cafcn_deploy.engine.check import Predictions, compare
from cafcn_deploy.engine.lowering import lower
from cafcn_deploy.engine.probe import probe_groups
from cafcn_deploy.errors import BackendError, BundleError
from cafcn_deploy.graphs.equalising import along
from cafcn_deploy.graphs.fp16 import half_outputs
from cafcn_deploy.graphs.int8 import Ranges, to_int8
from cafcn_deploy.graphs.loading import load_graphs, rebuilt, weights_of
from cafcn_deploy.types import GRAPHS

RTX = "tensorrt-rtx"
EDGE = open_bundle("edge")


@cache
def edge_graphs(precision):
    return lower(EDGE, Variant(RTX, precision))


def build(bundle, precision, folder):
    variant = Variant(RTX, precision)
    graphs = edge_graphs(precision) if bundle is EDGE else lower(bundle, variant)
    runtime(RTX).build(graphs, variant, bundle, folder)
    assert all((folder / f"{name}.engine").stat().st_size > 1000 for name in GRAPHS)
    return graphs


@pytest.mark.parametrize(("precision", "stored"), [("fp32", "float32"), ("fp16", "float16"), ("int8", "int8")])
def test_builds_edge(precision, stored, tmp_path):
    encoder = build(EDGE, precision, tmp_path)["encoder"]
    weights = weights_of(encoder).values()
    assert sum(w.size for w in weights if w.dtype == stored) > 0.5 * sum(w.size for w in weights)
    # TensorRT can do nothing with uint8 but cast it.
    assert {node.op_type for node in encoder.graph.node if "pixels" in node.input} == {"Cast"}
    ports = json.loads((tmp_path / "ports.json").read_text())
    assert ports["encoder"]["inputs"]["pixels"] == {"shape": [-1, 256, 256, 3], "dtype": "uint8"}
    assert all(port["shape"][0] == 1 for port in ports["bank"]["outputs"].values())


def test_int8_layers_hand_int8_to_each_other():
    """TensorRT fuses a layer's Add, ReLU and quantiser into it, unless something else reads the floats between."""
    nodes = edge_graphs("int8")["encoder"].graph.node

    def ends_in_int8(tensor):
        readers = [node for node in nodes if tensor in node.input]
        return bool(readers) and all(
            node.op_type == "QuantizeLinear" or (node.op_type in ("Add", "Relu") and ends_in_int8(node.output[0]))
            for node in readers
        )

    layers = [ends_in_int8(node.output[0]) for node in nodes if node.op_type == "Conv"]
    assert sum(layers) >= 0.85 * len(layers)  # the rest feed the graph's outputs, a norm or a resize


def test_fp16_features_reach_the_decoder_as_they_are():
    graphs = lower(EDGE, Variant(RTX, "fp16"))
    half = half_outputs(graphs["encoder"])
    assert half and all(name.startswith("features_") for name in half)
    inputs = {port.name: port.type.tensor_type.elem_type for port in graphs["decoder"].graph.input}
    assert {name for name, kind in inputs.items() if kind == TensorProto.FLOAT16} == set(half)


def test_a_build_that_stops_keeps_its_finished_graphs(tmp_path, caplog):
    variant = Variant(RTX, "fp32")
    bank = lower(EDGE, variant)["bank"]
    broken = onnx.ModelProto.FromString(bank.SerializeToString())
    broken.graph.node[0].op_type = "Unheard"
    with pytest.raises(BackendError, match=r"cannot read the graph.*Unheard"):
        runtime(RTX).build({"bank": bank, "decoder": broken}, variant, EDGE, tmp_path)
    with caplog.at_level("INFO"):
        for _ in range(2):
            runtime(RTX).build({"bank": bank}, variant, EDGE, tmp_path)
    assert [message.split(": ")[1] for message in caplog.messages[-2:]] == ["reusing the bank", "building the bank"]


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_builds_the_matcher(precision, tmp_path):
    build(EDGE.matcher, precision, tmp_path)
    ports = json.loads((tmp_path / "ports.json").read_text())
    assert set(ports["bank"]["inputs"]) == {"cells", "prior", "hints"}


def test_builds_large(tmp_path):
    try:
        build(open_bundle("large"), "fp16", tmp_path)
    except BundleError as error:
        if "cannot download" not in str(error):
            raise
        pytest.skip(str(error))


def test_refuses_the_unsigned_graph_that_it_would_build_wrongly(tmp_path):
    ranges = msgspec.json.decode(EDGE.read("ranges.json"), type=Ranges)
    graphs = {"encoder": to_int8(load_graphs(EDGE)["encoder"], ranges["encoder"], for_cpu=True)}
    assert qdq_faults(graphs["encoder"])
    with pytest.raises(BackendError, match=r"INT8 rules.*zero point"):
        runtime(RTX).build(graphs, Variant(RTX, "int8"), EDGE, tmp_path)


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_its_graphs_pass_the_check_on_a_cpu(precision):
    """TensorRT's INT8 weights use their whole range, so they run here as floats, where no sum saturates."""

    def predictions(graphs):
        outputs = list(run_graphs(graphs, EDGE.manifest, *probe_groups(EDGE.manifest.input_size)))
        return Predictions(*(np.concatenate([one[name] for one in outputs]) for name in ("mask", "presence")))

    def with_float_weights(model):
        weights, nodes = weights_of(model), []
        for node in model.graph.node:
            if node.op_type == "DequantizeLinear" and node.input[0] in weights:
                steps, scales = weights[node.input[0]], weights[node.input[1]]
                weights[node.output[0]] = steps * along(scales, node.attribute[0].i, steps.ndim)
            else:
                nodes.append(node)
        return rebuilt(model, nodes, weights)

    graphs = {name: with_float_weights(model) for name, model in edge_graphs(precision).items()}
    assert not compare(predictions(load_graphs(EDGE)), predictions(graphs)).faults()


@pytest.mark.parametrize(("part", "precision"), [(0, "fp32"), (0, "fp16"), (1, "fp16"), (1, "int8")])
def test_the_plugin_gets_the_types_that_it_takes(part, precision):
    decoder = lower(EDGE.parts[part], Variant(RTX, precision, "plugin"))["decoder"]
    onnx.checker.check_model(decoder)
    assert not decoder.functions and not qdq_faults(decoder)
    nodes = [node for node in decoder.graph.node if node.op_type == "CoAttention"]
    narrow = TensorProto.FLOAT16 if precision == "fp16" else TensorProto.FLOAT
    # Types are not inferred through a plugin, so each one's output is declared.
    decoder.graph.value_info.extend(onnx.helper.make_tensor_value_info(n.output[0], narrow, None) for n in nodes)
    graph = onnx.shape_inference.infer_shapes(decoder).graph
    types = {value.name: value.type.tensor_type.elem_type for value in (*graph.input, *graph.value_info)}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    assert len(nodes) == (5 if part else 1)
    for node in nodes:
        assert {item.name: item.s for item in node.attribute} == {"plugin_version": b"1", "plugin_namespace": b"cafcn"}
        assert [types[name] for name in node.input] == [narrow] * 3 + [TensorProto.FLOAT] * 2


def test_the_parser_finds_the_plugin_for_the_node(tmp_path):
    """TensorRT-RTX goes as far as making the plugin, and then ends the process."""
    pytest.importorskip("cuda.bindings")
    (tmp_path / "decoder.onnx").write_bytes(lower(EDGE, Variant(RTX, "fp16", "plugin"))["decoder"].SerializeToString())
    script = """
import os, tensorrt_rtx_bindings as trt
from cafcn_kernels.plugin import register
type(register(trt)).create_plugin = lambda *_: os._exit(42)
logger = trt.Logger()
builder = trt.Builder(logger)
network = builder.create_network(0)
trt.OnnxParser(network, logger).parse_from_file("decoder.onnx")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.returncode == 42, done.stdout + done.stderr


def test_a_damaged_timing_cache_is_never_handed_over(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFCN_CACHE", str(tmp_path))
    library = runtime(RTX)._LIBRARY
    library.remember("timings", b"measured")
    assert library.recall("timings") == b"measured"
    (path,) = (tmp_path / "tensorrt").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert library.recall("timings") == b""


@pytest.mark.skipif(not why_unavailable(RTX), reason="needs a machine where it cannot run")
def test_loading_without_a_driver_is_an_error_and_no_crash(tmp_path):
    with pytest.raises(BackendError, match="cannot run here"):
        runtime(RTX).load(tmp_path, Variant(RTX, "fp16"), EDGE, 1)
