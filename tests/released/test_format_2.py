"""The bundle in format-2/ was written by commit a2f442f. It has a voter and a matcher, which format 1 lacks."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from cafcn_deploy import Predictor, Reference
from cafcn_training import runs
from cafcn_training.train.loop import train

STORED = Path(__file__).parent / "format-2"


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch"])
def test_both_heads_give_their_masks(cups, backend):
    cup = Reference(cups / "4-rocket.jpg", box=(35, 80, 170, 140))
    with Predictor(STORED / "bundle", backend=backend, precision="fp32") as predictor:
        results, (found,) = predictor.predict(cups), predictor.predict(cup.photo, cup)
    for result in results:
        stored = np.asarray(Image.open(STORED / "masks" / f"{Path(result.name).stem}.png"))
        assert np.abs(result.small_mask.astype(int) - stored).max() <= 2
    np.testing.assert_allclose(found.box, (50, 89, 137, 132), atol=12)


def test_it_serves_as_init_and_keeps_its_parts(dataset, tmp_path):
    before, recipe = runs.load_network(STORED / "bundle")
    list(train(recipe, [dataset], tmp_path, init=str(STORED / "bundle"), max_steps=1))
    after = runs.load_network(tmp_path)[0]
    for part in ("voter", "matcher"):
        old, new = (dict(network.get_submodule(part).named_parameters()) for network in (before, after))
        torch.testing.assert_close(new, old, atol=1e-3, rtol=0)
