import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cpu.onnxruntime import open_session, run_session
from cafcn_deploy.backends.cpu.openvino import open_graph, openvino
from cafcn_deploy.graphs.fp16 import to_fp16
from cafcn_deploy.graphs.int8 import Range, to_int8
from cafcn_deploy.graphs.rewrites import rewrite_exactly

REWRITTEN = {
    "deconvolution": ("ConvTranspose", (8, 6, 4, 4), (7, 5), {"strides": [2, 2], "pads": [1] * 4}),
    "to one channel": ("ConvTranspose", (8, 1, 16, 16), (4, 4), {"strides": [8, 8], "pads": [4] * 4}),
    "uneven crop": ("ConvTranspose", (8, 6, 4, 4), (3, 3), {"strides": [2, 2], "pads": [0, 1, 2, 0]}),
    "7×7 on 7×7": ("Conv", (6, 8, 7, 7), (7, 7), {"pads": [3] * 4}),
    "7×7 on 4×9": ("Conv", (6, 8, 7, 7), (4, 9), {"pads": [3] * 4}),
}
LEFT_ALONE = {
    "large map": ("Conv", (6, 8, 7, 7), (14, 14), {"pads": [3] * 4}),
    "depthwise": ("Conv", (8, 1, 7, 7), (7, 7), {"pads": [3] * 4, "group": 8}),
    "strided": ("Conv", (6, 8, 7, 7), (7, 7), {"pads": [3] * 4, "strides": [2, 2]}),
    "odd deconvolution": ("ConvTranspose", (8, 6, 3, 3), (4, 4), {"strides": [2, 2]}),
    "padded output": ("ConvTranspose", (8, 6, 4, 4), (4, 4), {"strides": [2, 2], "output_padding": [1, 1]}),
}


def one_layer(operator, kernel, extent, attributes):
    rng = np.random.default_rng(0)
    weights = {"w": rng.normal(0, 0.1, kernel), "b": rng.normal(0, 1, kernel[operator == "ConvTranspose"])}
    graph = helper.make_graph(
        [helper.make_node(operator, ["x", "w", "b"], ["y"], **attributes)],
        "layer",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 8, *extent])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None] * 4)],
        [numpy_helper.from_array(value.astype(np.float32), name) for name, value in weights.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)
    return model, {"x": rng.random((2, 8, *extent), np.float32)}


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("case", REWRITTEN)
def test_a_rewritten_layer_gives_the_same_values(case, precision):
    model, inputs = one_layer(*REWRITTEN[case])
    if precision == "fp16":
        model = to_fp16(model)
    elif precision == "int8":
        model = to_int8(model, {"x": Range(signed=False, peaks=[1.0] * 8)}, for_cpu=True)
    rewritten = rewrite_exactly(model, Variant("onnxruntime", precision))
    onnx.checker.check_model(rewritten, full_check=True)
    assert "Slice" in {node.op_type for node in rewritten.graph.node}
    expected = run_session(open_session(model.SerializeToString(), 1), inputs)["y"]
    tolerance = 2e-2 if precision == "fp16" else 1e-5
    np.testing.assert_allclose(ReferenceEvaluator(rewritten).run(None, inputs)[0], expected, atol=tolerance)


@pytest.mark.parametrize("case", LEFT_ALONE)
def test_other_layers_are_left_alone(case):
    model, _ = one_layer(*LEFT_ALONE[case])
    assert rewrite_exactly(model, Variant("openvino", "fp32")) is model


def test_a_gpu_keeps_its_large_layers():
    model, _ = one_layer(*REWRITTEN["7×7 on 7×7"])
    assert rewrite_exactly(model, Variant("tensorrt", "fp32")) is model


@pytest.mark.parametrize("case", ["7×7 on 7×7", "deconvolution"])
def test_openvino_agrees_on_a_signed_concatenation(case):
    model, inputs = one_layer(*REWRITTEN[case])
    model.graph.node[0].input[0] = "joined"
    halves = [
        helper.make_node("Split", ["x"], ["a", "b"], axis=1, num_outputs=2),
        helper.make_node("Neg", ["b"], ["c"]),
    ]
    for node in reversed([*halves, helper.make_node("Concat", ["a", "c"], ["joined"], axis=1)]):
        model.graph.node.insert(0, node)
    model = to_int8(model, {"joined": Range(signed=True, peaks=[1.0] * 8)}, for_cpu=True)
    rewritten = openvino.Core().read_model(rewrite_exactly(model, Variant("openvino", "int8")).SerializeToString())
    found = openvino.Core().compile_model(rewritten, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(inputs)[0]
    assert np.abs(found - ReferenceEvaluator(model).run(None, inputs)[0]).mean() < 0.01


def test_pixels_are_rounded_the_same_before_they_are_turned():
    model, _ = one_layer("Conv", (32, 3, 3, 3), (6, 6), {"pads": [1] * 4})
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("pixels", TensorProto.UINT8, ["batch", 6, 6, 3]))
    model.graph.initializer.append(numpy_helper.from_array(np.float32([124, 116, 104]).reshape(1, 3, 1, 1), "mean"))
    model.graph.node.insert(0, helper.make_node("Sub", ["turned", "mean"], ["x"]))
    model.graph.node.insert(0, helper.make_node("Transpose", ["wide"], ["turned"], perm=[0, 3, 1, 2]))
    model.graph.node.insert(0, helper.make_node("Cast", ["pixels"], ["wide"], to=TensorProto.FLOAT))
    model = to_int8(model, {"x": Range(signed=True, peaks=[150.0] * 3)}, for_cpu=True)
    rewritten = rewrite_exactly(model, Variant("openvino", "int8"))
    assert rewritten.graph.node[0].op_type == "Reshape"
    inputs = {"pixels": np.random.default_rng(0).integers(0, 256, (2, 6, 6, 3), np.uint8)}
    assert np.array_equal(*(ReferenceEvaluator(one).run(None, inputs)[0] for one in (model, rewritten)))


@pytest.mark.parametrize("signed", [False, True])
def test_a_linear_layer_over_tokens_is_the_same_as_a_convolution(signed):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 19]> g (float[N,5,32] x) => (float[N,5,24] y) { y = MatMul (x, w) }'
    )
    model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.1, (32, 24)).astype(np.float32), "w"))
    model = to_int8(model, {"x": Range(signed, peaks=[1.0] * 32)}, for_cpu=True)
    rewritten = rewrite_exactly(model, Variant("openvino", "int8"))
    assert {node.op_type for node in rewritten.graph.node} & {"Conv", "MatMul"} == {"Conv"}
    inputs = {"x": rng.uniform(-float(signed), 1, (1, 5, 32)).astype(np.float32)}
    expected = ReferenceEvaluator(model).run(None, inputs)[0]
    np.testing.assert_allclose(ReferenceEvaluator(rewritten).run(None, inputs)[0], expected, atol=1e-5)
    np.testing.assert_allclose(open_graph(rewritten)(inputs)["y"], expected, atol=0.01)
