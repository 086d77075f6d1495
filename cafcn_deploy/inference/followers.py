"""The things that a stream follows. They may be added and removed while it runs."""

import threading
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import cast

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.detection import Detection, FrameDetector
from cafcn_deploy.inference.following import Follower
from cafcn_deploy.inference.frame_search import FrameSearch
from cafcn_deploy.inference.matcher import Matcher
from cafcn_deploy.inference.pool import Turn
from cafcn_deploy.inference.references import Mark, MarkedPhoto, is_box, read_mark
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.masks import read_mask
from cafcn_deploy.types import Photo


@dataclass
class _Followed:
    view: int | None
    start: Follower | Mark
    """A mark becomes a follower at the next frame."""
    turn: Turn | None = None


class Followers:
    """A `FrameDetector` that adds the followed things to what `other` finds.

    A stream without references asks what its frames share only while nothing is followed.
    """

    def __init__(self, other: FrameDetector, matcher: Callable[[], Matcher]) -> None:
        self._other, self._matcher = other, matcher
        self._followed: dict[str | None, _Followed] = {}
        self._turn: Turn | None = None
        self._lock = threading.Lock()

    def add(
        self, name: str | None, start: Mark | MarkedPhoto, view: int | None, since: Iterable[LoadedPhoto] = ()
    ) -> None:
        """A bare mark applies to the next frame. It replaces whatever had that name."""
        self._check_name(name)
        matcher = self._matcher()
        if not isinstance(start, MarkedPhoto) and not is_box(start):
            start = read_mask(cast("Photo", start))  # now, so that a bad file is refused before any frame
        followed = _Followed(view, Follower(matcher, start) if isinstance(start, MarkedPhoto) else start)
        for photo in since:
            self._step(followed, photo)
        with self._lock:
            self._followed[name] = followed

    def rename(self, name: str | None, new: str) -> None:
        self._check_name(new)
        with self._lock:
            if name not in self._followed:
                raise InputError(f"nothing called {name} is being followed")
            if new != name and new in self._followed:
                raise InputError(f"something called {new} is already being followed")
            self._followed = {new if key == name else key: one for key, one in self._followed.items()}

    def remove(self, name: str | None) -> None:
        with self._lock:
            if self._followed.pop(name, None) is None:
                raise InputError(f"nothing called {name} is being followed")

    def detect(
        self, photos: Sequence[LoadedPhoto], views: Sequence[int | None], in_order: AbstractContextManager[None]
    ) -> list[list[Detection]]:
        # Each object has a queue of its own, so that several objects keep several threads busy.
        with in_order, self._lock:
            self._turn = other_turn = Turn(self._turn)
            due = [(name, one, Turn(one.turn)) for name, one in self._followed.items()]
            for _, one, turn in due:
                one.turn = turn
        try:
            detections: list[list[Detection]] = [[] for _ in photos]
            if not due or isinstance(self._other, FrameSearch):
                detections = self._other.detect(photos, views, other_turn)
            for name, one, turn in due:
                if one.view is None and views[0] is not None:
                    raise InputError("a box or a mask marks one source's frame, but there are several sources")
                if one.view in views:
                    index = views.index(one.view)
                    with turn:
                        detections[index].append(replace(self._step(one, photos[index]), object=name, steady=True))
        finally:
            for turn in [other_turn, *(turn for _, _, turn in due)]:
                turn.finish()
        return detections

    def _check_name(self, name: str | None) -> None:
        if isinstance(self._other, FrameSearch) and name in self._other.names:
            raise InputError(f"a followed object and a reference cannot both be called {name}")

    def _step(self, followed: _Followed, photo: LoadedPhoto) -> Detection:
        if isinstance(followed.start, Follower):
            return followed.start.step(photo)
        followed.start = Follower(self._matcher(), read_mark(followed.start, photo))
        return followed.start.first
