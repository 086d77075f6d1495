"""Training a group's head on photos that each hold several classes."""

import json
from types import SimpleNamespace

import compose
import msgspec
import numpy as np
import pytest
import torch
from pycocotools import mask as rle
from skimage import data

from cafcn_deploy.datasets import open_dataset
from cafcn_training import runs
from cafcn_training.data.batches import make_batch
from cafcn_training.data.grouping import ClutterGrouping, SceneGrouping, describe, largest_classes
from cafcn_training.data.store import Store
from cafcn_training.recipe import Batches, read_recipe
from cafcn_training.train.loop import train
from cafcn_training.train.teacher import Teacher
from cafcn_training.train.trunk_cache import TrunkCache


@pytest.fixture(scope="module")
def cluttered(tmp_path_factory):
    """A COCO dataset whose photos each hold two of the three objects."""
    root, rng, names = tmp_path_factory.mktemp("cluttered"), np.random.default_rng(0), list(compose.OBJECTS)
    images, annotations = [], []
    for number in range(18):
        pair = [name for name in names if name != names[number % 3]][:: rng.choice([-1, 1])]
        places = [(name, 60 + 120 * side, int(rng.integers(60, 140)), 90, 0) for side, name in enumerate(pair)]
        picture, masks = compose.compose(data.gravel, places, (240, 200))
        picture.save(root / f"{number}.jpg")
        images.append({"id": number, "file_name": f"{number}.jpg", "width": 240, "height": 200})
        for name in pair:
            code = rle.encode(np.asfortranarray(np.asarray(masks[name].convert("L")) > 127))
            outline = {"size": code["size"], "counts": code["counts"].decode()}
            keys = {"image_id": number, "category_id": names.index(name), "bbox": rle.toBbox(code).tolist()}
            annotations.append(keys | {"id": len(annotations), "segmentation": outline})
    categories = [{"id": number, "name": name} for number, name in enumerate(names)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    (root / "instances.json").write_text(json.dumps(document))
    return root


@pytest.fixture(scope="module")
def base(tiny_recipe, dataset, tmp_path_factory):
    list(train(read_recipe(str(tiny_recipe(steps=10))), [dataset], run := tmp_path_factory.mktemp("base")))
    return run


def test_a_stranger_never_holds_the_class_and_rare_classes_come_up():
    rng = np.random.default_rng(0)
    holds = rng.random((400, 4)) < [0.7, 0.1, 0.1, 0.03]
    photos, groups = np.nonzero(holds)
    store = SimpleNamespace(groups=groups, photos=photos, areas=np.full(len(groups), 0.1))
    grouping = ClutterGrouping(store, np.arange(len(groups)))
    drawn = [grouping.draw(rng, 4) for _ in range(400)]
    assert not any(holds[photos[one.strangers], groups[one.members[0]]].any() for one in drawn)
    assert np.mean([groups[one.members[0]] == 3 for one in drawn]) > 0.1


def test_cached_features_are_those_of_the_pictures(cluttered, base, tmp_path):
    network = runs.load_network(base)[0].requires_grad_(False)
    store = Store(open_dataset(cluttered).samples, 64, torch.device("cpu"), tmp_path)
    grouping, encoded = ClutterGrouping(store, np.arange(36)), []

    def trunk(pixels):
        encoded.append(len(pixels))
        return network.trunk(network.normalise(pixels))

    cache, rng = TrunkCache(trunk), np.random.default_rng(0)
    for _ in range(20):
        batch = make_batch(rng, store, grouping, Batches(2, 4, cached=True))
        for kept, fresh in zip(cache.features(batch), network.trunk(network.normalise(batch.pixels)), strict=True):
            torch.testing.assert_close(kept, fresh, atol=1e-3, rtol=1e-3)
        assert (batch.salient - batch.common).mean() > 0.02  # the photo's other class is a distractor
    assert sum(encoded) < 80


def test_a_teacher_chooses_the_object_only_where_the_labels_cannot(cluttered, tmp_path):
    teacher = runs.load_network("edge")[0].requires_grad_(False)
    store = Store(open_dataset(cluttered).samples, 256, torch.device("cpu"), tmp_path)
    largest, rng = largest_classes(store, np.arange(36)), np.random.default_rng(0)
    assert sorted(store.photos[largest]) == list(range(18))
    scenes = make_batch(rng, store, SceneGrouping(store, largest, describe(store, teacher, largest)), Batches(2, 4))
    classes = make_batch(rng, store, ClutterGrouping(store, np.arange(36)), Batches(2, 4))
    advised = Teacher(teacher, teacher, imitated=False).advised

    taught, chosen = advised(scenes), teacher.predict(scenes).logits.sigmoid()
    torch.testing.assert_close(
        taught.common.mean((1, 2, 3)), chosen.mean((1, 2, 3)) * scenes.present, atol=0.01, rtol=0
    )
    taught, labelled = advised(classes), ~classes.unlabelled
    assert labelled.sum() >= 6
    assert torch.equal(taught.common[labelled], classes.common[labelled])
    assert (taught.salient >= 0.39 * classes.salient).all()


def test_a_voter_starts_by_changing_nothing_and_the_head_then_learns(cluttered, base, tmp_path):
    stored = runs.stored_recipe(base)
    spec = msgspec.structs.replace(stored.network, voter=True)
    summaries, valid = torch.rand(1, 5, 4, 129), torch.ones(1, 5)
    before = runs.load_network(base)[0]
    grown = runs.continued_network(base, spec)
    torch.testing.assert_close(grown.make_bank(summaries, valid), before.make_bank(summaries, valid))

    batches = Batches(2, 4, held_out=0, clutter=1, cached=True)
    recipe = msgspec.structs.replace(read_recipe("edge-clutter"), network=spec, steps=80, batches=batches)
    losses = [one.figures["loss"] for one in train(recipe, [cluttered], tmp_path, init=str(base))]
    assert losses[-1] < 0.95 * losses[0]
    after = runs.load_network(tmp_path)[0]
    torch.testing.assert_close(after.backbone.state_dict(), before.backbone.state_dict())
    assert after.voter.turn.weight.any()
