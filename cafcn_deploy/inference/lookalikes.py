"""Tells a followed thing that has come back from a lookalike that was there all along."""

import numpy as np

from cafcn_deploy.inference.matcher import Matcher
from cafcn_deploy.inference.recognition import Recogniser
from cafcn_deploy.inference.windows import Regions, extent_of, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.types import Array

_KEEP_EVERY = 4  # frames
_MEMORY = 30  # frames for which a kept frame, or a lookalike's place, still says where things are
_CONTEXT = 1.5  # it may have moved since
_AS_ALIKE = 1.0  # in log odds
_MOST = 8


class Lookalikes:
    """Two things that were seen in one frame are not the same thing."""

    def __init__(self, matcher: Matcher, recogniser: Recogniser) -> None:
        self._matcher, self._recogniser = matcher, recogniser
        self._frame = 0
        self._kept: tuple[int, LoadedPhoto, Array] | None = None
        """A recent frame's number and pixels, and the followed thing's extent in it."""
        self._known: list[tuple[int, Array]] = []
        """When and where each was last seen."""

    def next_frame(self) -> None:
        self._frame += 1
        self._known = [(seen, extent) for seen, extent in self._known[-_MOST:] if self._frame - seen <= _MEMORY]
        if self._kept and self._frame - self._kept[0] > _MEMORY:
            self._kept = None

    def saw_followed(self, photo: LoadedPhoto | None, extent: Array) -> None:
        """Give no `photo` if the thing is partly hidden: its other parts would pass for lookalikes."""
        self._known.clear()
        if photo and (not self._kept or self._frame - self._kept[0] >= _KEEP_EVERY):
            self._kept = self._frame, LoadedPhoto(photo.full.copy(), photo.side), extent.copy()

    def is_known(self, extent: Array) -> bool:
        """If it is, that lookalike's place moves along with it."""
        for index, (_, place) in enumerate(self._known):
            if not are_apart(extent, place):
                self._known[index] = self._frame, extent
                return True
        return False

    def includes(self, extent: Array, evidence: float) -> bool:
        """Whether the match at this extent is known, or was there while the followed thing was elsewhere."""
        if self.is_known(extent):
            return True
        if self._kept is None or not are_apart(extent, self._kept[2]):
            return False
        _, photo, followed = self._kept
        then = self._recogniser.glance(self._matcher.look(photo, window_around(extent, photo.size, _CONTEXT)))
        places = [extent_of(box) for box in Regions(then.mask).boxes[:2]]
        if then.log_odds < evidence - _AS_ALIKE or not any(are_apart(place, followed) for place in places):
            return False
        self._known.append((self._frame, extent))
        return True


def are_apart(first: Array, second: Array) -> bool:
    return bool((np.abs(first[:2] - second[:2]) > (first[2:] + second[2:]) / 2).any())
