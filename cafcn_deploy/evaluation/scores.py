"""The measures of one mask, and their means over many. docs/evaluation.md gives each one's convention."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cafcn_deploy.datasets import Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.evaluation import measures
from cafcn_deploy.types import Array, Pixels

_EMPTY_SHARE = 0.01
MEASURES = (
    *("s_measure", "max_f", "mae", "mean_f", "adaptive_f", "weighted_f", "max_e", "mean_e", "adaptive_e"),
    *("auc", "ap", "iou", "boundary_iou", "boundary_f", "swap_iou", "absent_empty", "wrongly_empty"),
)


@dataclass(frozen=True)
class Scored:
    sample: Sample
    values: dict[str, float]
    curves: dict[str, Array]
    """Each at the thresholds from 255 down to 0."""


def score(sample: Sample, mask: Pixels) -> Scored:
    truth = sample.read_mask()
    if truth.shape != mask.shape:
        raise InputError(f"{sample.photo}: the prediction is {mask.shape[::-1]}, but its mask is {truth.shape[::-1]}")
    stretched, found = measures.stretched_levels(mask)[mask], mask > 127
    swept, adaptive = measures.count(mask, truth)
    values = {
        "s_measure": measures.s_measure(stretched, truth),
        "mae": np.abs(stretched - truth).mean(),
        "adaptive_f": adaptive.f_measure[0],
        "adaptive_e": adaptive.e_measure[0],
        "weighted_f": measures.weighted_f(stretched, truth),
    }
    curves = {"precision": swept.precision, "recall": swept.recall, "f": swept.f_measure, "e": swept.e_measure}
    if swept.positives:
        values |= {
            "ap": swept.average_precision,
            "iou": measures.iou(found, truth),
            "boundary_iou": measures.boundary_iou(found, truth),
            "boundary_f": measures.boundary_f(found, truth),
            "wrongly_empty": not found.any(),
        }
    if swept.positives and swept.negatives:
        values["auc"] = swept.area_under_roc
        curves |= {"true_positive_rate": swept.recall, "false_positive_rate": swept.false_positive_rate}
    if sample.stem.startswith("both_"):
        values["swap_iou"] = measures.iou(found, truth)
    if sample.stem.startswith("absent_"):
        values["absent_empty"] = found.mean() < _EMPTY_SHARE
    return Scored(sample, values, curves)


def summarise(scored: Sequence[Scored]) -> dict[str, float]:
    figures, curves = _means([one.values for one in scored]), mean_curves(scored)
    for name in "fe":
        figures |= {f"max_{name}": curves[name].max(), f"mean_{name}": curves[name].mean()}
    return {name: float(figures[name]) for name in MEASURES if name in figures}


def summarise_groups(scored: Sequence[Scored]) -> dict[str, dict[str, float]]:
    groups = defaultdict(list)
    for one in scored:
        groups[one.sample.group].append(one)
    return {name: summarise(members) for name, members in groups.items()}


def mean_curves(scored: Sequence[Scored]) -> dict[str, Array]:
    return _means([one.curves for one in scored])


def _means(rows: Sequence[dict[str, float] | dict[str, Array]]) -> dict[str, Array]:
    """Each over the pictures that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: np.array([row[name] for row in rows if name in row]).mean(0) for name in names}
