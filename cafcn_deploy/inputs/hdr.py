"""Brings HDR video, which phones record by default, down to sRGB. FFmpeg's own mapping takes seconds to set up."""

from functools import cache

import cv2
import numpy as np

from cafcn_deploy.types import Array, Pixels

PQ, HLG = 16, 18
"""The transfer functions' codes in H.273."""
_WHITE_NITS = 203  # BT.2408
_KNEE = 0.5  # of white; highlights above it are rolled off
_BT2020_TO_709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


def tone_map(pixels: Pixels, transfer: int) -> Pixels:
    light = cv2.transform(cv2.LUT(pixels, _squared_srgb(transfer)), _BT2020_TO_709)
    return np.asarray(cv2.convertScaleAbs(np.sqrt(np.maximum(light, 0, out=light), out=light), alpha=255), np.uint8)


@cache
def _squared_srgb(transfer: int) -> Array:
    """Each level's sRGB value, squared: near enough to linear light to mix primaries in, and quick to undo."""
    signal = np.linspace(0, 1, 256)
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        nits = 10_000 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578125)
    else:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        nits = 1000 * scene**1.2
    light = nits / _WHITE_NITS
    light = np.minimum(light, _KNEE) + (1 - _KNEE) * np.tanh(np.maximum(light - _KNEE, 0) / (1 - _KNEE))
    srgb = np.where(light < 0.0031308, 12.92 * light, 1.055 * light ** (1 / 2.4) - 0.055)
    return np.asarray(srgb**2, np.float32)
