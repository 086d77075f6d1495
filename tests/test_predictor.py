import shutil
from concurrent.futures import ThreadPoolExecutor

import compose
import numpy as np
import pytest
from PIL import Image
from skimage import data

from cafcn_deploy import InputError, Predictor
from cafcn_deploy.inference.refine import refine


def iou(mask, truth):
    mask, truth = np.asarray(mask) > 127, np.asarray(truth) > 127
    return (mask & truth).sum() / (mask | truth).sum()


def views(name):
    backgrounds = data.gravel, data.rocket, data.brick
    return [compose.compose(b, [(name, 200 + 30 * n, 180, 240, 10 * n)])[0] for n, b in enumerate(backgrounds)]


@pytest.fixture(scope="module")
def photos(cups):
    return sorted(cups.iterdir())


def test_the_example_group_gives_the_cup_and_leaves_the_stranger_empty(predictor, photos):
    results = predictor.predict(photos)
    for result, scene in list(zip(results, compose.SCENES.values(), strict=True))[1:-1]:
        assert iou(result.mask, compose.compose(*scene)[1]["cup"]) > 0.8, result.name
    assert [result.present for result in results] == [True] * 7 + [False]
    assert (results[-1].mask.max(), results[-1].area, results[-1].box) == (0, 0, None)


def test_the_references_decide_which_object_is_masked(predictor):
    picture, masks = compose.compose(*compose.SCENES["6-grass"])
    for name in ("cup", "cat"):
        (result,) = predictor.predict([picture], references=views(name))
        assert iou(result.mask, masks[name]) > 0.8, name


def test_a_mask_beside_a_reference_says_which_object_is_meant(predictor, tmp_path):
    reference, marks = compose.compose(*compose.SCENES["6-grass"])
    picture, masks = compose.compose(data.gravel, [("cat", 350, 200, 200, 5), ("cup", 120, 160, 200, 0)])
    reference.save(tmp_path / "both.jpg")
    for name in ("cup", "cat"):
        marks[name].save(tmp_path / "both.mask.png")
        assert iou(predictor.predict([picture], references=tmp_path)[0].mask, masks[name]) > 0.8, name


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("colour", [(0, 0, 0), (255, 255, 255), (20, 90, 200)])
def test_blank_pictures_hold_no_object(predictor, colour, count):
    for result in predictor.predict([np.full((90, 120, 3), colour, np.uint8)] * count):
        assert (result.present, result.score, result.mask.max()) == (False, 0, 0)


def test_area_and_box_describe_the_mask(predictor, photos):
    result = predictor.predict(photos)[3]
    rows, columns = np.nonzero(result.mask > 127)
    assert result.box == (columns.min(), rows.min(), np.ptp(columns) + 1, np.ptp(rows) + 1)
    assert result.area == len(rows) / (480 * 360)


def test_paths_images_and_arrays_agree(predictor, photos):
    expected = predictor.predict(photos)
    images = [Image.open(photo) for photo in photos]
    for given in (images, [np.asarray(image) for image in images], np.stack(images), photos[0].parent):
        assert all(np.array_equal(a.mask, b.mask) for a, b in zip(predictor.predict(given), expected, strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_the_order_of_the_files_changes_nothing(predictor, photos, seed):
    expected = {result.name: result.mask for result in predictor.predict(photos)}
    for result in predictor.predict(np.random.default_rng(seed).permutation(photos).tolist()):
        assert np.array_equal(result.mask, expected[result.name])


def test_a_group_larger_than_the_bank_is_done_whole_and_the_same_each_time(predictor, photos):
    first, second = (predictor.predict(photos[:7] * 11) for _ in range(2))
    assert len(first) == 77 and all(result.present for result in first)
    assert all(np.array_equal(a.mask, b.mask) for a, b in zip(first, second, strict=True))


def test_threads_get_the_results_of_a_lone_caller(predictor, photos):
    groups = [photos[start : start + 3] for start in range(6)] * 3
    with ThreadPoolExecutor(6) as pool:
        for group, results in zip(groups, list(pool.map(predictor.predict, groups)), strict=True):
            assert all(np.array_equal(a.mask, b.mask) for a, b in zip(results, predictor.predict(group), strict=True))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (np.zeros((8, 8, 3), np.float32), "dtype must be uint8, not float32"),
        (np.zeros((3, 8, 8), np.uint8), r"shape must be \(height, width, 3\)"),
        (np.zeros((0, 8, 3), np.uint8), "shape"),
        (b"bytes", "photo 1: .*not a photo"),
        (7, "not int"),
        ("missing.jpg", "missing.jpg: No such file"),
    ],
)
def test_a_wrong_input_is_refused_by_name(predictor, photos, bad, cause):
    with pytest.raises(InputError, match=cause):
        predictor.predict([photos[0], bad])


def test_a_closed_predictor_says_so(photos):
    with Predictor() as predictor:
        assert predictor.predict([]) == []
    with pytest.raises(InputError, match="closed"):
        predictor.predict(photos)


def test_an_unreadable_reference_is_an_error(predictor, photos, tmp_path):
    shutil.copy(photos[0], tmp_path)
    (tmp_path / "empty.jpg").touch()
    with pytest.raises(InputError, match=r"empty\.jpg"):
        predictor.predict(photos, references=tmp_path)


def test_refining_moves_a_misplaced_edge_onto_the_real_one():
    y, x = np.mgrid[:1500, :2000]
    truth = (np.hypot(x - 1000, y - 750) < 450 + 10 * np.sin(40 * np.arctan2(y - 750, x - 1000))) * np.uint8(255)
    photo = np.where(truth[..., None], (190, 60, 50), (70, 120, 90)) + np.random.default_rng(0).normal(
        0, 4, (*y.shape, 3)
    )
    coarse = Image.fromarray(np.roll(truth, 6, 1)).resize((48, 48), Image.BOX).resize((128, 128), Image.BILINEAR)
    before = ((np.asarray(coarse.resize((2000, 1500), Image.BILINEAR)) > 127) != (truth > 0)).sum()
    after = ((refine(np.asarray(coarse), photo.astype(np.uint8)) > 127) != (truth > 0)).sum()
    assert after < before / 10


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (5, 700)])
def test_refining_keeps_any_size(size):
    photo = np.random.default_rng(0).integers(0, 255, (*size[::-1], 3), np.uint8)
    assert np.array_equal(refine(np.full((128, 128), 255, np.uint8), photo), np.full(size[::-1], 255))
