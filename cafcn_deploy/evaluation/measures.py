"""The measures that count pixels at each threshold, and those that look at edges.

The first kind give PySODMetrics' values from one pair of histograms, several times faster than it does.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from scipy.ndimage import distance_transform_edt  # type: ignore[import-untyped, unused-ignore]

from cafcn_deploy.types import Array, Pixels

_BETA_SQUARED = 0.3
_EPSILON = np.spacing(1)
_BAND, _TOLERANCE = 0.02, 0.003  # of the diagonal


@dataclass(frozen=True)
class Counts:
    """The pixels that pass a threshold, or each of several, beside the object's and the background's sizes."""

    hits: Array
    false_alarms: Array
    positives: float
    negatives: float

    @property
    def precision(self) -> Array:
        return np.asarray(self.hits / np.maximum(self.hits + self.false_alarms, 1))

    @property
    def recall(self) -> Array:
        return self.hits / max(self.positives, 1)

    @property
    def false_positive_rate(self) -> Array:
        return self.false_alarms / max(self.negatives, 1)

    @property
    def f_measure(self) -> Array:
        precision, recall = self.precision, self.recall
        return np.asarray((1 + _BETA_SQUARED) * precision * recall / (_BETA_SQUARED * precision + recall + _EPSILON))

    @property
    def e_measure(self) -> Array:
        size, found = self.positives + self.negatives, self.hits + self.false_alarms
        if not self.positives or not self.negatives:
            return np.asarray((found if self.positives else size - found) / (size - 1 + _EPSILON))
        cells = np.array(
            [[self.negatives - self.false_alarms, self.positives - self.hits], [self.false_alarms, self.hits]]
        )
        predicted, true = np.arange(2).reshape(2, 1, 1) - found / size, np.arange(2)[:, None] - self.positives / size
        alignment = 2 * predicted * true / (predicted**2 + true**2 + _EPSILON)
        return np.asarray((cells * (alignment + 1) ** 2 / 4).sum((0, 1)) / (size - 1 + _EPSILON))

    @property
    def area_under_roc(self) -> float:
        recall = np.append(0, self.recall)
        return float(np.diff(self.false_positive_rate, prepend=0) @ (recall[1:] + recall[:-1]) / 2)

    @property
    def average_precision(self) -> float:
        return float(np.diff(self.recall, prepend=0) @ self.precision)


def stretched_levels(mask: Pixels) -> Array:
    """What each grey level becomes when the mask is stretched to span 0..1. A flat mask stays as it is."""
    levels, low, high = np.arange(256) / 255, mask.min() / 255, mask.max() / 255
    return np.asarray(((levels - low) / (high - low)).clip(0, 1)) if high > low else levels


def count(mask: Pixels, truth: Array) -> tuple[Counts, Counts]:
    """Of the stretched mask: at the thresholds from 255 down to 0, and at twice its mean."""
    levels = stretched_levels(mask)
    inside, outside = (np.bincount(mask[where], minlength=256) for where in (truth, ~truth))
    bins = (levels * 255).astype(np.uint8)
    passing = levels >= min(2 * levels @ (inside + outside) / mask.size, 1)
    sizes = float(inside.sum()), float(outside.sum())
    hits, false_alarms = (np.bincount(bins, pixels, 256)[::-1].cumsum() for pixels in (inside, outside))
    adaptive = Counts(inside[passing].sum(keepdims=True), outside[passing].sum(keepdims=True), *sizes)
    return Counts(hits, false_alarms, *sizes), adaptive


def weighted_f(stretched: Array, truth: Array) -> float:
    """Margolin et al., 2014. Only the object's box needs the slow search for each pixel's nearest object pixel."""
    if not truth.any():
        return 0
    x, y, width, height = cv2.boundingRect(truth.astype(np.uint8))
    box = np.s_[max(y - 3, 0) : y + height + 3, max(x - 3, 0) : x + width + 3]
    missed, inside = 1 - stretched[box], truth[box]
    nearest = distance_transform_edt(~inside, return_distances=False, return_indices=True)
    smoothed = cv2.GaussianBlur(missed[tuple(nearest)], (7, 7), 5, borderType=cv2.BORDER_CONSTANT)
    hits = (1 - np.minimum(missed, smoothed)[inside]).sum()
    distance = cv2.distanceTransform((~truth).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    false_alarms = (stretched * (2 - np.exp2(distance / -5)))[~truth].sum()
    recall, precision = hits / inside.sum(), hits / (hits + false_alarms + _EPSILON)
    return float(2 * recall * precision / (recall + precision + _EPSILON))


def iou(a: Array, b: Array) -> float:
    return int(np.count_nonzero(a & b)) / max(1, int(np.count_nonzero(a | b)))


def boundary_iou(found: Array, truth: Array) -> float:
    """Cheng et al., 2021: the IoU of the bands just inside the two outlines."""
    width = _share_of_diagonal(_BAND, truth)
    return iou(_rim(found, width, frame=0), _rim(truth, width, frame=0))


def boundary_f(found: Array, truth: Array) -> float:
    """The harmonic mean of the shares of each outline that lie close to the other."""
    outlines = _rim(found, 1, frame=1), _rim(truth, 1, frame=1)
    if not (outlines[0].any() and outlines[1].any()):
        return float(np.array_equal(found, truth))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _share_of_diagonal(_TOLERANCE, truth) + 1,) * 2)
    precision, recall = (cv2.dilate(b.astype(np.uint8), disc)[a].mean() for a, b in (outlines, outlines[::-1]))
    return float(2 * precision * recall / (precision + recall + _EPSILON))


def _share_of_diagonal(share: float, picture: Array) -> int:
    return max(1, round(share * float(np.hypot(*picture.shape))))


def _rim(region: Array, width: int, frame: int) -> Array:
    """`frame` is what lies beyond the picture: with 0, its edge counts as an outline."""
    square = np.ones((2 * width + 1,) * 2, np.uint8)
    core = cv2.erode(region.astype(np.uint8), square, borderType=cv2.BORDER_CONSTANT, borderValue=(frame,))
    return np.asarray(region & (core == 0))
