"""The matcher's raw steps: encode a window of a picture, label its cells, and decode it against a bank."""

from dataclasses import dataclass, replace
from typing import Any

import cv2
import numpy as np

from cafcn_deploy.backends.base import Backend
from cafcn_deploy.bundle.cells import QUARTERS, Memory, quarter_labels
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.windows import Regions, extent_of, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.photos import shrink
from cafcn_deploy.soft_mask import SoftMask, reproject, slices
from cafcn_deploy.types import Array, Box, Size

_LEAST_SPAN = 0.6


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
            pixels = photo.crop(window, self.side)
        return Look(window, photo.size, self.backend.encode(pixels[None]))

    def cells(self, look: Look, mask: Array | None = None) -> Array:
        """The look's cells, labelled by a mask in 0..1 that covers its window."""
        cells = np.array(self.backend.summaries(look.features)[0], np.float32)
        if mask is not None:
            cells[:, -QUARTERS:] = quarter_labels(mask, self.side // 16)
        return cells

    def remember(self, photo: LoadedPhoto, mask: Array, boxed: bool = False) -> Array:
        """The labelled cells of a window around the object that the booleans mark."""
        marked = np.ascontiguousarray(mask).view(np.uint8)
        box: Box = tuple(cv2.boundingRect(marked))  # type: ignore[assignment]
        look = self.look(photo, window_around(extent_of(box), photo.size))
        cells = self.cells(look, shrink(marked[slices(look.window)] * np.uint8(255), self.side) / 255)
        outline = self.outline(look, cells, box) if boxed else None
        return self.cells(look, outline.pixels / 255) if outline else cells

    def outline(self, look: Look, cells: Array, box: Box) -> SoftMask | None:
        """The object in a box, if the mask spans the box as its object would. A box's corners are background."""
        inside = reproject(np.ones((1, 1), np.uint8), box, look.window, (self.side // 2,) * 2)
        found = self.decode(look, self.make_bank(Memory([cells]), following=True, prior=inside)).mask
        clipped = replace(found, pixels=found.pixels * inside)
        regions = Regions(clipped)
        spans = regions.extent(np.ones(len(regions), bool))[2:] / box[2:] if len(regions) else np.zeros(2)
        return clipped if spans.prod() > _LEAST_SPAN else None

    def make_bank(
        self, memory: Memory, following: bool = False, recent: Array | None = None, prior: Array | None = None
    ) -> Any:
        return self.backend.make_bank(memory.bank_inputs(following, recent, prior))

    def decode(self, look: Look, bank: Any) -> Detection:
        mask, evidence, attention = self.backend.decode(look.features, bank, self._weights)
        pixels = np.asarray(cv2.convertScaleAbs(mask[0], alpha=255), np.uint8)
        return Detection(SoftMask(pixels, look.window, look.size), float(evidence[0]), attention[0].clip(0, 1))
