"""Reads one source's frames: a file's to its end, and a live one's through any number of faults."""

import logging
import threading
import time
from collections.abc import Iterator
from datetime import datetime, timezone
from pathlib import Path

import cv2
import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.frames import Frame, Stamp
from cafcn_deploy.inputs.sources import Source
from cafcn_deploy.types import Pixels

log = logging.getLogger(__name__)

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0
_USUAL_RATE = 30.0
_MOST_BAD_FRAMES = 250  # in a row, before a file counts as ended
_COUNTED_CONTAINERS = (".mp4", ".m4v", ".mov")  # for others, the frame count is a guess from the duration
_WHY_NOT = {
    "file": "not a video that can be read; if it is still being copied or recorded, wait until it is whole",
    "url": "no video came; check the address, the user and the password",
    "device": "no picture came; check that it is plugged in and not in use, and that you may read it",
    "pipeline": "no picture came; try it with gst-launch-1.0",
}


class Capture:
    """Making one reads the first frame, so that a wrong source fails at once. One thread may use it."""

    def __init__(self, source: Source, view: int | None, stop: threading.Event) -> None:
        self.source, self.view, self._stop = source, view, stop
        self.reconnections = 0
        self.failure: str | None = None
        """Why a file gave fewer frames than it should have."""
        self._first = self._connect()
        if self._first is None:
            raise InputError(f"{source.label}: {_WHY_NOT[source.kind]}")
        self.connected = True
        height, width = self._first.shape[:2]
        if source.size and source.size != (width, height):
            log.warning("%s: gives %d×%d, not the %d×%d asked for.", source.label, width, height, *source.size)
        self.length = max(0, int(self._video.get(cv2.CAP_PROP_FRAME_COUNT)))
        download = str(source.target).lower().startswith(("http:", "https:")) and self.length > 0
        self.live = source.kind != "file" and not download
        stated = self._video.get(cv2.CAP_PROP_FPS)
        self._own_rate = stated if 0 < stated <= 1000 else _USUAL_RATE
        self.rate = min(self._own_rate, source.fps or self._own_rate)

    def frames(self, began: float) -> Iterator[Frame]:
        """`began` is when the run did, by `time.perf_counter`."""
        due = 0.0
        for number, (pixels, seconds) in enumerate(self._live(began) if self.live else self._recorded()):
            if self.source.fps:
                # Half a frame of slack, or jitter would thin a source that already has the right rate.
                if seconds < due - 0.5 / max(self._own_rate, self.source.fps):
                    continue
                due = max(due, seconds - 0.5 / self.source.fps) + 1 / self.source.fps
            clock = datetime.now(timezone.utc) if self.live else None
            stamp = Stamp(self.view, number, self.source.label, seconds, clock)
            yield Frame(_as_rgb(pixels), stamp)

    def close(self) -> None:
        self._video.release()

    def _connect(self) -> Pixels | None:
        self._video = self.source.open()
        if (pixels := self._read()) is None:
            self.close()
        return pixels

    def _read(self) -> Pixels | None:
        try:
            done, pixels = self._video.read()
        except cv2.error:  # a USB camera's torn JPEG
            return None
        return np.asarray(pixels, np.uint8) if done and pixels is not None and pixels.size else None

    def _recorded(self) -> Iterator[tuple[Pixels, float]]:
        pixels, count, seconds, skipped = self._first, 0, 0.0, 0
        while pixels is not None:
            stated = self._video.get(cv2.CAP_PROP_POS_MSEC) / 1000
            seconds = 0.0 if not count else stated if stated > seconds else seconds + 1 / self._own_rate
            yield pixels, seconds
            if self._stop.is_set():
                return
            count += 1
            tries = _MOST_BAD_FRAMES if self.source.kind == "file" and count < self.length else 1
            bad, pixels = next(((n, read) for n in range(tries) if (read := self._read()) is not None), (0, None))
            skipped += bad
        if Path(self.source.label).suffix.lower() in _COUNTED_CONTAINERS:
            # A file trimmed without encoding again holds frames that are never shown.
            short = count < self.length - 2 and self._count_packets() < self.length
        else:
            short = max(count, seconds * self._own_rate) < self.length - max(2, self._own_rate / 2)
        if short or skipped:
            self.failure = f"{self.source.label}: cut off or damaged; {count} of its {self.length} frames could be read"

    def _count_packets(self) -> int:
        self.close()
        self._video, count = self.source.open(), 0
        self._video.set(cv2.CAP_PROP_FORMAT, -1)  # undecoded
        while self._video.grab():
            count += 1
        return count

    def _live(self, began: float) -> Iterator[tuple[Pixels, float]]:
        pixels, pause, since = self._first, FIRST_PAUSE, began
        while not self._stop.is_set():
            if pixels is not None:
                yield pixels, time.perf_counter() - began
                pixels = self._read()
                continue
            # After one failed read, an unplugged camera reports success with its last frame: always reopen.
            self.close()
            if self.connected:
                log.warning("%s: lost; reconnecting until it is back.", self.source.label)
                self.connected = False
                if time.perf_counter() - since > LONGEST_PAUSE:  # one that fails again at once keeps backing off
                    pause = FIRST_PAUSE
            if not self._stop.wait(pause) and (pixels := self._connect()) is not None:
                log.info("%s: back, at %d×%d.", self.source.label, *pixels.shape[1::-1])
                self.connected, self.reconnections, since = True, self.reconnections + 1, time.perf_counter()
            pause = min(2 * pause, LONGEST_PAUSE)


def _as_rgb(pixels: Pixels) -> Pixels:
    if pixels.ndim == 2:
        return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB), np.uint8)
    return np.asarray(cv2.cvtColor(pixels, cv2.COLOR_BGR2RGB, pixels), np.uint8)
