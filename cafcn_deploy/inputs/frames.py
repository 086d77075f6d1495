"""A frame on its way through a stream, and its result."""

import copy
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any, TypeAlias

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


def number_frames(frames: Iterable[Photo | Sequence[Photo]], copied: bool) -> Iterator[Step]:
    """Steps from a caller's frames. Those read ahead are `copied`, since many readers reuse one buffer."""
    for number, item in enumerate(frames):
        photos: list[Any] = list(item) if isinstance(item, list | tuple) else [item]
        if not photos:
            raise InputError(f"frame {number}: an empty {type(item).__name__} holds no picture")
        yield [
            Frame(copy.copy(photo) if copied else photo, Stamp(view if len(photos) > 1 else None, number))
            for view, photo in enumerate(photos)
        ]
