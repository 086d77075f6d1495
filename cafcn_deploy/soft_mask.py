"""A probability mask that is kept small, and enlarged only where it is not zero."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from cafcn_deploy.types import Array, Box, Pixels, Size


@dataclass(frozen=True, eq=False)
class SoftMask:
    """`pixels` hold the probability times 255, stretched over `window`. Outside the window it is zero."""

    pixels: Pixels
    window: Box
    """It may reach past the picture's edges."""
    size: Size
    """The picture's."""
    refined: bool = False
    """Whether it has been fitted to the picture's edges."""

    @classmethod
    def whole(cls, pixels: Pixels, size: Size) -> "SoftMask":
        return cls(pixels, (0, 0, *size), size)

    @property
    def frame(self) -> Box:
        """The whole picture."""
        return (0, 0, *self.size)

    def emptied(self) -> "SoftMask":
        return SoftMask(np.zeros_like(self.pixels), self.window, self.size)

    def patch(self) -> tuple[Pixels, Box]:
        """The part of the full-size mask that is not all zero, and where it lies. It is empty if the mask is."""
        x, y, width, height = cv2.boundingRect(self.pixels)
        if not width:
            return np.zeros((0, 0), np.uint8), (0, 0, 0, 0)
        columns, left, across = _aligned(x, width, self.pixels.shape[1], self.window[2])
        rows, top, down = _aligned(y, height, self.pixels.shape[0], self.window[3])
        enlarged = np.asarray(cv2.resize(self.pixels[rows, columns], (across, down)), np.uint8)
        place = (self.window[0] + left, self.window[1] + top, across, down)
        visible = intersection(place, self.frame)
        return enlarged[slices(visible, place)], visible

    def full(self) -> Pixels:
        """The mask at the picture's size."""
        patch, place = self.patch()
        if place == self.frame:
            return np.ascontiguousarray(patch)
        mask = np.zeros(self.size[::-1], np.uint8)
        mask[slices(place)] = patch
        return mask

    def resized(self, size: Size) -> Pixels:
        """The mask of the whole picture, at another size."""
        return reproject(self.pixels, self.window, self.frame, size)


def above(mask: Pixels, threshold: float) -> Pixels:
    """1 where the probability is above the threshold, and 0 elsewhere."""
    return np.asarray(cv2.threshold(mask, 255 * threshold, 1, cv2.THRESH_BINARY)[1], np.uint8)


def intersection(first: Box, second: Box) -> Box:
    """All zeros if the boxes do not meet."""
    left, top = max(first[0], second[0]), max(first[1], second[1])
    right = min(first[0] + first[2], second[0] + second[2])
    bottom = min(first[1] + first[3], second[1] + second[3])
    return (left, top, right - left, bottom - top) if right > left and bottom > top else (0, 0, 0, 0)


def box_iou(first: Box, second: Box) -> float:
    _, _, width, height = intersection(first, second)
    return width * height / (first[2] * first[3] + second[2] * second[3] - width * height)


def slices(box: Box, within: Box = (0, 0, 0, 0)) -> tuple[slice, slice]:
    """The rows and columns of `box`, in an array that covers `within`."""
    left, top = box[0] - within[0], box[1] - within[1]
    return slice(top, top + box[3]), slice(left, left + box[2])


def reproject(values: Array, window: Box, target: Box, size: Size) -> Array:
    """A map that covers `window`, as a map of `size` that covers `target`. It is zero outside the window."""
    if window == target:
        return values if values.shape[1::-1] == size else np.asarray(cv2.resize(values, size))
    across, down = size[0] / target[2], size[1] / target[3]
    left, top = (window[0] - target[0]) * across, (window[1] - target[1]) * down
    width, height = window[2] * across, window[3] * down
    scale_x, scale_y = width / values.shape[1], height / values.shape[0]
    move = np.array([[scale_x, 0, left + (scale_x - 1) / 2], [0, scale_y, top + (scale_y - 1) / 2]])
    warped = np.asarray(cv2.warpAffine(values, move, size, borderMode=cv2.BORDER_REPLICATE))
    covered = (round(left), round(top), max(1, round(width)), max(1, round(height)))
    inside = slices(intersection(covered, (0, 0, *size)))
    projected = np.zeros_like(warped)
    projected[inside] = warped[inside]
    return projected


def _aligned(start: int, count: int, cells: int, length: int) -> tuple[slice, int, int]:
    """Along one axis: the cells to enlarge, and their first pixel and number of pixels.

    The cut falls where a cell's edge is also a pixel's, so the part is enlarged just as the whole would be.
    """
    step = cells // math.gcd(cells, length)
    first = max(0, start - 1) // step * step
    last = min(cells, math.ceil((start + count + 1) / step) * step)
    return slice(first, last), first * length // cells, (last - first) * length // cells
