"""Both papers' models, from their built-in recipes to a running engine."""

import shutil

import msgspec
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine.calibration import run_graphs
from cafcn_deploy.engine.check import MOST_DIFFERENCE
from cafcn_deploy.engine.lowering import lower
from cafcn_deploy.errors import InputError
from cafcn_deploy.graphs.loading import load_graphs
from cafcn_training import runs
from cafcn_training.export.bundle import export
from cafcn_training.models.vgg import Vgg16
from cafcn_training.recipe import Batches, read_recipe
from cafcn_training.train.loop import train


@pytest.fixture(scope="module")
def offline_vgg(tmp_path_factory):
    """Random weights in a local file, in place of a download of half a gigabyte."""
    torch.manual_seed(0)
    save_file(Vgg16(pretrained=False).state_dict(), path := tmp_path_factory.mktemp("vgg") / "vgg16.safetensors")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAFCN_VGG16", str(path))
        yield


def one_pair_a_step(name, **network):
    recipe = read_recipe(name)
    batches = Batches(groups=1, group_size=2, grouping=recipe.batches.grouping, augment="flip", held_out=0)
    return msgspec.structs.replace(recipe, batches=batches, network=msgspec.structs.replace(recipe.network, **network))


@pytest.mark.parametrize(("name", "precision"), [("cafcn", "int8"), ("icnet", "fp16")])
def test_a_paper_model_trains_exports_and_holds_up_in_low_precision(
    name, precision, offline_vgg, dataset, pixels, tmp_path
):
    run = tmp_path / "run"
    assert np.isfinite(list(train(one_pair_a_step(name), [dataset], run, max_steps=1))[-1].figures["loss"])
    # Three pictures calibrate in a twentieth of the time that the run's own would.
    save_file({"pixels": pixels[None]}, run / runs.CALIBRATION)
    export(run, tmp_path / "bundle")
    bundle, pair = open_bundle(tmp_path / "bundle"), pixels[:2].numpy()
    exact, lowered = (
        next(run_graphs(graphs, bundle.manifest, pair))
        for graphs in (load_graphs(bundle), lower(bundle, Variant("onnxruntime", precision)))
    )
    assert np.abs(exact["mask"] - lowered["mask"]).mean() < MOST_DIFFERENCE
    assert 0 <= exact["attention"].min() < exact["attention"].max() <= 1.0001


def test_icnet_keeps_its_saliency_model_when_that_is_gone(offline_vgg, tiny_recipe, dataset, tmp_path):
    edge, run = tmp_path / "edge", tmp_path / "run"
    list(train(read_recipe(str(tiny_recipe())), [dataset], edge, max_steps=1))
    head = load_file(edge / runs.CHECKPOINT)["network.saliency.weight"].clone()
    recipe = one_pair_a_step("icnet", saliency_from=str(edge))
    list(train(recipe, [dataset], run, max_steps=0))
    shutil.rmtree(edge)
    list(train(recipe, [dataset], run, max_steps=1))
    network, stored = runs.load_network(run)
    assert stored.network.saliency.input_size == 64
    assert torch.equal(network.saliency.edge.saliency.weight, head)


def test_wrong_backbone_weights_get_one_line(cups, monkeypatch):
    monkeypatch.setenv("CAFCN_VGG16", str(next(cups.iterdir())))
    with pytest.raises(InputError, match="not VGG16's weights"):
        Vgg16(pretrained=True)
