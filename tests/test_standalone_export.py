import os

import numpy as np
import onnx
import onnxruntime

from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.graphs.loading import load_graphs


def test_each_copied_graph_runs_alone_and_gives_the_bundles_outputs(cli, tmp_path):
    out = tmp_path / "copy"
    assert "torch" not in cli("export", "edge", "--out", out, env=_with_import_times()).stderr.split()
    cli("export", "edge", "--out", out)
    shipped, rng = open_bundle("edge"), np.random.default_rng(0)
    assert open_bundle(out).matcher
    for part in (shipped, shipped.matcher):
        for name, original in load_graphs(part).items():
            data = (out / f"{part.prefix}{name}.onnx").read_bytes()
            assert {node.domain for node in onnx.load_from_string(data).graph.node} == {""}
            copy = onnxruntime.InferenceSession(data)
            inputs = {one.name: _sample(one, rng) for one in copy.get_inputs()}
            expected = onnxruntime.InferenceSession(original.SerializeToString()).run(None, inputs)
            for got, wanted in zip(copy.run(None, inputs), expected, strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-4)
    (out / "notes.txt").touch()
    assert "not a bundle's" in cli("export", "edge", "--out", out, status=2).stderr


def _with_import_times():
    return os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}


def _sample(tensor, rng):
    values = rng.random([length if isinstance(length, int) else 1 for length in tensor.shape], np.float32)
    return (255 * values).astype(np.uint8) if "uint8" in tensor.type else values
