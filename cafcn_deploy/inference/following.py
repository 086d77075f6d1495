"""Follows one marked thing through a stream, in a window that moves with it."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.lookalikes import Lookalikes, are_apart
from cafcn_deploy.inference.matcher import Matcher
from cafcn_deploy.inference.recognition import Recogniser
from cafcn_deploy.inference.references import MarkedPhoto
from cafcn_deploy.inference.windows import CONTEXT, Regions, extent_of, tiles, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.soft_mask import SoftMask, reproject
from cafcn_deploy.types import Array, Box, Size

# The prior log odds of a match: where the thing just was, near where it was lost, and anywhere else.
_STILL_THERE, _RETURNED, _ELSEWHERE = -0.5, -1.0, -1.3
_CANDIDATE = -2.0  # the evidence from which a region gets a closer look
_GRACE = 8  # frames for which a lost thing is looked for where it was heading
_SHRINK, _GROW = 0.93, 1.15  # the most that the window's sides change in a frame
_SETTLING = 0.06  # how fast the usual size follows the present one
_LEAST_WINDOW = 0.85  # of the usual size
_MOMENTUM = 0.5
_LEAP = 1.5  # in sizes of the thing: a move this long says nothing of its speed
_SEARCH_SIDES = 7  # a tile of the search, in sizes of the thing
_PRIOR_SIZE = (32, 32)
_FRINGE = np.ones((5, 5), np.uint8)
_SURE = 10.0


class _Sighting(NamedTuple):
    found: Detection
    extent: Array | None = None
    """None unless it is the followed thing."""


class Follower:
    """The state of one followed thing. It starts from a frame in which it is marked."""

    def __init__(self, matcher: Matcher, start: MarkedPhoto) -> None:
        photo = start.photo
        assert start.mask is not None
        self._matcher, self._size = matcher, photo.size
        cells, self._mask, box = matcher.remember(photo, start.mask, start.boxed)
        self._extent, self._velocity = extent_of(box), np.zeros(2)
        self._centre = self._extent[:2].copy()
        """Where the object was when `_mask` was made."""
        self._lost_for = 0
        self._search: Iterator[Box] = iter(())
        self._recogniser = Recogniser(matcher, cells, self._mask)
        self._lookalikes = Lookalikes(matcher, self._recogniser)
        self._lookalikes.saw_followed(photo, self._extent)
        self._usual_size = self._extent[2:].copy()
        self.first = Detection(self._mask, _SURE, self._mask_over(self._mask.window).astype(np.float32))
        """What to report for the first frame."""

    def step(self, photo: LoadedPhoto) -> Detection:
        if photo.size != self._size:
            self._rescale(photo.size)
        self._lookalikes.next_frame()
        self._extent[:2] = np.clip(self._extent[:2] + self._velocity, 0, photo.size)
        if self._lost_for <= _GRACE:
            window = window_around(self._extent, photo.size, CONTEXT * (1 + 0.25 * self._lost_for))
            look = self._matcher.look(photo, window)
            odds = _RETURNED if self._lost_for else _STILL_THERE
            found = self._recogniser.find(look, odds, self._mask_over(window), was_lost=self._lost_for > 0)
            seen = self._sighting(found, odds)
            if seen.found.log_odds < 0:
                seen = max(seen, self._search_in(photo, self._next_window()), key=lambda one: one.found.log_odds)
        else:
            seen = self._search_in(photo, self._next_window())
        found, extent = seen
        if extent is not None:
            self._move_to(found.mask, extent)
            self._lookalikes.saw_followed(photo if self._recogniser.is_whole(found.mask) else None, self._extent)
            return found
        self._lost_for += 1
        self._velocity *= 0.8
        return replace(found, mask=found.mask.emptied(), evidence=min(found.log_odds, -0.1))

    def _mask_over(self, window: Box) -> Array:
        """The last mask, moved to where the object should be now."""
        x, y, width, height = self._mask.window
        across, down = (self._extent[:2] - self._centre).round().astype(int).tolist()
        small = cv2.resize(self._mask.pixels, (64, 64), interpolation=cv2.INTER_AREA)
        return np.asarray(reproject(small, (x + across, y + down, width, height), window, _PRIOR_SIZE) / 255)

    def _next_window(self) -> Box:
        """First wider around its place, then the picture tile by tile, and at times its place again."""
        if self._lost_for < _GRACE // 2:
            return window_around(self._extent, self._size, CONTEXT * (3.5 + self._lost_for))
        if self._lost_for == _GRACE // 2:
            side = _SEARCH_SIDES * np.sqrt(self._extent[2:].prod())
            self._search = itertools.cycle(tiles(self._size, max(side, max(self._size) / 4)))
        if self._lost_for > _GRACE and self._lost_for % 3 == 0:
            return window_around(self._extent, self._size, 3 * CONTEXT)
        return next(self._search)

    def _search_in(self, photo: LoadedPhoto, window: Box) -> _Sighting:
        """Only a closer look at the best candidate can find the thing again."""
        look = self._matcher.look(photo, window)
        candidate = self._recogniser.glance(look)
        extents = [extent_of(box) for box in Regions(candidate.mask).boxes] if candidate.log_odds >= _CANDIDATE else []
        extents = [extent for extent in extents if not self._lookalikes.is_known(extent)]
        if not extents:
            return _Sighting(replace(candidate, evidence=min(candidate.log_odds, _CANDIDATE)))
        extent = extents[0]
        extent[2:] = np.maximum(extent[2:], 0.7 * self._extent[2:])
        look = self._matcher.look(photo, window_around(extent, photo.size))
        return self._sighting(self._recogniser.find(look, _ELSEWHERE), _ELSEWHERE)

    def _sighting(self, found: Detection, odds: float) -> _Sighting:
        """The match without its stray regions, unless it is too weak or is a lookalike."""
        if found.log_odds < 0 or not len(regions := Regions(found.mask)):
            return _Sighting(found)
        own = self._own_regions(regions)
        extent = regions.extent(own)
        if are_apart(extent, self._extent) and self._lookalikes.includes(extent, found.log_odds - odds):
            return _Sighting(replace(found, evidence=_CANDIDATE))
        if not own.all():
            stray = cv2.dilate(regions.cells(~own), _FRINGE) & (1 - regions.cells(own))
            found = replace(found, mask=replace(found.mask, pixels=found.mask.pixels * (1 - stray)))
        return _Sighting(found, extent)

    def _move_to(self, mask: SoftMask, extent: Array) -> None:
        if self._lost_for or np.abs((extent[:2] - self._centre) / self._extent[2:]).max() > _LEAP:
            self._velocity = np.zeros(2)
        else:
            self._velocity += (1 - _MOMENTUM) * (extent[:2] - self._centre - self._velocity)
        # A window that shrank with a partly hidden object would never see the rest again.
        extent[2:] = np.clip(extent[2:], _SHRINK * self._extent[2:], _GROW * self._extent[2:])
        self._usual_size += _SETTLING * (extent[2:] - self._usual_size)
        extent[2:] = np.maximum(extent[2:], _LEAST_WINDOW * self._usual_size)
        self._mask, self._extent, self._centre, self._lost_for = mask, extent, extent[:2].copy(), 0

    def _own_regions(self, regions: Regions) -> Array:
        """The region that best continues the object, and those that lie with it."""
        if len(regions) == 1:
            return np.ones(1, bool)
        centres = regions.boxes[:, :2] + regions.boxes[:, 2:] / 2
        gaps = np.maximum(np.abs(centres - self._extent[:2]) - regions.boxes[:, 2:] / 2, 0) / self._extent[2:]
        away = gaps.max(1) * (self._lost_for <= _GRACE)
        best = int(np.argmax(regions.masses * np.exp(-2 * away**2)))
        spread = np.abs(centres - centres[best]) / np.maximum(self._extent[2:], regions.boxes[best, 2:])
        return np.asarray((spread.max(1) < 0.75) & (regions.masses > 0.02 * regions.masses[best]))

    def _rescale(self, size: Size) -> None:
        """A source may change its resolution. The scene stays."""
        scale = np.array(size) / self._size
        self._extent, self._centre = self._extent * np.tile(scale, 2), self._centre * scale
        x, y, width, height = (np.array(self._mask.window) * np.tile(scale, 2)).round().astype(int).tolist()
        self._mask = SoftMask(self._mask.pixels, (x, y, max(width, 1), max(height, 1)), size)
        self._usual_size = self._usual_size * scale
        self._lookalikes = Lookalikes(self._matcher, self._recogniser)
        self._velocity, self._size, self._lost_for = self._velocity * scale, size, min(self._lost_for, 1)
