"""Outlines and run-length codes, turned into masks."""

import math
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from cafcn_deploy.datasets.sample import Box
from cafcn_deploy.inputs.decoders import MAX_PIXELS
from cafcn_deploy.types import Array

Size = tuple[int, int]
_ELLIPSE_CORNERS = 90


def as_points(coordinates: Any) -> Array:
    """[N, 2] from pairs, or from x and y in turn."""
    points = np.asarray(coordinates, np.float64).reshape(-1, 2)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a number")
    return points


def corners(box: Sequence[float]) -> Array:
    x, y, width, height = box
    return as_points([x, y, x + width, y, x + width, y + height, x, y + height])


def ellipse(centre: Any, radii: Any) -> Array:
    angles = np.linspace(0, 2 * np.pi, _ELLIPSE_CORNERS, endpoint=False)
    return as_points(np.column_stack([np.cos(angles), np.sin(angles)]) * radii + centre)


def rotated(points: Array, degrees: float, about: Any = None) -> Array:
    """Clockwise, about the points' middle unless told otherwise."""
    about = points.mean(0) if about is None else about
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    return as_points((points - about) @ np.array([[cos, sin], [-sin, cos]]) + about) if degrees else points


def bounds(points: Array) -> Box:
    (left, top), (right, bottom) = points.min(0).tolist(), points.max(0).tolist()
    return left, top, right - left, bottom - top


def mask_bounds(mask: Array) -> Box:
    x, y, width, height = cv2.boundingRect(np.ascontiguousarray(mask).view(np.uint8))
    return x, y, width, height


def encloses_area(outline: Array) -> bool:
    """False for a point or a straight line, which a slip of the mouse leaves."""
    x, y = (outline - outline[:1]).T
    return bool(np.any(x[:-1] * y[1:] != x[1:] * y[:-1]))


def fill(outline: Array, size: Size) -> Array:
    """The pixels whose centres are inside. OpenCV and Pillow also draw the outline, which fattens small objects."""
    width, height = size
    start, end = outline, np.roll(outline, -1, axis=0)
    first, last = np.ceil(np.sort([start[:, 1], end[:, 1]], axis=0) - 0.5).clip(0, height).astype(int)
    counts = last - first
    edges = np.repeat(np.arange(len(outline)), counts)
    rows = np.arange(len(edges)) - np.repeat(np.cumsum(counts) - last, counts)
    (x0, y0), (x1, y1) = start[edges].T, end[edges].T
    columns = np.ceil(x0 + (rows + 0.5 - y0) * (x1 - x0) / (y1 - y0) - 0.5).clip(0, width).astype(int)
    # Each row is crossed an even number of times, so the crossings in order are where the runs start and stop.
    return expand_runs(np.diff(np.sort(rows * width + columns), prepend=0, append=width * height), (height, width))


def expand_runs(runs: Any, shape: tuple[int, int]) -> Array:
    """A mask from the lengths of its runs along the rows, background first."""
    lengths = np.asarray(runs, np.int64)
    if lengths.sum() != shape[0] * shape[1] or shape[0] * shape[1] > MAX_PIXELS:
        raise ValueError("its run lengths do not add up to its size")
    return np.repeat(np.arange(len(lengths)) % 2 == 1, lengths).reshape(shape)


def paste(patch: Array, left: int, top: int, size: Size) -> Array:
    mask = np.zeros(size[::-1], bool)
    rows, columns = np.nonzero(patch)
    rows, columns = rows + top, columns + left
    inside = (rows >= 0) & (rows < size[1]) & (columns >= 0) & (columns < size[0])
    mask[rows[inside], columns[inside]] = True
    return mask
