import numpy as np

from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.motion import cell_colours
from cafcn_deploy.inference.smoothing import Smoother
from cafcn_deploy.soft_mask import SoftMask

SCENE = np.full((64, 64, 3), 90, np.uint8)
FULL = np.full((32, 32), 255, np.uint8)


def smoothed(smoother, evidence, mask=FULL, pixels=SCENE, window=(0, 0, 64, 64)):
    detection = Detection(SoftMask(mask, window, (64, 64)), evidence, np.zeros((4, 4)))
    return smoother([detection], cell_colours(pixels))[0]


def verdicts(evidence):
    smoother = Smoother(min_score=0.5)
    return [smoothed(smoother, value).log_odds >= 0 for value in evidence]


def test_doubt_does_not_make_present_flicker():
    assert verdicts([0.5, -0.7] * 20) == [True] * 40
    assert verdicts([-0.5, 0.7] * 20) == [False] * 40


def test_certainty_is_outvoted_in_the_end():
    assert not verdicts([15] * 50 + [-3] * 12)[-1]


def test_the_mask_follows_what_moves_at_once():
    smoother = Smoother(min_score=0.5)
    for left in (0, 24, 48):
        pixels, mask = SCENE.copy(), np.zeros_like(FULL)
        pixels[:12, left : left + 12], mask[:6, left // 2 : left // 2 + 6] = 200, 255
        assert np.array_equal(smoothed(smoother, None, mask, pixels).mask.pixels, mask)


def test_a_still_object_keeps_its_place_when_the_window_moves():
    smoother, whole = Smoother(min_score=0.5), np.pad(FULL[:10, :10], ((20, 34), (30, 24)))
    for x, y in [(16, 8), (24, 14), (20, 2)]:
        mask = smoothed(smoother, 5, whole[y : y + 32, x : x + 32], window=(x, y, 32, 32)).mask
        assert np.array_equal(mask.full(), whole)
