"""Each of TensorRT's Q/DQ rules, broken in an otherwise good graph."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from cafcn_deploy.backends.cuda.qdq import qdq_faults

GOOD = {
    "step": np.float32(0.1),
    "other_step": np.float32(0.2),
    "zero": np.int8(0),
    "weights": np.ones((4, 4, 1, 1), np.int8),
    "steps": np.full(4, 0.1, np.float32),
    "zeros": np.zeros(4, np.int8),
    "floats": np.ones((4, 4, 1, 1), np.float32),
}


def node(kind, inputs, output, **attributes):
    kind = {"Q": "QuantizeLinear", "DQ": "DequantizeLinear"}.get(kind, kind)
    return helper.make_node(kind, inputs.split(), [output], **attributes)


def faults(*replacements, **values):
    nodes = [
        node("Q", "x step zero", "q"),
        node("DQ", "q step zero", "dq"),
        node("DQ", "weights steps zeros", "w", axis=0),
        node("Conv", "dq w", "y"),
    ]
    nodes = {one.output[0]: one for one in [*nodes, *replacements]}.values()
    tensors = [numpy_helper.from_array(np.asarray(value), name) for name, value in (GOOD | values).items()]
    return "\n".join(qdq_faults(helper.make_model(helper.make_graph(nodes, "", [], [], tensors))))


def test_good_graphs_pass():
    assert not faults()
    assert not faults(node("DQ", "weights steps zeros", "w", axis=1), node("ConvTranspose", "dq w", "y"))


@pytest.mark.parametrize(
    ("nodes", "values", "fault"),
    [
        ([], {"zero": np.int8(3)}, "zero point"),
        ([], {"zero": np.uint8(0)}, "zero point"),
        ([node("Q", "x step", "q")], {}, "zero point"),
        ([], {"step": np.float32(0)}, "positive constant"),
        ([], {"steps": np.float32([1, 1, np.nan, 1])}, "positive constant"),
        ([node("Q", "x computed zero", "q")], {}, "positive constant"),
        ([], {"step": GOOD["steps"], "zero": GOOD["zeros"]}, "scaled by channel"),
        ([node("DQ", "q other_step zero", "dq")], {}, "not its quantiser's"),
        ([node("ConvTranspose", "dq w", "y")], {}, "along axis 0"),
        ([], {"weights": np.ones((4, 4, 1, 1), np.int32)}, "nor INT8 weights"),
        ([node("DQ", "zeros step zero", "b"), node("Conv", "dq w b", "y")], {}, "bias"),
        ([node("Conv", "x w", "y")], {}, "floating-point input"),
        ([node("Conv", "dq floats", "y")], {}, "floating-point weights"),
        ([node("Q", "dq other_step zero", "again")], {}, "straight back"),
        ([node("Q", "x other_step zero", "twin")], {}, "second time"),
    ],
)
def test_names_the_rule(nodes, values, fault):
    assert fault in faults(*nodes, **values)
