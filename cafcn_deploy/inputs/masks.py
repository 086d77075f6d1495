"""Reads a drawn mask, however its maker stored foreground."""

from os import PathLike
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.decoders import open_image
from cafcn_deploy.inputs.folders import find_focus
from cafcn_deploy.inputs.photos import read_alpha
from cafcn_deploy.types import Array, Photo

IGNORED_LABEL = 255
"""What label maps give to pixels that nobody judged, such as the rim of an object in PASCAL VOC."""
IGNORED_COLOUR = 0xE0E0C0  # that label in VOC's palette
_HIGHEST_LABEL = 63  # beside white, a brighter level may as well be a second object
_MOST_LABELS, _REGION_SIDE, _NEARLY_PURE = 16, 9, 16


def read_mask(file: Photo) -> Array:
    """Return upright booleans, or refuse a mask whose foreground is a matter of opinion."""
    if isinstance(file, np.ndarray):
        return _from_array(file)
    with open_image(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if image.has_transparency_data and not image.mode.startswith("I"):
            rgba = np.asarray(image.convert("RGBA"))
            if rgba[..., 3].min() < rgba[..., 3].max():
                return _visible_foreground(rgba)
        return _foreground(image)


def read_reference_mask(photo: Photo) -> Array | None:
    """Which pixels of a reference are its object: its `<stem>.mask.png`, within its alpha. None if it has neither."""
    focus = find_focus(Path(photo)) if isinstance(photo, str | PathLike) else None
    alpha = read_alpha(photo)
    visible = None if alpha is None else alpha > alpha.max() // 2
    if focus is None:
        if visible is not None and not visible.any():
            raise InputError(f"{photo if isinstance(photo, str | PathLike) else 'a reference'}: wholly transparent")
        return visible
    mask = read_mask(focus)
    if visible is not None and visible.shape == mask.shape:
        mask = mask & visible
    if not mask.any():
        raise InputError(f"{focus}: it marks nothing")
    return mask


def pack_colours(rgb: Array) -> Array:
    """Each colour as the one number 0xRRGGBB."""
    return np.asarray(rgb[..., :3] @ np.array([1 << 16, 1 << 8, 1], np.int32))


def _from_array(values: Array) -> Array:
    if values.ndim != 2 or not values.size or values.dtype.kind not in "buif":
        raise InputError(f"a mask must be numbers of shape (height, width), not {values.dtype} of shape {values.shape}")
    try:
        return np.ascontiguousarray(_threshold(values))
    except ValueError as error:
        raise InputError(str(error)) from error


def _foreground(image: Image.Image) -> Array:
    if image.mode in ("1", "L", "I", "F") or image.mode.startswith("I;16"):
        return _threshold(np.asarray(image))
    colours = np.asarray(image.convert("RGBA"))[..., :3]
    if (colours == colours[..., :1]).all():
        return _threshold(colours[..., 0])
    labels = pack_colours(colours)
    if image.mode == "P":
        indices = np.asarray(image)
        labels = labels if (labels == 0).any() else np.where(indices == 0, 0, labels)
        judged = np.where(indices == IGNORED_LABEL, 0, labels)
        labels = judged if judged.any() else labels
    return _only_label(np.where(labels == IGNORED_COLOUR, 0, labels))


def _visible_foreground(rgba: Array) -> Array:
    """Alpha is the mask, unless what it leaves visible is itself a drawing of labels."""
    opaque = _threshold(rgba[..., 3])
    shown = rgba[opaque][:, :3]
    labels = np.unique(pack_colours(shown))
    if len(labels) == 1:
        return opaque
    black, white = np.mean(shown.max(1) < _NEARLY_PURE), np.mean(shown.min(1) > 255 - _NEARLY_PURE)
    if len(labels) > _MOST_LABELS and (black + white < 0.95 or min(black, white) < 0.02):  # a cut-out
        return opaque
    return _foreground(Image.fromarray(rgba[..., :3] * opaque[..., None]))


def _threshold(values: Array) -> Array:
    top = float(values.max())
    white = 1 if top <= 1 else 255 if top <= 255 else 65535
    if top == white > 1 and _has_labels_beside(values, white):
        return _only_label(np.where(values == white, 0, values))
    # In a label map every level covers whole regions, whereas a soft edge spreads thinly over many.
    is_label_map = top <= white / 2 or (white == 255 and _has_grey_region(values, top))
    return _only_label(values) if is_label_map else np.asarray(values > white / 2)


def _has_labels_beside(values: Array, white: int) -> bool:
    """Whether white means "ignore": all else is small labels. Soft edges and JPEG leave bright levels too."""
    judged = np.where(values == white, 0, values)
    return bool(0 < judged.max() <= _HIGHEST_LABEL and values.min() == 0 and _has_region(judged > 0, 3))


def _has_grey_region(values: Array, top: float) -> bool:
    counts = np.bincount(values.astype(np.uint8).ravel())
    if not 2 < np.count_nonzero(counts) <= _MOST_LABELS:
        return False
    greys = [level for level in np.flatnonzero(counts) if _NEARLY_PURE < level < top - _NEARLY_PURE]
    return any(_has_region(values == level, _REGION_SIDE) for level in greys)


def _has_region(pixels: Array, side: int) -> bool:
    return bool(cv2.erode(pixels.view(np.uint8), np.ones((side, side), np.uint8)).any())


def _only_label(labels: Array) -> Array:
    if (count := np.count_nonzero(np.unique(labels))) > 1:
        raise ValueError(f"the mask holds {count} labels; save the object as white on black")
    return np.asarray(labels > 0)
