"""COCO's compressed run-length code for a mask."""

from typing import Any

import numpy as np

from cafcn_deploy.results import Result
from cafcn_deploy.soft_mask import above, slices
from cafcn_deploy.types import Array, Box, Size


def encode_rle(crop: Array, box: Box, size: Size) -> dict[str, Any]:
    """`crop` is booleans that cover `box`, in a picture of `size`. Outside the box the mask is empty."""
    width, height = size
    columns, rows = np.nonzero(np.diff(crop.T, axis=1, prepend=False, append=False))
    changes = (columns + box[0]) * height + rows + box[1]
    # A run that leaves one column at the bottom and enters the next at the top is one run.
    places, repeats = np.unique(changes, return_counts=True)
    places = places[(repeats == 1) & (places < width * height)]
    counts = np.diff(places, prepend=0, append=width * height)
    return {"size": [height, width], "counts": _compress(counts)}


def mask_rle(result: Result) -> dict[str, Any]:
    """The pixels that count toward the result's `area`."""
    if result.box is None:
        return encode_rle(np.zeros((1, 1), bool), (0, 0, 1, 1), result.size)
    patch, place = result.soft_mask.patch()
    return encode_rle(above(patch[slices(result.box, place)], result.threshold).view(bool), result.box, result.size)


def _compress(counts: Array) -> str:
    """Signed numbers in pieces of five bits. From the fourth on, each is relative to the last but one."""
    values = counts.copy()
    values[3:] -= counts[1:-2]
    text = bytearray()
    for value in values.tolist():
        more = True
        while more:
            piece, value = value & 31, value >> 5
            more = value != (-1 if piece & 16 else 0)
            text.append(48 + piece + 32 * more)
    return text.decode()
