"""Puts labels onto the upright photo, when they were drawn on it sideways or at another size."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from cafcn_deploy.datasets.sample import Box
from cafcn_deploy.datasets.shapes import Size, bounds, corners
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.photos import SIDEWAYS, Header, read_header, turn_upright
from cafcn_deploy.types import Array


@dataclass(frozen=True)
class Placement:
    canvas: tuple[float, float]
    """The width and height that the labels' coordinates span."""
    size: Size
    """The upright photo's."""
    orientation: int = 1
    """The EXIF orientation that the labels still need."""

    def points(self, points: Array) -> Array:
        x, y = points.T
        width, height = self.canvas
        x = width - x if self.orientation in (2, 3, 7, 8) else x
        y = height - y if self.orientation in (3, 4, 6, 7) else y
        if self.orientation in SIDEWAYS:
            x, y, width, height = y, x, height, width
        return np.column_stack([x * (self.size[0] / width), y * (self.size[1] / height)])

    def box(self, box: Box) -> Box:
        return box if self.orientation == 1 and self.canvas == self.size else bounds(self.points(corners(box)))

    def mask(self, mask: Array) -> Array:
        pixels = turn_upright(np.ascontiguousarray(mask).view(np.uint8), self.orientation)
        if pixels.shape[::-1] != self.size:
            return np.asarray(cv2.resize(pixels * np.uint8(255), self.size) > 127)
        return pixels.astype(bool)


def place(canvas: Size, header: Header, as_stored: bool = False) -> Placement | None:
    """None if no turn or scale makes the canvas the photo. `as_stored` settles what the sizes leave open."""
    for orientation in (header.orientation, 1) if as_stored else (1, header.orientation):
        if _same_shape(canvas[::-1] if orientation in SIDEWAYS else canvas, header.size):
            return Placement(canvas, header.size, orientation)
    return None


def read_placed(read_mask: Callable[[], Array], photo: Path) -> Array:
    """A mask file's booleans, at its photo's upright size."""
    mask, header = read_mask(), read_header(photo)
    size = mask.shape[1], mask.shape[0]
    if placement := place(size, header):
        return placement.mask(mask)
    raise InputError(f"{photo}: the photo is {header.size} but its mask is {size}")


def _same_shape(one: Size, other: Size) -> bool:
    """Whether one is the other resized, to within rounding."""
    return abs(one[0] * other[1] - one[1] * other[0]) <= max(*one, *other)
