"""INT8's rewrites on small graphs, and its sums on a CPU without VNNI, whichever CPU runs the tests."""

import os
import platform
import shutil
import subprocess
import sys

import numpy as np
import onnx.parser
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator

from cafcn_deploy.graphs.equalising import Equaliser
from cafcn_deploy.graphs.int8 import Range, to_int8
from cafcn_deploy.graphs.loading import rebuilt, weights_of
from cafcn_deploy.graphs.rounding import input_moments

x86_only = pytest.mark.skipif(platform.machine() != "x86_64", reason="it is about x86")


def graph(signature, body, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 19]> g {signature} {{ {body} }}')
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value, np.float32), name))
    return model


def run(model, x):
    return ReferenceEvaluator(model).run(None, {"x": x})[0]


@pytest.mark.parametrize("seed", range(3))
def test_evening_out_a_residual_stream_changes_no_result(seed):
    rng = np.random.default_rng(seed)
    model = graph(
        "(float[1,8,5,5] x) => (float[1,8,5,5] y)",
        "a = Conv (x, u, bias) b = Conv <group = 8, pads = [1, 1, 1, 1]> (a, d) r = Relu (b) c = Conv (r, v)"
        " s = Add (a, c) y = Conv (s, w)",
        **{name: rng.normal(size=(8, 8, 1, 1)) for name in "uvw"},
        d=rng.normal(size=(8, 1, 3, 3)),
        bias=rng.normal(size=8),
    )
    weights, nodes = weights_of(model), list(model.graph.node)
    peaks = {name: rng.lognormal(0, 2, 8).astype(np.float32) for name in "ars"}
    equaliser = Equaliser(nodes, {"y"}, weights)
    assert set(equaliser.equalise("a", peaks)) == {"a", "c", "s"} and set(equaliser.equalise("r", peaks)) == {"b", "r"}
    assert not equaliser.equalise("y", {"y": peaks["a"]})
    x = rng.normal(size=(1, 8, 5, 5)).astype(np.float32)
    np.testing.assert_allclose(run(rebuilt(model, nodes, weights), x), run(model, x), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Conv <pads = [1, 1, 1, 1], strides = [2, 2]> (x, w)", (16, 64, 3, 3)),
        ("y = Conv <pads = [1, 1, 1, 1], group = 64> (x, w)", (64, 1, 3, 3)),
        ("y = MatMul (x, w)", (64, 16)),
    ],
)
def test_fitted_rounding_beats_the_nearest_step_on_unseen_inputs(body, shape):
    rng = np.random.default_rng(0)
    model = graph("(float[1,64,N,M] x) => (float[1,C,H,W] y)", body, w=rng.normal(size=shape))
    extent = (1, 64, 4, 64)

    def picture():
        """Alike from place to place and from channel to channel, in whole steps, so only the weights are rounded."""
        return (rng.integers(100, 200) + rng.integers(0, 8, extent)).astype(np.float32)

    # With its headroom, a step is 1.
    ranges = {"x": Range(signed=False, peaks=[255 / 1.3] * 64)}
    moments = {"y": sum(input_moments(model.graph.node[0], shape, picture()) for _ in range(8))}
    x = picture()
    nearest, fitted = (np.std(run(to_int8(model, ranges, True, given), x) - run(model, x)) for given in (None, moments))
    assert fitted < 0.7 * nearest


@x86_only
@pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="needs qemu-user")
def test_no_sum_saturates_on_a_cpu_with_only_avx2(tmp_path):
    """The largest inputs times the largest weights. TensorRT's full-range weights show that this CPU does saturate."""
    model = graph("(float[1,32,4,4] x) => (float[1,32,4,4] y)", "y = Conv (x, w)", w=np.ones((32, 32, 1, 1)))
    for for_cpu in (True, False):
        onnx.save(to_int8(model, {"x": Range(signed=True, peaks=[1.0] * 32)}, for_cpu), tmp_path / f"{for_cpu}.onnx")
    script = """
import numpy as np
from cafcn_deploy.backends.cpu.openvino import openvino
for name in ("True", "False"):
    compiled = openvino.Core().compile_model(name + ".onnx", "CPU", {"INFERENCE_NUM_THREADS": 1})
    print(compiled(np.ones((1, 32, 4, 4), np.float32))[0].mean())
"""
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300, check=True)
    ours, full_range = map(float, done.stdout.split())
    assert ours == pytest.approx(32, rel=0.01) and full_range < 30


@x86_only
def test_edge_passes_with_openvino_held_to_avx2(cli, tmp_path):
    from cafcn_deploy.backends.cpu.host import processor

    if "vnni" not in processor():
        pytest.skip("every other INT8 test already takes this path here")
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "CAFCN_CACHE": str(tmp_path)}
    done = cli("build-engine", "--backend", "openvino", "--precision", "int8", env=environment)
    assert "Chose openvino int8" in done.stdout
