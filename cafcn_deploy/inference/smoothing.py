"""Keeps one source's masks and scores from flickering, without lagging behind what moves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from cafcn_deploy.inference.detection import Detection, to_log_odds
from cafcn_deploy.inference.motion import JUMP, MOTION, NOISE, cell_change
from cafcn_deploy.soft_mask import reproject
from cafcn_deploy.types import Array, Box

_MOVING_SHARE, _CUT_SHARE = 0.01, 0.25  # of the cells
_KEEP_STILL, _KEEP_MOVING = 0.9, 0.3  # the past's weight
_MOST_ODDS = 4.0  # in log odds; bounds how long the past can outvote the present
_HYSTERESIS = 0.5  # log odds in favour of the last verdict


@dataclass
class _Average:
    """One object's running average."""

    mask: Array
    window: Box
    log_odds: float = 0.0
    leaning: float = 0.0


class Smoother:
    """Averages one source's detections over time. A first frame, or one after a cut, passes unchanged."""

    def __init__(self, min_score: float) -> None:
        self._boundary = to_log_odds(min_score)
        self._cells: Array | None = None
        self._averages: dict[str | None, _Average] = {}

    def __call__(self, detections: Sequence[Detection], cells: Array) -> list[Detection]:
        """`cells` are the frame's `cell_colours`."""
        change, self._cells = cell_change(self._cells, cells), cells
        if (change > JUMP).mean() > _CUT_SHARE:
            self._averages.clear()
        keep = _KEEP_MOVING if (change > MOTION).mean() > _MOVING_SHARE else _KEEP_STILL
        nearby = cv2.dilate(change, np.ones((3, 3), np.uint8))
        stillness = np.clip((MOTION - nearby) / (MOTION - NOISE), 0, 1).astype(np.float32)
        return [one if one.steady else self._smooth(one, keep, keep * stillness) for one in detections]

    def _smooth(self, detection: Detection, keep: float, weights: Array) -> Detection:
        mask, past = detection.mask, self._averages.get(detection.object)
        now = self._averages[detection.object] = _Average(mask.pixels.astype(np.float32), mask.window)
        if past:
            height, width = mask.pixels.shape
            before = reproject(past.mask, past.window, mask.window, (width, height))
            now.mask += reproject(weights, mask.frame, mask.window, (width, height)) * (before - now.mask)
            mask = replace(mask, pixels=np.asarray(cv2.convertScaleAbs(now.mask), np.uint8))
        if detection.evidence is None:
            return replace(detection, mask=mask)
        now.log_odds = log_odds = detection.log_odds
        if past:
            lowest, highest = min(self._boundary, 0) - _MOST_ODDS, max(self._boundary, 0) + _MOST_ODDS
            now.log_odds = keep * min(max(past.log_odds, lowest), highest) + (1 - keep) * log_odds
            log_odds = now.log_odds + past.leaning
        now.leaning = math.copysign(_HYSTERESIS, log_odds - self._boundary)
        return replace(detection, mask=mask).with_log_odds(log_odds) if past else detection
