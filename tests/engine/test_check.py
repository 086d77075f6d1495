"""The check refuses engines that are wrong in ways that a mean over easy pictures would hide."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine.build import Builder
from cafcn_deploy.engine.check import Predictions, compare
from cafcn_deploy.engine.record import Engine, EngineRecord, checksums
from cafcn_deploy.engine.trial import write_engine

EDGE = open_bundle("edge")


def squares():
    masks = np.zeros((30, 32, 32), np.float32)
    masks[:, 4:28, 4:28] = 1
    return Predictions(masks, np.linspace(-8, 8, 30))


def test_one_ruined_picture_fails_though_the_mean_passes():
    found = squares()
    found.masks[7, 4:16] = 0
    (fault,) = compare(squares(), found).faults()
    assert "worst mask" in fault


def test_one_changed_verdict_fails_unless_fp32_was_in_doubt():
    for index, faults in ((15, 0), (20, 1)):
        found = squares()
        found.presence[index] = -0.1
        assert len(compare(squares(), found).faults()) == faults


@pytest.mark.parametrize("field", Predictions._fields)
def test_not_a_number_fails(field):
    found = squares()
    getattr(found, field)[3] = np.nan
    assert compare(squares(), found).faults()


def weaken_a_few_channels(graph):
    """One in sixteen of the last wide layer's."""
    weights = {tensor.name: tensor for tensor in graph.initializer}
    layers = [weights[node.input[1]] for node in graph.node if node.op_type == "Conv"]
    tensor = [layer for layer in layers if layer.dims[0] >= 96 and layer.dims[1] >= 96][-1]
    values = numpy_helper.to_array(tensor).copy()
    values[::16] = 0
    tensor.raw_data = values.tobytes()


def favour_presence(graph):
    """By one unit of log odds, which changes no mask."""
    (node,) = (node for node in graph.node if "presence" in node.output)
    node.output[0] = "exact"
    graph.initializer.append(numpy_helper.from_array(np.array(1, np.float32), "favour"))
    graph.node.append(helper.make_node("Add", ["exact", "favour"], ["presence"]))


@pytest.mark.parametrize(
    ("graph", "damage", "fault"),
    [("encoder", weaken_a_few_channels, "masks differ"), ("decoder", favour_presence, "presence scores")],
)
def test_a_slightly_damaged_graph_is_refused(graph, damage, fault, tmp_path):
    variant, folder = Variant("onnxruntime", "fp32"), tmp_path / "engine"
    folder.mkdir()
    write_engine(EDGE, variant, folder)
    model = onnx.load(folder / f"{graph}.onnx")
    damage(model.graph)
    onnx.save(model, folder / f"{graph}.onnx")
    engine = Engine(folder, EngineRecord(EDGE.digest, variant, "", checksums(folder)))
    assert fault in Builder(EDGE, tmp_path).check(engine).failure
