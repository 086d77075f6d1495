"""Searches a stream for the references' objects."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager

import numpy as np

from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.references import References
from cafcn_deploy.inference.search import Name, PictureSearch, Search
from cafcn_deploy.inference.windows import Regions, window_around
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.types import Array

_FRAMES_A_TILE = 2


class FrameSearch:
    """A `FrameDetector` that searches each frame as a photo would be, but spreads the tiles over time.

    A first frame is scanned whole. After that, a missing object is sought where it last was, and in one more tile.
    """

    def __init__(self, references: References) -> None:
        self.names, self._detector = references.names, references.detector
        self._frames = Counter[int | None]()
        self._places: dict[tuple[int | None, Name], Array] = {}

    def detect(
        self, photos: Sequence[LoadedPhoto], views: Sequence[int | None], in_order: AbstractContextManager[None]
    ) -> list[list[Detection]]:
        if not isinstance(self._detector, Search):
            return self._detector.detect(photos)
        searches = self._detector.begin(photos)
        with in_order:
            for search, photo, view in zip(searches, photos, views, strict=True):
                self._carry_on(search, photo, view)
        return [search.detections for search in searches]

    def _carry_on(self, search: PictureSearch, photo: LoadedPhoto, view: int | None) -> None:
        windows, number = search.tiles, self._frames[view]
        self._frames[view] += 1
        if not windows:
            return
        for name in search.missing:
            if (view, name) in self._places:
                search.revisit(name, window_around(self._places.pop((view, name)), photo.size, context=1.5))
        if number % _FRAMES_A_TILE == 0:
            search.scan([windows[number // _FRAMES_A_TILE % len(windows)]] if number else windows)
        for name, found in search.found.items():
            if found.log_odds >= 0 and len(regions := Regions(found.mask)):
                self._places[view, name] = regions.extent(np.arange(len(regions)) == 0)
