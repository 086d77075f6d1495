import math

import numpy as np

from cafcn_deploy import Result
from cafcn_deploy.inference.steady import LENIENT_PRIOR, Steadier, prior_for_frames

SCENE = np.full((64, 64, 3), 90, np.uint8)
FULL = np.full((32, 32), 255, np.uint8)


def decoded(evidence, mask=FULL):
    score = 1 / (1 + math.exp(-evidence) * (1 - LENIENT_PRIOR) / LENIENT_PRIOR)
    return Result("", (64, 64), score, 0.5, mask, np.zeros((4, 4)))


def verdicts(evidence):
    steady = Steadier(judges_presence=True)
    return [bool(steady(decoded(value), SCENE, 0.5)[1].any()) for value in evidence]


def test_doubt_does_not_make_present_flicker():
    assert verdicts([0.5, -0.7] * 20) == [True] * 40
    assert verdicts([-0.5, 0.7] * 20) == [False] * 40


def test_certainty_is_outvoted_in_the_end():
    assert verdicts([15] * 50 + [-3] * 12)[-1] is False


def test_the_mask_follows_what_moves_at_once():
    steady = Steadier(judges_presence=False)
    for left in (0, 24, 48):
        pixels, mask = SCENE.copy(), np.zeros_like(FULL)
        pixels[:12, left : left + 12], mask[:6, left // 2 : left // 2 + 6] = 200, 255
        score, steadied = steady(decoded(0, mask), pixels, 0.5)
        assert score == 1
        assert np.array_equal(steadied, mask)


def test_a_scene_in_which_nothing_stands_out_is_empty():
    steady, thing = Steadier(judges_presence=True, own_group=True), np.pad(FULL[:16, :16], ((16, 0), (8, 8)))
    score, mask = steady(decoded(5), SCENE, 0.95)
    assert (score < 0.5, mask.any()) == (True, False)
    assert np.array_equal(steady(decoded(5, thing), SCENE + 100, 0.95)[1], thing)


def test_references_that_agree_closely_ask_more_of_a_frame(predictor, cups):
    same, mixed, lone = (
        prior_for_frames(predictor.encode_references([cups / f"{stem}.jpg" for stem in stems]))
        for stems in (["4-rocket", "5-photographer", "7-gravel"], ["4-rocket", "8-no-cup"], ["1-table"])
    )
    assert 0.04 < same < 0.2 and mixed == lone == 0.5
