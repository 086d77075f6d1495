"""Measures a mask: its area, its box, and the separate instances in it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2

from cafcn_deploy.soft_mask import SoftMask, above, slices
from cafcn_deploy.types import Array, Box, Pixels

# A speck is a region under the first share of the mask's window, or under both of the other two.
_ALWAYS_SPECK, _SPECK_OF_WINDOW, _SPECK_OF_LARGEST = 0.0005, 0.003, 0.03
_MEAN_SAMPLES = 10_000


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


class _Region(NamedTuple):
    box: Box
    pixels: Array
    """Booleans that cover the box."""
    area: int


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
    regions, window = _regions(inside[crop]), mask.window[2] * mask.window[3]
    largest = regions[0].area
    speck = max(_ALWAYS_SPECK * window, min(_SPECK_OF_WINDOW * window, _SPECK_OF_LARGEST * largest))
    instances = []
    for region in regions:
        if region.area >= min(speck, largest):
            x, y, width, height = region.box
            own_score = score * _mean(patch[crop], region)
            instances.append(Instance((box[0] + x, box[1] + y, width, height), region.area / pixels, own_score))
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
            crops.append(next(region.pixels for region in _regions(inside) if region.pixels.shape == inside.shape))
    return crops


def _is_one_region(mask: SoftMask, threshold: float) -> bool:
    x, y, width, height = mask.window
    in_view = x >= 0 and y >= 0 and x + width <= mask.size[0] and y + height <= mask.size[1]
    if not in_view or mask.pixels.shape[0] >= height or mask.pixels.shape[1] >= width:
        return False
    return cv2.connectedComponents(above(mask.pixels, threshold), connectivity=4)[0] == 2


def _regions(inside: Pixels) -> list[_Region]:
    """The connected regions, the largest first. Tracing them is several times quicker than labelling every pixel."""
    contours, hierarchy = cv2.findContours(inside, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    regions = []
    for contour, links in zip(contours, hierarchy[0], strict=True):
        if links[3] < 0:  # not a hole
            x, y, width, height = cv2.boundingRect(contour)
            filled = inside[y : y + height, x : x + width].copy()
            seed = (contour[0, 0] - (x, y)).tolist()
            count = cv2.floodFill(filled, None, seed, (2,), flags=8)[0]
            regions.append(_Region((x, y, width, height), filled == 2, count))
    return sorted(regions, key=lambda region: -region.area)


def _mean(probability: Pixels, region: _Region) -> float:
    """A large region is sampled."""
    step = 1 + int(math.sqrt(region.area / _MEAN_SAMPLES))
    values = probability[slices(region.box)]
    sampled = values[::step, ::step][region.pixels[::step, ::step]]
    return float((sampled if sampled.size else values[region.pixels]).mean()) / 255
