"""How much a source's picture has changed since its last frame."""

import cv2
import numpy as np

from cafcn_deploy.types import Array, Pixels

CELLS = 32  # change is judged on this grid, which averages sensor noise away
NOISE, MOTION, JUMP = 3.0, 12.0, 40.0  # a cell's change in grey levels


def cell_colours(pixels: Pixels) -> Array:
    """The mean colour of each cell of a square picture."""
    while len(pixels) % (2 * CELLS) == 0:  # halving is several times quicker than any other average
        pixels = np.asarray(cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.uint8)
    return np.asarray(cv2.resize(pixels, (CELLS, CELLS), interpolation=cv2.INTER_AREA), np.float32)


def cell_change(before: Array | None, now: Array) -> Array:
    """Each cell's change in grey levels. Everything is new in a first frame."""
    if before is None:
        return np.full((CELLS, CELLS), 255, np.float32)
    return np.asarray(np.abs(now - before).max(-1))
