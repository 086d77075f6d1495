"""Measures a mask: its area, its box, and the separate instances in it."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from cafcn_deploy.soft_mask import SoftMask, above, slices
from cafcn_deploy.types import Array, Box, Pixels

# A speck is a region under the first share of the mask's window, or under both of the other two.
_ALWAYS_SPECK, _SPECK_OF_WINDOW, _SPECK_OF_LARGEST = 0.0005, 0.003, 0.03


@dataclass(frozen=True)
class Instance:
    """One connected region of a mask."""

    box: Box
    area: float
    """Its share of the picture."""
    score: float
    """The result's score, times the region's mean probability."""
    id: int | None = None
    """In a stream, a number that stays with it from frame to frame."""

    def as_record(self) -> dict[str, Any]:
        record = {"box": self.box, "area": round(self.area, 6), "score": round(self.score, 4)}
        return record if self.id is None else record | {"id": self.id}


@dataclass(frozen=True)
class Extent:
    """The pixels of a mask that are above the threshold."""

    area: float = 0.0
    box: Box | None = None
    instances: tuple[Instance, ...] = ()


def measure(mask: SoftMask, threshold: float, score: float) -> Extent:
    patch, place = mask.patch()
    if not patch.size:
        return Extent()
    inside = above(patch, threshold)
    x, y, width, height = cv2.boundingRect(inside)
    if not width:
        return Extent()
    crop, box = slices((x, y, width, height)), (place[0] + x, place[1] + y, width, height)
    pixels = mask.size[0] * mask.size[1]
    area = cv2.countNonZero(inside[crop]) / pixels
    if _is_one_region(mask, threshold):  # the usual case, which the small mask settles far sooner
        mean = cv2.mean(mask.pixels, above(mask.pixels, threshold))[0]
        return Extent(area, box, (Instance(box, area, score * mean / 255),))
    instances = [
        Instance((box[0] + part[0], box[1] + part[1], *part[2:]), count / pixels, score * mean / 255)
        for part, count, mean in _regions(patch[crop], inside[crop], mask.window[2] * mask.window[3])
    ]
    return Extent(area, box, tuple(instances))


def instance_pixels(mask: SoftMask, threshold: float, instances: tuple[Instance, ...]) -> list[Array]:
    """For each instance, booleans that cover its box."""
    patch, place = mask.patch()
    crops = []
    for instance in instances:
        inside = above(patch[slices(instance.box, place)], threshold)
        count = round(instance.area * mask.size[0] * mask.size[1])
        if cv2.countNonZero(inside) == count:
            crops.append(inside.view(bool))
        else:  # other regions reach into its box
            _, labels, stats, _ = cv2.connectedComponentsWithStats(inside)
            crops.append(labels == 1 + np.abs(stats[1:, cv2.CC_STAT_AREA] - count).argmin())
    return crops


def _is_one_region(mask: SoftMask, threshold: float) -> bool:
    x, y, width, height = mask.window
    in_view = x >= 0 and y >= 0 and x + width <= mask.size[0] and y + height <= mask.size[1]
    if not in_view or mask.pixels.shape[0] >= height or mask.pixels.shape[1] >= width:
        return False
    return cv2.connectedComponents(above(mask.pixels, threshold), connectivity=4)[0] == 2


def _regions(probability: Pixels, inside: Pixels, window_area: int) -> list[tuple[Box, int, float]]:
    """The box, pixel count and mean of each region that is no speck, the largest first."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats(inside)
    counts = stats[1:, cv2.CC_STAT_AREA]
    largest = counts.max()
    speck = max(_ALWAYS_SPECK * window_area, min(_SPECK_OF_WINDOW * window_area, _SPECK_OF_LARGEST * largest))
    regions = []
    for label in 1 + np.flatnonzero(counts >= min(speck, largest)):
        x, y, width, height, count = stats[label].tolist()
        crop = slices((x, y, width, height))
        mean = cv2.mean(probability[crop], (labels[crop] == label).view(np.uint8))[0]
        regions.append(((x, y, width, height), count, mean))
    return sorted(regions, key=lambda region: -region[1])
