"""The measures of saliency, which give PySODMetrics' values several times faster, and those that look at edges."""

from dataclasses import dataclass
from itertools import product

import cv2
import numpy as np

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


def s_measure(stretched: Array, truth: Array) -> float:
    """Fan et al., 2017: half for how uniform object and background are, half for the structure of four quarters."""
    share = truth.mean()
    if share in (0, 1):
        return float(stretched.mean() if share else 1 - stretched.mean())
    uniformity = share * _uniformity(stretched[truth]) + (1 - share) * _uniformity(1 - stretched[~truth])
    row, column = (round(indices.mean()) + 1 for indices in np.nonzero(truth))
    quarters = product((np.s_[:row], np.s_[row:]), (np.s_[:column], np.s_[column:]))
    structure = sum(truth[at].size * _similarity(stretched[at], truth[at]) for at in quarters if truth[at].size)
    return max(0.0, float(uniformity + structure / truth.size) / 2)


def _uniformity(values: Array) -> float:
    mean, spread = values.mean(), values.std(ddof=1) if values.size > 1 else 0
    return float(2 * mean / (mean**2 + 1 + spread + _EPSILON))


def _similarity(predicted: Array, truth: Array) -> float:
    """SSIM without its constants."""
    x, y = predicted.mean(), truth.mean()
    across, down = predicted - x, truth - y
    pixels = truth.size - 1 + _EPSILON
    agreement = 4 * x * y * (across * down).sum() / pixels
    most = (x**2 + y**2) * ((across**2).sum() + (down**2).sum()) / pixels
    return float(agreement / (most + _EPSILON) if agreement else most == 0)


def weighted_f(stretched: Array, truth: Array) -> float:
    """Margolin et al., 2014."""
    if not truth.any():
        return 0
    x, y, width, height = cv2.boundingRect(truth.astype(np.uint8))
    box = np.s_[max(y - 3, 0) : y + height + 3, max(x - 3, 0) : x + width + 3]
    missed, inside = 1 - stretched[box], truth[box]
    smoothed = cv2.GaussianBlur(_spread_out(missed, inside), (7, 7), 5, borderType=cv2.BORDER_CONSTANT)
    hits = (1 - np.minimum(missed, smoothed)[inside]).sum()
    distance = cv2.distanceTransform((~truth).astype(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    false_alarms = (stretched * (2 - np.exp2(distance / -5)))[~truth].sum()
    recall, precision = hits / inside.sum(), hits / (hits + false_alarms + _EPSILON)
    return float(2 * recall * precision / (recall + precision + _EPSILON))


def _spread_out(values: Array, inside: Array) -> Array:
    """Each pixel that the blur reaches from the object takes the value of the object's nearest pixel."""
    spread, padded = values.copy(), np.pad(inside, 4)
    rows, columns = np.nonzero(cv2.dilate(inside.astype(np.uint8), np.ones((7, 7), np.uint8)) > inside)
    # Ties go to the left and then up, as in SciPy, which PySODMetrics uses.
    for right, down in sorted(product(range(-4, 5), repeat=2), key=lambda step: step[0] ** 2 + step[1] ** 2):
        hit = padded[rows + down + 4, columns + right + 4]
        spread[rows[hit], columns[hit]] = values[rows[hit] + down, columns[hit] + right]
        rows, columns = rows[~hit], columns[~hit]
    return spread


def iou(a: Array, b: Array) -> float:
    return int(np.count_nonzero(a & b)) / max(1, int(np.count_nonzero(a | b)))


def boundary_iou(found: Array, truth: Array) -> float:
    """Cheng et al., 2021: the IoU of the bands just inside the two outlines."""
    width = _share_of_diagonal(_BAND, truth)
    return iou(_rim(found, width, frame=0), _rim(truth, width, frame=0))


def boundary_f(found: Array, truth: Array, tolerance: float = _TOLERANCE) -> float:
    """The harmonic mean of the shares of each outline that lie close to the other."""
    outlines = _rim(found, 1, frame=1), _rim(truth, 1, frame=1)
    if not (outlines[0].any() and outlines[1].any()):
        return float(np.array_equal(found, truth))
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * _share_of_diagonal(tolerance, truth) + 1,) * 2)
    precision, recall = (cv2.dilate(b.astype(np.uint8), disc)[a].mean() for a, b in (outlines, outlines[::-1]))
    return float(2 * precision * recall / (precision + recall + _EPSILON))


def _share_of_diagonal(share: float, picture: Array) -> int:
    return max(1, round(share * float(np.hypot(*picture.shape))))


def _rim(region: Array, width: int, frame: int) -> Array:
    """`frame` is what lies beyond the picture: with 0, its edge counts as an outline."""
    square = np.ones((2 * width + 1,) * 2, np.uint8)
    core = cv2.erode(region.astype(np.uint8), square, borderType=cv2.BORDER_CONSTANT, borderValue=(frame,))
    return np.asarray(region & (core == 0))
