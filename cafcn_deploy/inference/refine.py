"""Moves a coarse mask's edge onto the photo's own edge, at the photo's full size.

Near the edge, the colours that the mask calls object and background give a local linear discriminant. Its
coefficients vary smoothly, so they are fitted on a small copy and then applied to every pixel of the photo. Where
the two sides look alike the discriminant vanishes, and the mask stays where the network put it.
"""

from itertools import product

import cv2
import numpy as np

from cafcn_deploy.inputs.photos import shrink
from cafcn_deploy.soft_mask import SoftMask, intersection, reproject, slices
from cafcn_deploy.types import Array, Pixels

_SIDE = 192
_WINDOW = 5  # in pixels of the small copy
_NOISE = 12.0**2  # the variance, in grey levels, that is never taken for a difference
_EVIDENCE = 0.3  # neighbouring pixels are not independent witnesses
_MOST_EVIDENCE = 3.0  # in logits: colour alone cannot overturn what the network is sure of
_CONTRAST = 2.5
_TILE = 128


def refine_mask(mask: SoftMask, photo: Pixels) -> SoftMask:
    """The mask at full size, within its window."""
    window = intersection(mask.window, mask.frame)
    if not window[2]:
        return mask
    height, width = mask.pixels.shape
    small = reproject(mask.pixels, mask.window, window, (width, height))
    return SoftMask(refine(small, photo[slices(window)]), window, mask.size, refined=True)


def refine(mask: Pixels, photo: Pixels) -> Pixels:
    probability = np.asarray(cv2.resize(mask, (_SIDE, _SIDE))).astype(np.float32) / 255
    prior = np.log((probability + 0.002) / (1.002 - probability))
    coefficients = _discriminant(shrink(photo, _SIDE).astype(np.float32), probability)

    height, width = photo.shape[:2]
    doubtful = (np.abs(prior) < _MOST_EVIDENCE + 2.5).view(np.uint8)
    refined = np.asarray(cv2.resize((prior > 0).view(np.uint8) * np.uint8(255), (width, height)), np.uint8)
    across, down = _SIDE / width, _SIDE / height
    for top, left in product(range(0, height, _TILE), range(0, width, _TILE)):
        rows = slice(max(0, int(top * down) - 1), int((top + _TILE) * down) + 2)
        columns = slice(max(0, int(left * across) - 1), int((left + _TILE) * across) + 2)
        if doubtful[rows, columns].any():
            tile = photo[top : top + _TILE, left : left + _TILE]
            to_small = np.array([[across, 0, (left + 0.5) * across - 0.5], [0, down, (top + 0.5) * down - 0.5]])
            enlarged = (_sample(plane, to_small, tile) for plane in (coefficients, prior))
            refined[top : top + _TILE, left : left + _TILE] = _posterior(tile, *enlarged)
    return refined


def _discriminant(colour: Array, probability: Array) -> Array:
    """[H, W, 4]: the affine function of RGB that gives the log likelihood ratio of object to background."""

    def local_mean(values: Array) -> Array:
        return np.asarray(cv2.blur(cv2.blur(values, (_WINDOW, _WINDOW)), (_WINDOW, _WINDOW)))

    means, spread, seen = [], np.float32(_NOISE), np.float32(1)
    for share in (probability, 1 - probability):
        weight = cv2.cvtColor(share**4, cv2.COLOR_GRAY2RGB)  # only what the mask is sure of
        mass = local_mean(weight) + 1e-4
        means.append(local_mean(weight * colour) / mass)
        spread = spread + np.abs(local_mean(weight * colour * colour) / mass - means[-1] ** 2) / 2
        seen = seen * np.minimum(mass * 50, 1)
    slope = _EVIDENCE * seen * (means[0] - means[1]) / spread
    return np.dstack([slope, -_channel_sum(slope * (means[0] + means[1]) / 2)])


def _posterior(colour: Pixels, coefficients: Array, prior: Array) -> Array:
    """The probability times 255, ready to be truncated."""
    coefficients *= cv2.cvtColor(colour.astype(np.float32), cv2.COLOR_RGB2RGBA)  # whose fourth channel is 1
    evidence = (coefficients.reshape(-1, 4) @ np.ones(4, np.float32)).reshape(prior.shape)
    logits = prior + evidence.clip(-_MOST_EVIDENCE, _MOST_EVIDENCE)
    return np.asarray(128 + 127.5 * np.tanh(_CONTRAST / 2 * logits))


def _channel_sum(planes: Array) -> Array:
    return np.asarray(planes[..., 0] + planes[..., 1] + planes[..., 2])


def _sample(plane: Array, to_plane: Array, like: Array) -> Array:
    flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
    return np.asarray(cv2.warpAffine(plane, to_plane, like.shape[1::-1], flags=flags, borderMode=cv2.BORDER_REPLICATE))
