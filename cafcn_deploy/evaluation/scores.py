"""The measures of one mask, and their means over many."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import py_sod_metrics as sod

from cafcn_deploy.datasets import Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.types import Array, Pixels

_EMPTY_SHARE = 0.01


@dataclass(frozen=True)
class Scored:
    sample: Sample
    values: dict[str, float]
    f_curve: Array


def score(sample: Sample, mask: Pixels) -> Scored:
    truth = sample.read_mask()
    if truth.shape != mask.shape:
        raise InputError(f"{sample.photo}: the prediction is {mask.shape[::-1]}, but its mask is {truth.shape[::-1]}")
    stretched, _ = sod.utils.prepare_data(mask, truth.astype(np.uint8) * 255)
    values = {"s_measure": sod.Smeasure().cal_sm(stretched, truth), "mae": sod.MAE().cal_mae(stretched, truth)}
    found = mask > 127
    if sample.stem.startswith("both_"):
        values["swap_iou"] = (found & truth).sum() / max(1, (found | truth).sum())
    if sample.stem.startswith("absent_"):
        values["absent_empty"] = found.mean() < _EMPTY_SHARE
    if truth.any():
        values["wrongly_empty"] = not found.any()
    return Scored(sample, values, sod.Fmeasure().cal_pr(stretched, truth)[2])


def summarise(scored: Sequence[Scored]) -> dict[str, float]:
    names = dict.fromkeys(name for one in scored for name in one.values)
    means = {name: float(np.mean([one.values[name] for one in scored if name in one.values])) for name in names}
    return means | {"max_f": float(np.mean([one.f_curve for one in scored], axis=0).max())}
