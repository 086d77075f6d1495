"""The matcher's raw steps: encode a window of a picture, label its cells, and decode it against a bank."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import cv2
import numpy as np

from cafcn_deploy.backends.base import Backend, Maps
from cafcn_deploy.bundle.cells import QUARTERS, Memory, quarter_labels
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.windows import Regions, extent_of, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.photos import shrink
from cafcn_deploy.soft_mask import SoftMask, reproject, slices
from cafcn_deploy.types import Array, Box, Size

_LEAST_SPAN = 0.6


@dataclass
class _Batch:
    """Windows that were encoded together. They are decoded together too, once for each bank."""

    features: Any
    count: int
    summaries: Array | None = None
    decoded: list[tuple[Any, Maps]] = field(default_factory=list)


@dataclass(frozen=True)
class Look:
    """One encoded window of a picture. It belongs to the thread that made it."""

    window: Box
    size: Size
    """The picture's."""
    batch: _Batch
    index: int


class Remembered(NamedTuple):
    """A marked object."""

    cells: Array
    """Those of a window around it, labelled."""
    mask: SoftMask
    box: Box


class Matcher:
    """A loaded matcher engine. Any thread may call it."""

    def __init__(self, backend: Backend, manifest: Manifest) -> None:
        self.backend, self.side = backend, manifest.input_size
        self._weights = np.ones((backend.batch_size, manifest.bank_capacity), np.float32)

    def look(self, photo: LoadedPhoto, window: Box) -> Look:
        return self.looks([(photo, window)])[0]

    def looks(self, parts: Sequence[tuple[LoadedPhoto, Box]]) -> list[Look]:
        """Encode a window of each photo, in batches as large as the back end takes."""
        looks = []
        for start in range(0, len(parts), self.backend.batch_size):
            chunk = parts[start : start + self.backend.batch_size]
            pixels = np.stack([photo.crop(window, self.side) for photo, window in chunk])
            batch = _Batch(self.backend.encode(pixels), len(chunk))
            looks += [Look(window, photo.size, batch, index) for index, (photo, window) in enumerate(chunk)]
        return looks

    def cells(self, look: Look, mask: Array | None = None) -> Array:
        """The look's cells, labelled by a mask in 0..1 that covers its window."""
        if look.batch.summaries is None:
            look.batch.summaries = self.backend.summaries(look.batch.features)
        cells = np.array(look.batch.summaries[look.index], np.float32)
        if mask is not None:
            cells[:, -QUARTERS:] = quarter_labels(mask, self.side // 16)
        return cells

    def remember(self, photo: LoadedPhoto, mask: Array, boxed: bool = False) -> Remembered:
        """Encode a window around the object that the booleans mark."""
        marked = np.ascontiguousarray(mask).view(np.uint8)
        box: Box = tuple(cv2.boundingRect(marked))  # type: ignore[assignment]
        look = self.look(photo, window_around(extent_of(box), photo.size))
        cells = self.cells(look, shrink(marked[slices(look.window)] * np.uint8(255), self.side) / 255)
        if boxed and (outline := self._outline(look, cells, box)):
            return Remembered(self.cells(look, outline.pixels / 255), outline, box)
        return Remembered(cells, SoftMask(marked[slices(box)] * np.uint8(255), box, photo.size), box)

    def _outline(self, look: Look, cells: Array, box: Box) -> SoftMask | None:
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
        batch = look.batch
        maps = next((maps for used, maps in batch.decoded if used is bank), None)
        if maps is None:
            maps = self.backend.decode(batch.features, bank, self._weights[: batch.count])
            batch.decoded.append((bank, maps))
        mask, evidence, attention = (values[look.index] for values in maps)
        pixels = np.asarray(cv2.convertScaleAbs(mask, alpha=255), np.uint8)
        return Detection(SoftMask(pixels, look.window, look.size), float(evidence), attention.clip(0, 1))
