"""Reads one source's frames: a file's to its end, and a live one's through any number of faults."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from typing import Literal

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.frames import Frame, Stamp
from cafcn_deploy.inputs.reader import Decoded
from cafcn_deploy.inputs.sources import Source

log = logging.getLogger(__name__)

State = Literal["online", "offline", "ended"]

FIRST_PAUSE, LONGEST_PAUSE = 0.25, 8.0
_LONGEST_FIRST_PAUSE = 2.0
_MOST_EVENTS = 1000  # that nobody has taken
_NO_FIRST_FRAME = {
    "file": "not a video that can be read; none of its frames could be decoded",
    "folder": "none of its photos can be read",
    "url": "no video came; it answered, but sent no picture",
    "device": "no picture came; check that it is plugged in and not in use, and that you may read it",
    "pipeline": "no picture came; try it with gst-launch-1.0",
}


@dataclass(frozen=True)
class SourceEvent:
    """A live source was lost or came back, or a recording ended."""

    view: int | None
    source: str
    state: State
    seconds: float
    clock: datetime | None
    """Live sources only."""
    error: str | None = None
    """Why a recording ended early."""
    next_frame: int = 0
    """The event came after the frames with lower numbers."""

    def as_record(self) -> dict[str, object]:
        record: dict[str, object] = {"source": self.source, "state": self.state, "time": round(self.seconds, 3)}
        if self.clock:
            record["timestamp"] = self.clock.isoformat(timespec="milliseconds")
        return record | ({"name": self.source, "error": self.error} if self.error else {})


class Capture:
    """One source's frames, for one thread. Making one reads the first, so that a wrong source fails at once.

    A camera or a URL is tried until `deadline`, by `time.monotonic`.
    """

    def __init__(self, source: Source, view: int | None, stop: threading.Event, deadline: float = 0) -> None:
        self.source, self.view, self._stop = source, view, stop
        self.state: State = "online"
        self.events: deque[SourceEvent] = deque(maxlen=_MOST_EVENTS)
        """Each change of `state`, until it is taken."""
        self.reconnections = 0
        self.failure: str | None = None
        """Why a file gave fewer frames than it should have."""
        self._next_number = 0
        self.first = self._connect_by(deadline)
        if source.size and source.size != self.first.size:
            log.warning("%s: gives %d×%d, not the %d×%d asked for.", source.label, *self.first.size, *source.size)
        self.live, self.pixel_aspect = self._reader.live, self._reader.pixel_aspect
        self._own_rate = self._reader.rate
        self.rate = min(self._own_rate, source.fps or self._own_rate)

    @property
    def connected(self) -> bool:
        return self.state != "offline"

    def frames(self, began: float) -> Iterator[Frame]:
        """`began` is when the run did, by `time.perf_counter`."""
        due, fps = 0.0, self.source.fps
        for decoded in self._live(began) if self.live else self._recorded():
            number = self._next_number + decoded.skipped
            self._next_number = number + 1
            if fps:
                # Half a frame of slack, or jitter would thin a source that already has the right rate.
                if decoded.seconds < due - 0.5 / max(self._own_rate, fps):
                    continue
                due = max(due, decoded.seconds - 0.5 / fps) + 1 / fps
            yield Frame(decoded.photo, Stamp(self.view, number, self.source.label, decoded.seconds, self._clock()))

    def close(self) -> None:
        self._reader.close()

    def _clock(self) -> datetime | None:
        return datetime.now(timezone.utc) if self.live else None

    def _enter(self, state: State, seconds: float) -> None:
        self.state = state
        label = self.source.label
        self.events.append(
            SourceEvent(self.view, label, state, seconds, self._clock(), self.failure, self._next_number)
        )

    def _connect_by(self, deadline: float) -> Decoded:
        pause = FIRST_PAUSE
        while True:
            try:
                return self._connect()
            except InputError as error:
                left = deadline - time.monotonic()
                if self.source.path or left <= 0:
                    raise
                if pause == FIRST_PAUSE:
                    log.warning("%s. Waiting for it.", error)
                if self._stop.wait(min(pause, left)):
                    raise
            pause = min(2 * pause, _LONGEST_FIRST_PAUSE)

    def _connect(self) -> Decoded:
        try:
            self._reader = self.source.open()
        except InputError as error:
            raise InputError(f"{self.source.label}: {error}") from None
        first = self._reader.read()
        if first is None:
            self.close()
            raise InputError(f"{self.source.label}: {_NO_FIRST_FRAME[self.source.kind]}")
        return first

    def _recorded(self) -> Iterator[Decoded]:
        decoded: Decoded | None = self.first
        seconds = 0.0
        while decoded is not None:
            seconds = decoded.seconds
            yield decoded
            if self._stop.is_set():
                return
            decoded = self._reader.read()
        if self._reader.damage:
            self.failure = f"{self.source.label}: {self._reader.damage}"
        self._enter("ended", seconds)

    def _live(self, began: float) -> Iterator[Decoded]:
        decoded: Decoded | None = self.first
        pause, since = FIRST_PAUSE, began
        while not self._stop.is_set():
            if decoded is not None:
                yield replace(decoded, seconds=time.perf_counter() - began)
                decoded = self._reader.read()
                continue
            # After one failed read, an unplugged camera reports success with its last frame: always reopen.
            self.close()
            if self.state == "online":
                log.warning("%s: lost; reconnecting until it is back.", self.source.label)
                self._enter("offline", time.perf_counter() - began)
                if time.perf_counter() - since > LONGEST_PAUSE:  # one that fails again at once keeps backing off
                    pause = FIRST_PAUSE
            decoded = None if self._stop.wait(pause) else self._reconnect()
            if decoded is not None:
                log.info("%s: back, at %d×%d.", self.source.label, *decoded.size)
                self.reconnections, since = self.reconnections + 1, time.perf_counter()
                self._enter("online", since - began)
            pause = min(2 * pause, LONGEST_PAUSE)

    def _reconnect(self) -> Decoded | None:
        try:
            return self._connect()
        except InputError:
            return None
