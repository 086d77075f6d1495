"""A stream's frame rate, latency and faults, for the status line and the live view."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cafcn_deploy.inputs.feed import Feed
from cafcn_deploy.inputs.frames import Stamp
from cafcn_deploy.results import FrameResult

_RECENT_FRAMES = 1000
_RATE_SECONDS = 5.0


@dataclass(frozen=True)
class StreamFigures:
    """What a `Meter` reads."""

    frames: int
    present: int
    fps: float
    p50_ms: float
    p99_ms: float
    dropped: int
    reconnections: int
    offline: list[str]

    def __str__(self) -> str:
        return (
            f"{self.frames} frames, {self.fps:.1f} fps, latency p50 {self.p50_ms:.1f} ms, p99 {self.p99_ms:.1f} ms, "
            f"{self.dropped} dropped" + "".join(f"; waiting for {label}" for label in self.offline)
        )


class Meter:
    """Measures a stream as it runs. One thread adds, and any may read."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self._began = feed, time.perf_counter()
        self._ended: float | None = None
        self._frames = self._present = 0
        self._recent: deque[tuple[float, float]] = deque(maxlen=_RECENT_FRAMES)

    def add(self, stamp: Stamp, results: Sequence[FrameResult]) -> None:
        """Count one frame."""
        self._frames += 1
        self._present += any(result.present for result in results)
        self._recent.append((time.perf_counter(), stamp.captured))

    def stop(self) -> None:
        self._ended = time.perf_counter()

    def read(self) -> StreamFigures:
        """The rate is that of the last few seconds, and once stopped, that of the whole run."""
        finished, captured = np.array(self._recent.copy()).reshape(-1, 2).T
        now = time.perf_counter()
        since = max(now - _RATE_SECONDS, finished[0] if len(finished) == _RECENT_FRAMES else self._began)
        fps = self._frames / (self._ended - self._began) if self._ended else (finished > since).sum() / (now - since)
        p50, p99 = np.percentile(1000 * (finished - captured), [50, 99]) if len(finished) else (0, 0)
        captures = self._feed.captures
        return StreamFigures(
            self._frames,
            self._present,
            float(fps),
            float(p50),
            float(p99),
            self._feed.dropped,
            sum(capture.reconnections for capture in captures),
            [capture.source.label for capture in captures if not capture.connected],
        )
