"""A frame on its way through a stream."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, TypeAlias, cast

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.photos import read_full
from cafcn_deploy.types import Photo, Pixels


@dataclass(frozen=True)
class Stamp:
    """Where and when a frame was taken."""

    view: int | None
    """Its source's position among several, or None if there is only one."""
    number: int
    """Counted from 0, dropped frames included."""
    source: str | None = None
    """The source's name, without any password."""
    seconds: float | None = None
    """Since the start of the file or of the run."""
    clock: datetime | None = None
    """Live sources only."""
    captured: float = field(default_factory=time.perf_counter)

    @property
    def name(self) -> str:
        return f"{self.number:06d}" if self.view is None else f"{self.view}/{self.number:06d}"

    def as_record(self) -> dict[str, object]:
        record = {
            "source": self.source,
            "frame": self.number,
            "time": None if self.seconds is None else round(self.seconds, 3),
            "timestamp": self.clock and self.clock.isoformat(timespec="milliseconds"),
        }
        return {key: value for key, value in record.items() if value is not None}


@dataclass(frozen=True)
class Frame:
    photo: Photo
    stamp: Stamp

    @property
    def pixels(self) -> Pixels:
        return read_full(self.photo)

    def taken_now(self) -> "Frame":
        """For a file's frame that has waited for its moment, which is no part of its latency."""
        return replace(self, stamp=replace(self.stamp, captured=time.perf_counter()))


Step: TypeAlias = Sequence[Frame]
"""The frames of one moment, at most one from each source. Empty while a live source has nothing new."""


def make_step(frame: Photo | Sequence[Photo], number: int, copied: bool = False) -> Step:
    """The step for a caller's frame, or for a tuple of frames from several cameras."""
    photos: list[Any] = list(frame) if isinstance(frame, list | tuple) else [frame]
    if not photos:
        raise InputError(f"frame {number}: an empty {type(frame).__name__} holds no picture")
    return [
        Frame(snapshot(photo) if copied else as_photo(photo), Stamp(view if len(photos) > 1 else None, number))
        for view, photo in enumerate(photos)
    ]


def as_photo(value: Any) -> Photo:
    """A file's contents as `bytes`, whichever buffer holds them. Anything else is left for the reader to judge."""
    return bytes(value) if isinstance(value, bytearray | memoryview) else cast(Photo, value)


def snapshot(value: Any) -> Photo:
    """A copy of a photo that will be read later, since many cameras and generators reuse one buffer."""
    photo = as_photo(value)
    try:
        return copy.copy(photo)
    except (OSError, ValueError, TypeError):  # a damaged Pillow image, or no photo at all: the reader will say so
        return photo
