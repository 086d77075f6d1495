"""Finds the references' objects in a picture, with a closer look at whatever is small or doubtful."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cafcn_deploy.bundle.cells import IDENTITY, Memory
from cafcn_deploy.inference.detection import Detection, from_log_odds
from cafcn_deploy.inference.matcher import Look, Matcher
from cafcn_deploy.inference.windows import Regions, extent_of, merge_overlapping, tiles, union, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.soft_mask import SoftMask, box_iou, reproject
from cafcn_deploy.types import Array, Box

Name = str | None

_HOPELESS = -3.0  # the log odds below which a candidate gets no closer look
_FAINT = 0.3  # the probability from which a region is a candidate
_SMALL = 0.5  # a window under this share of the picture shows its object better
_CLOSER_WEIGHT = 0.8  # of the closer look's evidence, against the first look's
_MOST_CLOSER_LOOKS = 3
_SAME_WINDOW = 0.6  # the IoU from which two objects share one closer look
_TILE_PENALTY = 1.0  # in log odds; many tiles give many chances to be wrong
_MOST_MISSES = 5  # objects are tried from the likeliest, until this many in a row are absent
_OBJECTS_A_TILE = 2
_UNTRIED = -8.0
_MOST_JOINED_SIDE = 512


@dataclass(frozen=True)
class _Target:
    vectors: Array
    """One for each reference."""
    bank: Any


class Search:
    """A `Detector` on the matcher. `cells` holds each object's references, as `Matcher.remember` gives them."""

    def __init__(self, matcher: Matcher, cells: Mapping[Name, Sequence[Array]]) -> None:
        memories = {name: Memory(own) for name, own in cells.items()}
        self.matcher = matcher
        self.targets = {name: _Target(memory.vectors, matcher.make_bank(memory)) for name, memory in memories.items()}

    def detect(self, photos: Sequence[LoadedPhoto]) -> list[list[Detection]]:
        searches = self.begin(photos)
        for search in searches:
            search.scan(search.tiles)
        return [search.detections for search in searches]

    def begin(self, photos: Sequence[LoadedPhoto]) -> list["PictureSearch"]:
        looks = self.matcher.looks([(photo, (0, 0, *photo.size)) for photo in photos])
        return [PictureSearch(self, photo, whole) for photo, whole in zip(photos, looks, strict=True)]


class PictureSearch:
    """The search of one picture. Making it decodes the look at the whole; `scan` then seeks what is missing."""

    def __init__(self, search: Search, photo: LoadedPhoto, whole: Look) -> None:
        self._matcher, self._targets, self._photo = search.matcher, search.targets, photo
        self._closer_looks: list[Look] = []
        # Each further object is another chance of a false find, and is less likely to be in any one picture.
        self._prior, misses = from_log_odds(-math.log(len(self._targets)) / 2), 0
        nothing = SoftMask.whole(np.zeros((self._matcher.side // 2,) * 2, np.uint8), photo.size)
        untried = Detection(nothing, _UNTRIED, np.zeros((self._matcher.side // 16,) * 2, np.float32))
        self.found = dict.fromkeys(self._targets, untried)
        for name in self._likeliest_first(whole, self._targets):
            if misses < _MOST_MISSES:
                self.found[name] = self._look_closer(name, self._decode(name, whole))
                misses = misses + 1 if self.found[name].log_odds < 0 else 0

    @property
    def detections(self) -> list[Detection]:
        return [replace(one, object=name) for name, one in self.found.items()]

    @property
    def missing(self) -> list[Name]:
        return [name for name, one in self.found.items() if one.log_odds < 0]

    @property
    def tiles(self) -> list[Box]:
        """Where a thing too small for the first look could be seen. A small picture has none."""
        windows = tiles(self._photo.size, max(max(self._photo.size) / 3, 1.7 * self._matcher.side))
        return windows if len(windows) > 2 else []

    def scan(self, windows: Sequence[Box]) -> None:
        missing = self.missing
        best: dict[Name, Detection] = {}
        for look in self._matcher.looks([(self._photo, window) for window in windows]) if missing else ():
            for name in self._likeliest_first(look, missing)[:_OBJECTS_A_TILE]:
                seen = self._decode(name, look)
                best[name] = max(seen, best.get(name, seen), key=lambda one: one.log_odds)
        for name, seen in best.items():
            if seen.log_odds > _HOPELESS + _TILE_PENALTY:
                self._keep_if_better(name, self._look_closer(name, seen), _TILE_PENALTY)

    def revisit(self, name: Name, window: Box) -> None:
        """Look where an object was a moment ago."""
        self._keep_if_better(name, self._decode(name, self._matcher.look(self._photo, window)), _TILE_PENALTY)

    def _keep_if_better(self, name: Name, seen: Detection, penalty: float) -> None:
        if seen.log_odds - penalty > self.found[name].log_odds:
            self.found[name] = seen.with_log_odds(seen.log_odds - penalty)

    def _likeliest_first(self, look: Look, names: Iterable[Name]) -> list[Name]:
        names = list(names)
        if len(names) < 2:
            return names
        embeddings = self._matcher.cells(look)[:, :IDENTITY]
        return sorted(names, key=lambda name: -(embeddings @ self._targets[name].vectors.T).max())

    def _decode(self, name: Name, look: Look) -> Detection:
        return replace(self._matcher.decode(look, self._targets[name].bank), prior=self._prior)

    def _look_closer(self, name: Name, first: Detection) -> Detection:
        """Look again at each of the first look's small regions, and put the masks together."""
        regions = Regions(first.mask, _FAINT)
        if first.log_odds < _HOPELESS or not len(regions):
            return first
        boxes = regions.boxes[regions.masses >= 0.1 * regions.masses[0]]
        windows = merge_overlapping([window_around(extent_of(box), self._photo.size) for box in boxes])
        if windows[0][2] * windows[0][3] > _SMALL * first.mask.window[2] * first.mask.window[3]:
            return first
        parts = [self._decode(name, self._closer_look(window)) for window in windows[:_MOST_CLOSER_LOOKS]]
        best = max(parts, key=lambda one: one.log_odds)
        masks = [one.mask for one in parts if one is best or one.log_odds >= max(0, best.log_odds - 2)]
        if len(masks) == _MOST_CLOSER_LOOKS:  # there are many, so the rest are believed as first seen
            for window in windows[_MOST_CLOSER_LOOKS:]:
                pixels = reproject(first.mask.pixels, first.mask.window, window, first.mask.pixels.shape[::-1])
                masks.append(SoftMask(pixels, window, self._photo.size))
        mask = _joined(masks)
        attention = reproject(first.attention, first.mask.window, mask.window, first.attention.shape[::-1])
        log_odds = first.log_odds + _CLOSER_WEIGHT * (best.log_odds - first.log_odds)
        return replace(first, mask=mask, attention=attention).with_log_odds(log_odds)

    def _closer_look(self, window: Box) -> Look:
        for look in self._closer_looks:
            if box_iou(look.window, window) >= _SAME_WINDOW:
                return look
        self._closer_looks.append(self._matcher.look(self._photo, window))
        return self._closer_looks[-1]


def _joined(masks: Sequence[SoftMask]) -> SoftMask:
    if len(masks) == 1:
        return masks[0]
    window = union([mask.window for mask in masks])
    size = min(window[2], _MOST_JOINED_SIDE), min(window[3], _MOST_JOINED_SIDE)
    pixels = np.max([reproject(mask.pixels, mask.window, window, size) for mask in masks], axis=0)
    return SoftMask(pixels, window, masks[0].size)
