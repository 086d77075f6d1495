"""Redraws a mask's outline at a higher resolution, and tidies it.

The matcher is given the picture itself as its reference, and looks at the object part by part.
"""

from dataclasses import replace

import cv2
import numpy as np

from cafcn_deploy.bundle.cells import Memory
from cafcn_deploy.inference.matcher import Matcher
from cafcn_deploy.inference.windows import Regions, tiles, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.soft_mask import SoftMask, above, reproject
from cafcn_deploy.types import Array, Box

_CONTEXT = 0.25
_TILES_A_SIDE = 2
_LEAST_TILE = 160  # in the photo's pixels: a smaller one shows nothing new
_SIDE = 320
_FIRST_WEIGHT, _SECOND_WEIGHT = 0.1, 0.9
_MOST_LOGIT = 5.0
_SPECK, _HOLE = 0.01, 0.01  # of the object's area
_EDGE = 0.016  # of the mask's side: how far from the outline a pixel may stay in doubt
_DOUBTFUL_HOLE = 0.25  # the mean probability from which a hole of any size is filled


def look_again(matcher: Matcher, photo: LoadedPhoto, mask: SoftMask) -> SoftMask:
    regions = Regions(mask)
    if not len(regions):
        return mask
    window = window_around(regions.extent(np.ones(len(regions), bool)), photo.size, _CONTEXT)

    def over(part: Box, side: int) -> Array:
        return reproject(mask.pixels, mask.window, part, (side, side)) / np.float32(255)

    memory = Memory([matcher.cells(matcher.look(photo, window), over(window, 64))])
    side = max(np.sqrt(window[2] * window[3]) / _TILES_A_SIDE, _LEAST_TILE)
    parts = [(window[0] + x, window[1] + y, width, height) for x, y, width, height in tiles(window[2:], side)]
    first = _logits(over(window, _SIDE))
    total, weight = 1e-3 * first, np.full_like(first, 1e-3)
    for part in parts:
        prior = over(part, 64)
        if prior.min() < 0.5 < prior.max():
            look = matcher.look(photo, part)
            bank = matcher.make_bank(memory, True, matcher.cells(look, prior), prior)
            seen = _logits(matcher.decode(look, bank).mask.pixels / np.float32(255))
            taper = _taper(len(seen))
            total += reproject(seen * taper, part, window, (_SIDE, _SIDE))
            weight += reproject(taper, part, window, (_SIDE, _SIDE))
    logits = _FIRST_WEIGHT * first + _SECOND_WEIGHT * total / weight
    return replace(mask, pixels=(255.5 / (1 + np.exp(-logits))).astype(np.uint8), window=window)


def tidy(mask: SoftMask) -> SoftMask:
    """Without specks, and without holes that are tiny or that the model doubts. Only its edge stays soft."""
    inside = above(mask.pixels, 0.5)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(inside)
    sizes = stats[:, cv2.CC_STAT_AREA]
    kept = sizes >= _SPECK * sizes[1:].max(initial=0)
    kept[0] = False
    inside = kept.take(np.asarray(labels, np.int32)).view(np.uint8)

    # The border joins all that is open to the outside.
    _, labels, stats, _ = cv2.connectedComponentsWithStats(np.pad(1 - inside, 1, constant_values=1), connectivity=4)
    outside, labels, sizes = labels[0, 0], labels[1:-1, 1:-1], stats[:, cv2.CC_STAT_AREA]
    means = np.bincount(labels.ravel(), mask.pixels.ravel(), len(sizes)) / (255 * sizes.clip(min=1))
    filled = (sizes < _HOLE * cv2.countNonZero(inside)) | (means > _DOUBTFUL_HOLE)
    filled[[0, outside]] = True, False
    solid = filled.take(np.asarray(labels, np.int32)).view(np.uint8) * np.uint8(255)

    reach = np.ones((2 * max(1, round(_EDGE * len(solid))) + 1,) * 2, np.uint8)
    pixels = np.where(solid == above(mask.pixels, 0.5) * np.uint8(255), mask.pixels, solid)
    return replace(mask, pixels=pixels.clip(cv2.erode(solid, reach), cv2.dilate(solid, reach)))


def _logits(probability: Array) -> Array:
    return np.asarray(np.log((probability + 1e-3) / (1.001 - probability)).clip(-_MOST_LOGIT, _MOST_LOGIT))


def _taper(side: int) -> Array:
    """A look is least sure at its borders."""
    ramp = np.minimum(np.arange(1, side + 1), np.arange(side, 0, -1)).clip(max=side // 8).astype(np.float32)
    return np.asarray(np.outer(ramp, ramp) / ramp.max() ** 2)
