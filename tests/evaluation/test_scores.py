from pathlib import Path

import cv2
import numpy as np
import py_sod_metrics as sod
import pytest
from sklearn.metrics import average_precision_score, roc_auc_score

from cafcn_deploy.datasets import Sample
from cafcn_deploy.evaluation.scores import score, summarise

SHAPE = (90, 120)


def blob(seed):
    field = cv2.GaussianBlur(np.random.default_rng(seed).normal(size=SHAPE), (0, 0), 9)
    return field / field.std()


def scored(mask, truth, stem="photo"):
    return score(Sample("group", stem, Path(stem), lambda: truth), mask)


def square(left, top=20):
    truth = np.zeros(SHAPE, bool)
    truth[top : top + 40, left : left + 40] = True
    return truth


def grey(field, low=0, high=255):
    return (low + (high - low) / (1 + np.exp(-3 * field))).round().astype(np.uint8)


CASES = {
    "blobs": [(grey(blob(seed) + blob(seed + 9) / 2 - 0.5), blob(seed) > 0.5) for seed in range(4)],
    "faint": [(grey(blob(1), 20, 90), square(30))],
    "blank prediction": [(np.zeros(SHAPE, np.uint8), square(0, 0))],
    "flat prediction": [(np.full(SHAPE, 200, np.uint8), square(80))],
    "empty truth": [(grey(blob(2)), np.zeros(SHAPE, bool))],
    "full truth": [(grey(blob(3)), np.ones(SHAPE, bool))],
}


@pytest.mark.filterwarnings("ignore:This class will be removed")
@pytest.mark.parametrize("case", CASES)
def test_the_measures_are_those_of_pysodmetrics(case):
    theirs = {}
    for measure in (sod.Smeasure(), sod.MAE(), sod.Fmeasure(), sod.Emeasure(), sod.WeightedFmeasure()):
        for mask, truth in CASES[case]:
            measure.step(mask, truth.astype(np.uint8) * 255)
        theirs |= measure.get_results()
    expected = {"s_measure": theirs["sm"], "mae": theirs["mae"], "weighted_f": theirs["wfm"]}
    for name in "fe":
        curve, adaptive = theirs[f"{name}m"]["curve"], theirs[f"{name}m"]["adp"]
        expected |= {f"max_{name}": curve.max(), f"mean_{name}": curve.mean(), f"adaptive_{name}": adaptive}
    figures = summarise([scored(*pair) for pair in CASES[case]])
    assert {name: figures[name] for name in expected} == pytest.approx(expected, abs=1e-6)


def test_auc_and_ap_are_those_of_scikit_learn():
    mask, truth = grey(blob(0) + blob(9), 10, 200), blob(0) > 0.5
    values = scored(mask, truth).values
    assert values["auc"] == pytest.approx(roc_auc_score(truth.ravel(), mask.ravel()))
    assert values["ap"] == pytest.approx(average_precision_score(truth.ravel(), mask.ravel()))


def test_boundary_measures_feel_a_shift_more_than_iou_does():
    exact, shifted = (scored(square(left) * np.uint8(255), square(30)).values for left in (30, 34))
    assert exact["boundary_iou"] == exact["iou"] == 1 == pytest.approx(exact["boundary_f"])
    assert shifted["iou"] == pytest.approx(36 / 44)
    assert 0 < shifted["boundary_iou"] < 0.5
    assert 0 < shifted["boundary_f"] < 0.6


def test_swap_scores_read_the_raw_mask():
    faint, nothing = square(30) * np.uint8(100), np.zeros(SHAPE, bool)
    figures = summarise([scored(faint, square(30), "both_1"), scored(faint, nothing, "absent_1")])
    assert (figures["swap_iou"], figures["absent_empty"], figures["wrongly_empty"]) == (0, 1, 1)
