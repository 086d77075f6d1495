"""Finds the references' objects in a picture, with a closer look at whatever is small or doubtful."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cafcn_deploy.bundle.cells import Memory
from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.matcher import Look, Matcher
from cafcn_deploy.inference.windows import Regions, extent_of, tiles, union, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.soft_mask import SoftMask, intersection, reproject
from cafcn_deploy.types import Array, Box

_HOPELESS = -4.0  # log odds below which a candidate gets no closer look
_SMALL = 0.5  # a window under this share of the picture shows its object better
_MOST_CLOSER_LOOKS = 3
_FAINT = 0.3  # the probability from which a region is a candidate
_TILE_PENALTY = 1.5  # many tiles give many chances to be wrong
_TILES = True
_CLOSER_WEIGHT = 0.6
_MOST_MERGED_SIDE = 512


@dataclass(frozen=True)
class Target:
    """An object that is searched for."""

    memory: Memory
    bank: Any


class Search:
    """A `Detector` on the matcher."""

    def __init__(self, matcher: Matcher, cells: Mapping[str | None, Sequence[Array]]) -> None:
        """`cells` holds each object's references, as `Matcher.remember` gives them."""
        memories = {name: Memory(own) for name, own in cells.items()}
        self.matcher = matcher
        self.targets = {name: Target(memory, matcher.make_bank(memory)) for name, memory in memories.items()}

    def detect(self, photos: Sequence[LoadedPhoto]) -> list[list[Detection]]:
        return [self._detect(photo) for photo in photos]

    def _detect(self, photo: LoadedPhoto) -> list[Detection]:
        whole = self.matcher.look(photo)
        found = {name: self._examine(photo, whole, target) for name, target in self.targets.items()}
        missing = [name for name, one in found.items() if one.log_odds < 0]
        windows = tiles(photo.size, max(max(photo.size) / 3, 1.6 * self.matcher.side))
        if missing and len(windows) > 2 and _TILES:
            looks = [self.matcher.look(photo, window) for window in windows]
            for name in missing:
                target = self.targets[name]
                best = max((self.matcher.decode(look, target.bank) for look in looks), key=lambda one: one.log_odds)
                closer = self._closer(photo, best, target)
                if closer.log_odds - _TILE_PENALTY > found[name].log_odds:
                    found[name] = replace(closer, evidence=closer.log_odds - _TILE_PENALTY)
        return [replace(one, object=name) for name, one in found.items()]

    def _examine(self, photo: LoadedPhoto, look: Look, target: Target) -> Detection:
        return self._closer(photo, self.matcher.decode(look, target.bank), target)

    def _closer(self, photo: LoadedPhoto, first: Detection, target: Target) -> Detection:
        """Look again at each of the first look's small regions, and put the masks together."""
        regions = Regions(first.mask, _FAINT)
        if first.log_odds < _HOPELESS or not len(regions):
            return first
        worthy = regions.masses >= 0.1 * regions.masses[0]
        windows = _merged([window_around(extent_of(box), photo.size) for box in regions.boxes[worthy]])
        area = first.mask.window[2] * first.mask.window[3]
        if windows[0][2] * windows[0][3] > _SMALL * area:
            return first
        parts = []
        for window in windows[:_MOST_CLOSER_LOOKS]:
            closer = self.matcher.decode(self.matcher.look(photo, window), target.bank)
            parts.append(replace(closer, evidence=first.log_odds + _CLOSER_WEIGHT * (closer.log_odds - first.log_odds)))
        best = max(parts, key=lambda one: one.log_odds)
        masks = [one.mask for one in parts if one is best or one.log_odds >= max(0, best.log_odds - 2)]
        for window in windows[_MOST_CLOSER_LOOKS:]:
            pixels = reproject(first.mask.pixels, first.mask.window, window, first.mask.pixels.shape[::-1])
            masks.append(SoftMask(pixels, window, photo.size))
        mask = _joined(masks)
        attention = reproject(first.attention, first.mask.window, mask.window, first.attention.shape[::-1])
        return Detection(mask, best.evidence, attention)


def _merged(windows: list[Box]) -> list[Box]:
    """Windows that mostly overlap are parts of one object, and become one."""
    kept: list[Box] = []
    for window in windows:
        for index, other in enumerate(kept):
            _, _, width, height = intersection(window, other)
            if width * height > 0.4 * min(window[2] * window[3], other[2] * other[3]):
                kept[index] = union([window, other])
                break
        else:
            kept.append(window)
    return kept


def _joined(masks: Sequence[SoftMask]) -> SoftMask:
    if len(masks) == 1:
        return masks[0]
    window = union([mask.window for mask in masks])
    size = min(window[2], _MOST_MERGED_SIDE), min(window[3], _MOST_MERGED_SIDE)
    pixels = np.max([reproject(mask.pixels, mask.window, window, size) for mask in masks], axis=0)
    return SoftMask(pixels, window, masks[0].size)
