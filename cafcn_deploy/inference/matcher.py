"""The matcher's raw steps: encode a window of a picture, label its cells, and decode it against a bank."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from cafcn_deploy.backends.base import Backend
from cafcn_deploy.bundle.cells import QUARTERS, Memory, quarter_labels
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.windows import extent_of, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.photos import shrink
from cafcn_deploy.soft_mask import SoftMask, slices
from cafcn_deploy.types import Array, Box, Size


@dataclass(frozen=True)
class Look:
    """One encoded window of a picture."""

    window: Box
    size: Size
    """The picture's."""
    features: Any


class Matcher:
    """A loaded matcher engine. Any thread may call it."""

    def __init__(self, backend: Backend, manifest: Manifest) -> None:
        self.backend, self.side = backend, manifest.input_size
        self._weights = np.ones((1, manifest.bank_capacity), np.float32)

    def look(self, photo: LoadedPhoto, window: Box | None = None) -> Look:
        """Encode a window, or else the whole picture."""
        frame = (0, 0, *photo.size)
        window = window or frame
        if window == frame and len(photo.picture.pixels) == self.side:
            pixels = photo.picture.pixels
        else:
            pixels = shrink(photo.full[slices(window)], self.side)
        return Look(window, photo.size, self.backend.encode(pixels[None]))

    def cells(self, look: Look, mask: Array | None = None) -> Array:
        """The look's cells, labelled by a mask in 0..1 that covers its window."""
        cells = np.array(self.backend.summaries(look.features)[0], np.float32)
        if mask is not None:
            cells[:, -QUARTERS:] = quarter_labels(mask, self.side // 16)
        return cells

    def remember(self, photo: LoadedPhoto, mask: Array) -> Array:
        """The labelled cells of a window around the object that the booleans mark."""
        marked = np.ascontiguousarray(mask).view(np.uint8)
        window = window_around(extent_of(cv2.boundingRect(marked)), photo.size)
        return self.cells(self.look(photo, window), shrink(marked[slices(window)] * np.uint8(255), self.side) / 255)

    def make_bank(
        self, memory: Memory, following: bool = False, recent: Array | None = None, prior: Array | None = None
    ) -> Any:
        return self.backend.make_bank(memory.bank_inputs(following, recent, prior))

    def decode(self, look: Look, bank: Any) -> Detection:
        mask, evidence, attention = self.backend.decode(look.features, bank, self._weights)
        pixels = np.asarray(cv2.convertScaleAbs(mask[0], alpha=255), np.uint8)
        return Detection(SoftMask(pixels, look.window, look.size), float(evidence[0]), attention[0].clip(0, 1))
