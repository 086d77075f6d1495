"""Chooses the parts of a picture that the matcher looks at."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from cafcn_deploy.soft_mask import SoftMask, above, intersection
from cafcn_deploy.types import Array, Box, Size

CONTEXT = 0.85
"""A window is wider and higher than its object by this many times the object's size, as in training."""
LEAST_SIDE = 64
_ONE_OBJECT = 0.4
_TILE_OVERLAP = 0.15


def window_around(extent: Array, size: Size, context: float = CONTEXT) -> Box:
    """The window for an `extent`, which is a centre and then a width and height. It slides to fit the picture."""
    sides = np.minimum(np.maximum(extent[2:] + context * math.sqrt(extent[2] * extent[3]), LEAST_SIDE), size).round()
    corner = np.clip(extent[:2] - sides / 2, 0, size - sides).round()
    return int(corner[0]), int(corner[1]), int(sides[0]), int(sides[1])


def extent_of(box: Sequence[float]) -> Array:
    x, y, width, height = box
    return np.array([x + width / 2, y + height / 2, width, height])


def union(boxes: Sequence[Box]) -> Box:
    left, top = min(box[0] for box in boxes), min(box[1] for box in boxes)
    return left, top, max(box[0] + box[2] for box in boxes) - left, max(box[1] + box[3] for box in boxes) - top


def merge_overlapping(windows: Sequence[Box]) -> list[Box]:
    """Windows that mostly overlap show parts of one object, and become one."""
    kept: list[Box] = []
    for window in windows:
        for index, other in enumerate(kept):
            _, _, width, height = intersection(window, other)
            if width * height > _ONE_OBJECT * min(window[2] * window[3], other[2] * other[3]):
                kept[index] = union([window, other])
                break
        else:
            kept.append(window)
    return kept


def tiles(size: Size, side: float) -> list[Box]:
    """Overlapping windows of about this side that cover the picture."""
    spans = []
    for length in size:
        count = max(1, round(length / side))
        span = math.ceil(length / (count - (count - 1) * _TILE_OVERLAP))
        spans.append([(round(start), span) for start in np.linspace(0, length - span, count)])
    return [(x, y, width, height) for y, height in spans[1] for x, width in spans[0]]


class Regions:
    """A mask's connected regions above a threshold, the heaviest first."""

    def __init__(self, mask: SoftMask, threshold: float = 0.5) -> None:
        count, self._labels, stats, _ = cv2.connectedComponentsWithStats(above(mask.pixels, threshold))
        masses = np.bincount(self._labels.ravel(), mask.pixels.ravel(), count)[1:] if count > 2 else np.ones(count - 1)
        self._order = np.argsort(-masses, kind="stable")
        self.masses = masses[self._order]
        """Only their ratios mean anything."""
        scale = np.array(mask.window[2:]) / mask.pixels.shape[::-1]
        self.boxes = stats[1:, :4][self._order] * np.tile(scale, 2) + [*mask.window[:2], 0, 0]
        """x, y, width and height in the picture's pixels, as floats."""

    def __len__(self) -> int:
        return len(self._order)

    def cells(self, chosen: Array) -> Array:
        """1 on the mask's grid within the regions that the booleans choose."""
        table = np.zeros(len(self) + 1, np.uint8)
        table[1 + self._order[chosen]] = 1
        return np.take(table, np.asarray(self._labels, np.int32))

    def extent(self, chosen: Array) -> Array:
        boxes = self.boxes[chosen]
        low, high = boxes[:, :2].min(0), (boxes[:, :2] + boxes[:, 2:]).max(0)
        return np.concatenate([(low + high) / 2, high - low])
