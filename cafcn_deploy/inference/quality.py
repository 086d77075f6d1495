"""Estimates how good a mask is, without its truth."""

import cv2
import numpy as np

from cafcn_deploy.inference.detection import from_log_odds, to_log_odds
from cafcn_deploy.soft_mask import SoftMask
from cafcn_deploy.types import Array

_LEVELS = np.arange(256) / 255
_MOST_ODDS = 8.0
_WEIGHTS = np.array([-2.3, 1.14, 0.05])
"""Fitted by benchmarks/quality.py."""


def estimate_iou(mask: SoftMask, log_odds: float) -> float:
    """The IoU with the truth that masks like this one have had on average, or 0 for an empty one."""
    signs = quality_signs(mask, log_odds)
    return 0.0 if signs is None else from_log_odds(float(signs @ _WEIGHTS))


def quality_signs(mask: SoftMask, log_odds: float) -> Array | None:
    """A constant, the IoU that the mask's own probabilities imply, and the odds of presence."""
    counts = cv2.calcHist([mask.pixels], [0], None, [256], [0, 256]).ravel()
    inside = counts[128:].sum()
    if not inside:
        return None
    implied = counts[128:] @ _LEVELS[128:] / (inside + counts[8:128] @ _LEVELS[8:128])
    odds = min(max(log_odds, -_MOST_ODDS), _MOST_ODDS)
    return np.array([1, to_log_odds(min(implied, 0.999)), odds])
