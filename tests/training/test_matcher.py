import json
import shutil

import cv2
import msgspec
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from cafcn_deploy import InputError
from cafcn_deploy.bundle.cells import choose_cells, quarter_labels
from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.evaluation.measures import iou
from cafcn_training import runs
from cafcn_training.data.episodes import make_episode
from cafcn_training.data.labelling import Labeller
from cafcn_training.recipe import Episodes, read_recipe
from cafcn_training.train.episode_lessons import EpisodeLessons
from cafcn_training.train.loop import train


@pytest.fixture(scope="module")
def base(tiny_recipe, dataset, tmp_path_factory):
    list(train(read_recipe(str(tiny_recipe(steps=10))), [dataset], run := tmp_path_factory.mktemp("base")))
    return run


@pytest.fixture(scope="module")
def recipe(base):
    network = msgspec.structs.replace(runs.stored_recipe(base).network, matcher=True)
    return msgspec.structs.replace(read_recipe("edge-matcher"), network=network, steps=40, episodes=Episodes(1, 1, 1))


@pytest.fixture(scope="module")
def matched(recipe, base, dataset, tmp_path_factory):
    list(train(recipe, [dataset], run := tmp_path_factory.mktemp("matched"), init=str(base)))
    return run


def test_the_matcher_learns_and_the_rest_stays_as_it_was(matched, base):
    losses = [json.loads(line)["loss"] for line in (matched / runs.LOG).read_text().splitlines()]
    assert losses[-1] < 0.9 * losses[0]
    before, after = (runs.load_network(run)[0].state_dict() for run in (base, matched))
    assert all(torch.equal(after[name], value) for name, value in before.items())


def test_a_matcher_run_resumes_exactly(matched, recipe, base, dataset, tmp_path):
    for last in (23, 40):
        list(train(recipe, [dataset], tmp_path, init=str(base), max_steps=last))
    resumed, unbroken = (load_file(run / runs.CHECKPOINT) for run in (tmp_path, matched))
    changed = [name for name, value in unbroken.items() if not torch.equal(resumed[name], value)]
    assert changed in ([], ["network.matcher.presence_calibration"])  # which the extra validation fits again


def test_a_matcher_is_tuned_along_with_its_encoder(matched, tiny_recipe, dataset, tmp_path):
    list(train(read_recipe(str(tiny_recipe(steps=2))), [dataset], tmp_path, init=str(matched)))
    before, after = (runs.load_network(run)[0].matcher.detail.weight for run in (matched, tmp_path))
    assert not torch.equal(before, after)


@pytest.fixture(scope="module")
def objects(matched, recipe, dataset, tmp_path_factory):
    samples = [sample for sample in open_dataset(dataset).samples if sample.group != "cat"]
    return EpisodeLessons(runs.load_network(matched)[0], samples, recipe, tmp_path_factory.mktemp("lessons")).training


def test_a_clip_says_how_much_of_its_object_is_in_sight(objects):
    rng = np.random.default_rng(0)
    clips = [make_episode(rng, objects, 128, "clip") for _ in range(60)]
    in_sight = np.array([clip.in_sight for clip in clips])
    assert np.array_equal(in_sight > 1e-4, [[truth.mean() > 1e-5 for truth in clip.truths] for clip in clips])
    assert 0.9 < np.quantile(in_sight, 0.75) < 1.1
    assert 0.05 < ((in_sight > 0.05) & (in_sight < 0.5)).mean() < 0.3


def test_a_close_up_shows_an_outline_and_a_mask_that_is_near_it(objects):
    rng = np.random.default_rng(0)
    episodes = [make_episode(rng, objects, 128, "close-up") for _ in range(20)]
    pairs = [(rough > 0.5, truth > 0.5) for one in episodes for rough, truth in zip(one.rough, one.truths, strict=True)]
    assert np.mean([0 < truth.mean() < 1 for _, truth in pairs]) > 0.95
    assert 0.75 < np.median([iou(*pair) for pair in pairs]) < 0.98


def test_a_built_in_recipe_resumes_a_run_that_began_with_other_settings(matched, recipe):
    assert runs.recipe_to_resume(msgspec.structs.replace(recipe, steps=5000), matched).steps == 40
    larger = msgspec.structs.replace(recipe, network=msgspec.structs.replace(recipe.network, input_size=320))
    assert runs.recipe_to_resume(larger, matched).network.input_size == 64
    assert runs.recipe_to_resume(other := msgspec.structs.replace(recipe, trains="head"), matched) is other


@pytest.mark.parametrize("name", ["large-matcher", "large-clutter"])
def test_larges_recipes_take_a_step(name, dataset, tmp_path):
    recipe = read_recipe(name, fine_tune=True)
    batches = msgspec.structs.replace(recipe.batches, groups=1, group_size=2, described_by=None)
    recipe = msgspec.structs.replace(recipe, batches=batches, episodes=Episodes(1, 0))
    (step,) = train(recipe, [dataset], tmp_path, init="large", max_steps=1)
    assert 0 < step.figures["loss"] < 5


def test_episodes_show_the_object_where_they_say(objects):
    """The cup is the only red thing in the dataset."""
    rng, agreements, absent = np.random.default_rng(0), [], 0
    for number in range(40):
        episode = make_episode(rng, objects, 128, ("clip", "search")[number % 2])
        views = zip(episode.references[:1] + episode.frames, episode.marks[:1] + episode.truths, strict=True)
        redness = [np.subtract(*pixels[mask > 0.9].mean(0)[::2]) for pixels, mask in views if (mask > 0.9).sum() > 50]
        agreements += [(value > 45) == (redness[0] > 45) for value in redness[1:]]
        absent += sum(not truth.any() for truth in episode.truths)
    assert np.mean(agreements) > 0.85
    assert 10 < absent < 60


@pytest.mark.parametrize("seed", range(10))
def test_every_first_part_of_the_bank_holds_object_and_background(seed):
    rng, count = np.random.default_rng(seed), 1 + 3 * seed
    masks = np.zeros((count, 64, 64))
    for mask in masks:
        cv2.circle(mask, rng.integers(10, 54, 2).tolist(), int(rng.integers(2, 30)), 1, -1)
    labels = np.stack([quarter_labels(mask, 16) for mask in masks])
    chosen = choose_cells(labels, 256)
    cover = labels.mean(-1).ravel()[chosen]
    assert len(set(chosen)) == 256
    assert cover[:2].max() > 0
    assert (cover[:96] < 0.5).sum() >= 32


def test_changed_masks_are_not_passed_over(base, tiny_recipe, dataset, tmp_path):
    corrected = shutil.copytree(dataset, tmp_path / "corrected")
    Image.new("L", (240, 200), 255).save(corrected / "masks/cup/0.png")
    with pytest.raises(InputError, match="masks have changed"):
        list(train(read_recipe(str(tiny_recipe(steps=10))), [corrected], base))


def test_boxes_are_labelled_once(dataset, tmp_path):
    truth = open_dataset(dataset).samples[0]
    shutil.copy(truth.photo, tmp_path / "a.jpg")
    box = cv2.boundingRect(truth.read_mask().astype(np.uint8))
    document = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 240, "height": 200}],
        "categories": [{"id": 1, "name": "thing"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": box}],
    }
    (tmp_path / "instances.json").write_text(json.dumps(document))
    written = []
    for _ in range(2):
        samples = open_dataset(tmp_path / "instances.json").samples
        assert list(Labeller(tmp_path / "labels", torch.device("cpu")).complete(samples)) == [1]
        assert iou(samples[0].read_mask(), truth.read_mask()) > 0.85
        (file,) = (tmp_path / "labels").iterdir()
        written.append(file.stat().st_mtime_ns)
    assert written[0] == written[1]
    assert json.loads(file.read_text())["source"] == "model-labelled"
