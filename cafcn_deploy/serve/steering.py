"""The things that the live view follows: their names, their colours, and keeping one as a reference."""

import itertools
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.files import write_whole
from cafcn_deploy.inference.session import Session
from cafcn_deploy.inputs.folders import FOCUS_SUFFIX
from cafcn_deploy.inputs.frames import Frame
from cafcn_deploy.jobs.targets import Targets
from cafcn_deploy.outputs import render
from cafcn_deploy.results import FrameResult
from cafcn_deploy.serve.responses import Refusal
from cafcn_deploy.serve.screens import Hold, Shown
from cafcn_deploy.soft_mask import above
from cafcn_deploy.types import Box

MOST_FOLLOWED = 16
_LONGEST_NAME, _NOT_IN_NAMES = 40, '/\\:*?"<>|.'  # a name is also a folder's, beside the frames' files


@dataclass
class Entry:
    """An object in the live view's list."""

    id: int
    """Also the place of its colour."""
    name: str
    key: str | None
    """Its name in the session and in its results, where a lone object has none."""
    view: int | None
    """The source in which it is followed. A reference's object is searched for in all, and has None."""
    kept_in: Path | None = None


class Steering:
    """Changes what a running session follows. Any thread may call it."""

    def __init__(self, targets: Targets, folder: Path) -> None:
        """References are kept in subfolders of `folder`."""
        self._folder, self._lock = folder, threading.Lock()
        self._session: Session | None = None
        self._searched = len(targets.names) - len(targets.marks)
        keys = [*targets.objects, *targets.marks]
        self.entries = [
            Entry(index, name, key, None if index < self._searched else 0)
            for index, (name, key) in enumerate(zip(targets.names, keys, strict=True))
        ]
        """It is replaced and never changed in place, so it may be read without the lock."""
        self._ids, self._numbers = itertools.count(len(keys)), itertools.count(len(targets.marks) + 1)

    def attach(self, session: Session) -> None:
        """Follow something in a blank frame, so that the first real box does not wait for an engine."""
        blank, unused = np.zeros((256, 256, 3), np.uint8), "\0"
        session.follow(unused, (96, 96, 64, 64), blank, since=[blank])
        session.unfollow(unused)
        self._session = session

    def follow(self, hold: Hold, box: Box, name: str | None) -> Entry:
        with self._lock:
            if len(self.entries) - self._searched >= MOST_FOLLOWED:
                raise Refusal(409, f"at most {MOST_FOLLOWED} things can be followed; remove one")
            if name is None:
                name = next(text for text in map(str, self._numbers) if not self._is_taken(text))
            name, view = self._checked(name), hold.frame.stamp.view
            self._running.follow(name, box, hold.frame.photo, view, [frame.photo for frame in hold.since])
            self.entries = [*self.entries, Entry(next(self._ids), name, name, view or 0)]
            return self.entries[-1]

    def rename(self, id_: int, name: str) -> Entry:
        with self._lock:
            entry = self._followed(id_)
            name = self._checked(name, entry)
            if name != entry.name:
                self._running.rename(entry.key, name)
                entry.name, entry.key, entry.kept_in = name, name, None
            return entry

    def remove(self, id_: int) -> None:
        with self._lock:
            entry = self._followed(id_)
            self._running.unfollow(entry.key)
            self.entries = [other for other in self.entries if other is not entry]

    def keep(self, id_: int, newest: Mapping[int, Shown]) -> Path:
        """Save the newest frame and the thing's mask, and return a folder for `--reference`. Each call adds a view."""
        with self._lock:
            entry = self._followed(id_)
            shown = newest.get(entry.view or 0)
            result = result_of(entry, shown.results) if shown else None
            if not (shown and result and result.present):
                raise Refusal(409, f"{entry.name} is not in the picture now")
            entry.kept_in = entry.kept_in or self._unused_folder(entry.name)
            _write_reference(entry.kept_in, shown.frame, result)
            return entry.kept_in

    @property
    def _running(self) -> Session:
        if self._session is None:
            raise Refusal(409, "nothing can be followed in this run; its log says why")
        return self._session

    def _followed(self, id_: int) -> Entry:
        for entry in self.entries[self._searched :]:
            if entry.id == id_:
                return entry
        raise Refusal(404, "that is no longer being followed")

    def _is_taken(self, name: str, own: Entry | None = None) -> bool:
        return any(entry is not own and entry.name.casefold() == name.casefold() for entry in self.entries)

    def _checked(self, name: str, own: Entry | None = None) -> str:
        name = name.strip()
        if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()) or set(name) & set(_NOT_IN_NAMES):
            raise InputError(f"a name has 1 to {_LONGEST_NAME} characters, and none of {' '.join(_NOT_IN_NAMES)}")
        if self._is_taken(name, own):
            raise Refusal(409, f"something is called {name} already")
        return name

    def _unused_folder(self, name: str) -> Path:
        """What an earlier run kept under this name may be another thing."""
        folders = (self._folder / (f"{name}-{number}" if number > 1 else name) for number in itertools.count(1))
        return next(folder for folder in folders if not folder.exists())


def result_of(entry: Entry, results: Sequence[FrameResult]) -> FrameResult | None:
    return next((result for result in results if result.object == entry.key), None)


def _write_reference(folder: Path, frame: Frame, result: FrameResult) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    stem, mask = f"{frame.stamp.number:06d}", above(result.soft_mask.full(), result.threshold) * np.uint8(255)
    write_whole(folder / f"{stem}{FOCUS_SUFFIX}", render.encode(mask, ".png"))  # first: no photo is left unmarked
    write_whole(folder / f"{stem}.png", render.encode(frame.pixels, ".png"))
