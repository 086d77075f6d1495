"""Windowed masks, their measures, and the contest between objects, on drawn masks."""

import cv2
import numpy as np
import pytest

from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.instance_ids import InstanceTracker
from cafcn_deploy.inference.presence import Postprocessor
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.soft_mask import SoftMask


def blobs(*circles):
    mask = np.zeros((128, 128), np.uint8)
    for x, y, radius in circles:
        cv2.circle(mask, (int(x), int(y)), int(radius), 255, -1)
    return cv2.GaussianBlur(mask, (5, 5), 0)


def results(size, *detected, **settings):
    """Each of `detected` is a small mask, its window or None, and its evidence."""
    photo = LoadedPhoto(np.random.default_rng(0).integers(0, 255, (*size[::-1], 3), np.uint8), 32)
    detections = [
        Detection(SoftMask(mask, window or (0, 0, *size), size), evidence, np.ones((4, 4), np.float32), object=str(n))
        for n, (mask, window, evidence) in enumerate(detected)
    ]
    return Postprocessor(**settings).results("", photo, detections)


def random_detection(rng, size):
    window = (*rng.integers(-40, min(size), 2).tolist(), *rng.integers(20, 500, 2).tolist())
    circles = rng.integers([0, 0, 4], [128, 128, 40], (rng.integers(1, 4), 3))
    return blobs(*circles), window if rng.random() < 0.6 else None, float(rng.uniform(1, 9))


@pytest.mark.parametrize("seed", range(40))
def test_the_measures_describe_the_mask_of_any_window(seed):
    rng = np.random.default_rng(seed)
    size = [(640, 480), (333, 217), (1280, 720), (50, 90)][seed % 4]
    small, window, _ = detection = random_detection(rng, size)
    (result,) = results(size, detection)
    x, y, width, height = window or (0, 0, *size)
    canvas = np.zeros((2000, 2000), np.uint8)
    canvas[y + 40 : y + 40 + height, x + 40 : x + 40 + width] = cv2.resize(small, (width, height))
    assert np.abs(canvas[40 : 40 + size[1], 40 : 40 + size[0]].astype(int) - result.mask).max() <= 1
    inside = result.mask > 127
    assert (result.area, result.present) == (inside.mean(), inside.any())
    assert result.box == (cv2.boundingRect(inside.view(np.uint8)) if inside.any() else None)
    masks = result.instance_masks()
    assert (masks.sum(0) <= inside).all() and masks.sum() >= 0.9 * inside.sum()
    for instance, mask in zip(result.instances, masks, strict=True):
        assert (instance.box, instance.area) == (cv2.boundingRect(mask.view(np.uint8)), mask.mean())


def test_separate_regions_are_instances_and_specks_are_not():
    (result,) = results((640, 480), (blobs((25, 30, 12), (90, 40, 22), (60, 100, 7), (115, 115, 2)), None, 5.0))
    centres = [(round((x + w / 2) / 5), round((y + h / 2) / 3.75)) for x, y, w, h in (i.box for i in result.instances)]
    assert np.allclose(centres, [(90, 40), (25, 30), (60, 100)], atol=1)
    assert all(0.8 < instance.score <= result.score for instance in result.instances)


@pytest.mark.parametrize("seed", range(30))
def test_no_pixel_belongs_to_two_objects(seed):
    rng = np.random.default_rng(seed)
    detected = [random_detection(rng, (320, 240)) for _ in range(4)]
    threshold = [0.2, 0.5, 0.8][seed % 3]
    found = results((320, 240), *detected, threshold=threshold, refine=seed % 5 == 0)
    assert sum((result.mask > 255 * threshold).astype(int) for result in found).max() <= 1
    assert all(result.score >= 0.5 or not result.mask.any() for result in found)


def test_a_region_goes_to_the_stronger_object_and_the_other_keeps_its_own():
    shared, own = (40, 60, 25), (100, 60, 15)
    weak, strong, beaten = results(
        (640, 480), (blobs(shared, own), None, 3.0), (blobs((42, 60, 23)), None, 8.0), (blobs(shared), None, 5.0)
    )
    assert [len(result.instances) for result in (weak, strong, beaten)] == [1, 1, 0]
    assert weak.box[0] > 400 and strong.area == results((640, 480), (blobs((42, 60, 23)), None, 8.0))[0].area
    assert beaten.score < 0.5 and not beaten.mask.any()


def test_an_object_that_keeps_only_a_scrap_is_absent():
    scrap, winner = results(
        (640, 480), (blobs((40, 60, 25), (100, 60, 6)), None, 3.0), (blobs((40, 60, 25)), None, 8.0)
    )
    assert (scrap.present, scrap.score < 0.5, winner.present) == (False, True, True)


def test_ids_follow_boxes_that_cross_and_outlast_a_gap():
    tracker = InstanceTracker(iter(range(1, 99)))
    for step in range(20):
        rightward, leftward = (10 * step, 50, 40, 40), (190 - 10 * step, 60, 40, 40)
        boxes = {1: rightward} if step in (14, 15) else {1: rightward, 2: leftward}
        order = sorted(boxes, reverse=step % 2)
        assert tracker([boxes[id_] for id_ in order]) == order
    assert tracker([(200, 50, 40, 40), (500, 400, 40, 40)]) == [1, 3]
