import io

import compose
import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data

from cafcn_deploy import Predictor
from cafcn_deploy.evaluation.measures import boundary_iou
from cafcn_deploy.inference.quality import estimate_iou
from cafcn_deploy.inference.second_look import tidy
from cafcn_deploy.outputs.render import cutout, encode
from cafcn_deploy.soft_mask import SoftMask


def disc(radius, centre=(64, 64)):
    return cv2.circle(np.zeros((128, 128), np.uint8), centre, radius, 255, -1)


def test_specks_and_pinholes_go_and_a_rings_hole_stays():
    ring = disc(45) - disc(20)
    flawed = ring - disc(2, (64, 31)) + disc(2, (8, 8))
    assert np.array_equal(tidy(SoftMask.whole(flawed, (640, 480))).pixels, ring)


def test_a_hole_that_the_model_doubts_is_filled():
    doubted = disc(45) - disc(20) // 255 * 150
    assert np.array_equal(tidy(SoftMask.whole(doubted, (640, 480))).pixels, disc(45))


@pytest.mark.parametrize("seed", range(5))
def test_a_soft_edge_keeps_the_objects_colour_and_loses_the_backgrounds(seed):
    front, back = np.random.default_rng(seed).integers(0, 256, (2, 3))
    mask = cv2.GaussianBlur(cv2.resize(disc(40), (500, 400)), (0, 0), 1)
    alpha = mask[..., None] / 255
    photo = (alpha * front + (1 - alpha) * back).round().astype(np.uint8)
    rgba, soft = cutout(photo, mask), (mask > 0) & (mask < 255)
    assert np.abs(rgba[soft, :3] - front).mean() < 0.2 * np.abs(photo[soft] - front).mean()
    assert np.array_equal(rgba[mask == 255, :3], photo[mask == 255])


def test_a_hazy_or_doubted_mask_has_a_lower_quality():
    sharp, hazy = (SoftMask.whole(cv2.GaussianBlur(disc(30), (0, 0), blur), (640, 480)) for blur in (0.5, 12))
    assert 1 > estimate_iou(sharp, 8) > estimate_iou(hazy, 8) > estimate_iou(hazy, 0) > 0
    assert estimate_iou(sharp.emptied(), 8) == 0


def test_refining_draws_a_small_objects_outline_better(predictor):
    backgrounds = data.gravel, data.rocket, data.brick, data.grass
    scenes = [
        compose.compose(b, [("cup", 400 + 90 * n, 420, 260, 10 * n)], (1200, 900)) for n, b in enumerate(backgrounds)
    ]
    photos, truths = (
        [photo for photo, _ in scenes],
        [np.asarray(masks["cup"].convert("L")) > 127 for _, masks in scenes],
    )
    with Predictor(refine=True) as refining:
        plain, refined = (
            np.mean([boundary_iou(r.mask > 127, truth) for r, truth in zip(one.predict(photos), truths, strict=True)])
            for one in (predictor, refining)
        )
    assert refined > plain + 0.02


@pytest.mark.parametrize("seed", range(4))
def test_a_large_cutout_has_no_seams(seed):
    rng = np.random.default_rng(seed)
    width, height = rng.integers(600, 1500, 2).tolist()
    photo = rng.integers(0, 256, (height, width, 3), np.uint8)
    mask = cv2.resize(disc(int(rng.integers(20, 90)), rng.integers(30, 98, 2).tolist()), (width, height))
    saved = np.asarray(Image.open(io.BytesIO(encode(cutout(photo, mask), ".png"))))
    assert np.array_equal(saved[..., 3], mask)
    assert np.array_equal(saved[mask == 255, :3], photo[mask == 255])
    assert not saved[mask == 0].any()
