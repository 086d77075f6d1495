"""Reads a drawn mask, however its maker stored foreground."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from cafcn_deploy.inputs.photos import open_image
from cafcn_deploy.types import Array

_VOID_LABEL = 255  # PASCAL VOC's index for the uncertain rim of an object
_MOST_LABELS, _REGION_SIDE, _NEARLY_PURE = 16, 9, 16


def read_mask(path: Path) -> Array:
    """Return upright booleans, or refuse a file whose foreground is a matter of opinion."""
    with open_image(path) as opened:
        image = ImageOps.exif_transpose(opened)
        foreground = _foreground(image)
        if image.mode in ("RGBA", "LA") and (alpha := np.asarray(image.getchannel("A"))).min() < alpha.max():
            opaque = _threshold(alpha)
            if foreground.all() or not foreground.any():
                return opaque
            return foreground & opaque
        return foreground


def _foreground(image: Image.Image) -> Array:
    if image.mode in ("1", "L", "I", "F") or image.mode.startswith("I;16"):
        return _threshold(np.asarray(image))
    colours = np.asarray(image.convert("RGBA"))[..., :3]
    if (colours == colours[..., :1]).all():
        return _threshold(colours[..., 0])
    if image.mode == "P":
        labels = np.asarray(image)
        return _only_label(np.where(labels == _VOID_LABEL, 0, labels))
    return _only_label(colours @ np.array([1 << 16, 1 << 8, 1]))


def _threshold(values: Array) -> Array:
    top = float(values.max())
    white = 1 if top <= 1 else 255 if top <= 255 else 65535
    # In a label map every level covers whole regions, whereas a soft edge spreads thinly over many.
    is_label_map = top <= white / 2 or (white == 255 and _has_grey_region(values, top))
    return _only_label(values) if is_label_map else np.asarray(values > white / 2)


def _has_grey_region(values: Array, top: float) -> bool:
    counts = np.bincount(values.astype(np.uint8).ravel())
    if not 2 < np.count_nonzero(counts) <= _MOST_LABELS:
        return False
    square = np.ones((_REGION_SIDE, _REGION_SIDE), np.uint8)
    greys = [level for level in np.flatnonzero(counts) if _NEARLY_PURE < level < top - _NEARLY_PURE]
    return any(cv2.erode((values == level).view(np.uint8), square).any() for level in greys)


def _only_label(labels: Array) -> Array:
    if (count := np.count_nonzero(np.unique(labels))) > 1:
        raise ValueError(f"the mask holds {count} labels; save the object as white on black")
    return np.asarray(labels > 0)
