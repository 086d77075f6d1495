"""The files in format-1/ were written by commit bebbf42. Every later version must open them as they are."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from cafcn_deploy import Predictor
from cafcn_training import runs
from cafcn_training.export.bundle import export
from cafcn_training.recipe import read_recipe
from cafcn_training.train.loop import train

STORED = Path(__file__).parent / "format-1"


def assert_gives_the_stored_masks(bundle, cups, backend="onnxruntime"):
    with Predictor(bundle, backend=backend, precision="fp32") as predictor:
        results = predictor.predict(cups)
    stored = [np.asarray(Image.open(STORED / "masks" / f"{Path(result.name).stem}.png")) for result in results]
    assert sum((mask > 127).any() for mask in stored) >= 6
    for result, mask in zip(results, stored, strict=True):
        assert np.abs(result.small_mask.astype(int) - mask).max() <= 2


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


@pytest.mark.parametrize("backend", ["onnxruntime", "openvino", "torch"])
def test_the_bundle_gives_its_masks(cups, backend):
    assert_gives_the_stored_masks(STORED / "bundle", cups, backend)


def test_the_bundle_searches_by_its_own_bank_and_borrows_a_matcher_to_follow(cups):
    photo = cups / "4-rocket.jpg"
    with Predictor(STORED / "bundle", precision="fp32") as predictor:
        assert predictor.predict(photo, references=cups)[0].size == (480, 360)
        *_, last = predictor.stream([photo, photo], follow=(35, 80, 170, 140))
    assert last.present


def test_the_run_exports_the_same_masks(run, cups, tmp_path):
    export(run, tmp_path / "bundle")
    assert_gives_the_stored_masks(tmp_path / "bundle", cups)


def test_the_run_resumes(run, dataset):
    log = (run / runs.LOG).read_text()
    steps = list(train(read_recipe(str(STORED / "recipe.toml")), [dataset], run, max_steps=92))
    assert [one.step for one in steps] == [92]
    assert (run / runs.LOG).read_text().startswith(log)
    assert runs.read_state(run).step == 92


@pytest.mark.parametrize("start", ["run", "bundle"])
def test_either_serves_as_init(start, dataset, tmp_path):
    recipe = read_recipe(str(STORED / "recipe.toml"), fine_tune=True)
    list(train(recipe, [dataset], tmp_path, init=str(STORED / start), max_steps=1))
    before, after = (runs.load_network(model)[0].saliency.weight for model in (STORED / start, tmp_path))
    assert 0 < (after - before).abs().max() < 1e-3
