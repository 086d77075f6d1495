"""Remembers which frames browsers have on screen, so that a box can start from the frame that it was drawn on."""

import secrets
import threading
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from cafcn_deploy.inputs.frames import Frame
from cafcn_deploy.results import FrameResult
from cafcn_deploy.serve.responses import Refusal

_SENT_FRAMES = 8  # for each source
_MOST_HOLDS, _HOLD_SECONDS = 4, 120
_MOST_SINCE = 3  # each delays the first followed frame by one step of the model


class Shown(NamedTuple):
    """A frame and its results."""

    frame: Frame
    results: Sequence[FrameResult]
    arrived: float


@dataclass
class Hold:
    """A frame on which a box is being drawn, and evenly spaced frames of those that have come since."""

    frame: Frame
    since: list[Frame] = field(default_factory=list)
    began: float = field(default_factory=time.monotonic)
    _spacing: int = 3
    _count: int = 0

    def offer(self, frame: Frame) -> None:
        self._count += 1
        if self._count % self._spacing == 0:
            self.since = [*self.since, frame]
        if len(self.since) > _MOST_SINCE:
            self.since, self._spacing = self.since[1::2], 2 * self._spacing


class Screens:
    """Each source's newest frame, the last few that were sent, and those that are held. Any thread may call it."""

    def __init__(self) -> None:
        self.run = secrets.token_hex(4)
        """Tells this run's pictures from those of the last one on the same port."""
        self._newest: dict[int, Shown] = {}
        self._sent: dict[int, deque[Frame]] = defaultdict(lambda: deque(maxlen=_SENT_FRAMES))
        self._holds: dict[str, Hold] = {}
        self._changed = threading.Condition()

    def key(self, frame: Frame) -> str:
        return f"{self.run}-{frame.stamp.view or 0}-{frame.stamp.number}"

    def show(self, frame: Frame, results: Sequence[FrameResult]) -> None:
        now = time.monotonic()
        with self._changed:
            self._newest[frame.stamp.view or 0] = Shown(frame, results, now)
            self._holds = {key: hold for key, hold in self._holds.items() if now - hold.began < _HOLD_SECONDS}
            for hold in self._holds.values():
                if hold.frame.stamp.view == frame.stamp.view:
                    hold.offer(frame)
            self._changed.notify_all()

    def newest(self) -> dict[int, Shown]:
        return self._newest.copy()

    def send(self, view: int, after: str | None, patience: float) -> Shown | None:
        """The source's newest frame, or None if for `patience` seconds it stays the one with the key `after`."""
        with self._changed:
            if not self._changed.wait_for(lambda: self.key(self._newest[view].frame) != after, patience):
                return None
            shown, sent = self._newest[view], self._sent[view]
            if not sent or sent[-1] is not shown.frame:
                sent.append(shown.frame)
            return shown

    def wait_for_object(self, view: int, name: str, patience: float) -> None:
        """Return once the source's newest frame has a result for it, or after `patience` seconds."""
        with self._changed:
            self._changed.wait_for(lambda: any(one.object == name for one in self._newest[view].results), patience)

    def hold(self, key: str) -> Hold:
        with self._changed:
            if key not in self._holds:
                frames = [frame for sent in self._sent.values() for frame in sent if self.key(frame) == key]
                if not frames:
                    raise Refusal(409, "that picture is too old; draw the box again")
                self._holds[key] = Hold(frames[0])
            if len(self._holds) > _MOST_HOLDS:
                del self._holds[next(iter(self._holds))]
            return self._holds[key]

    def release(self, key: str) -> None:
        with self._changed:
            self._holds.pop(key, None)
