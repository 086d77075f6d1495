"""Turns reference photos into a bank: "find this object"."""

from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from os import PathLike
from pathlib import Path

import cv2
import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.model import SEARCH_PRIOR, Bank, Encoded, Inference, log_odds
from cafcn_deploy.inputs.folders import FOCUS_SUFFIX, spread
from cafcn_deploy.inputs.masks import read_mask
from cafcn_deploy.inputs.photos import read_full, read_picture
from cafcn_deploy.types import Photo, Picture

_MARGIN = 0.15
_GREY = 128


def reference_bank(inference: Inference, photos: Sequence[Photo], capacity: int, pool: Executor) -> Bank:
    """A reference that cannot be read is an error: without it, every result would change."""
    if not len(photos):
        raise InputError("references need at least one photo")

    def encode(index: int) -> Encoded:
        return inference.encode([read_reference(photos[index], inference.manifest.input_size)])

    encoded = list(pool.map(encode, spread(len(photos), capacity)))
    bank = inference.make_bank([inference.summaries(one)[0] for one in encoded], SEARCH_PRIOR)
    if len(encoded) == 1 or not inference.manifest.judges_presence:
        return bank
    scores = [inference.decode(one, bank, [""], [member])[0].score for member, one in enumerate(encoded)]
    return replace(bank, agreement=log_odds(float(np.median(scores))))


def read_reference(photo: Photo, side: int) -> Picture:
    """With a `<stem>.mask.png` beside it, the object that it marks is cut out onto plain grey."""
    if not isinstance(photo, str | PathLike):
        return read_picture(photo, side)
    focus = Path(photo).parent / (Path(photo).stem + FOCUS_SUFFIX)
    if not focus.exists():
        return read_picture(photo, side)
    pixels, mask = read_full(photo), read_mask(focus)
    if mask.shape != pixels.shape[:2]:
        raise InputError(f"{focus}: it is {mask.shape[::-1]}, but its photo is {pixels.shape[1::-1]}")
    if not mask.any():
        raise InputError(f"{focus}: it marks nothing")
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    crop = np.s_[y : y + height, x : x + width]
    cut = np.where(mask[crop][..., None], pixels[crop], np.uint8(_GREY))
    span = round(max(width, height) * (1 + 2 * _MARGIN))
    margins = [((span - length) // 2,) * 2 for length in (height, width)]
    return read_picture(np.pad(cut, [*margins, (0, 0)], constant_values=_GREY), side)
