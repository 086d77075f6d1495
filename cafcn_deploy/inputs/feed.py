"""Several sources as one series of steps. A live source keeps only its newest frame; a file drops none."""

import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace

from cafcn_deploy.inputs.capture import Capture, SourceEvent
from cafcn_deploy.inputs.frames import Frame, Step
from cafcn_deploy.inputs.sources import Source

_SAME_MOMENT = 0.002
_HEARTBEAT = 0.2  # how soon whoever waits for a frame sees that it should stop


class Feed:
    """Entering it opens the sources. Setting `stop` ends the steps.

    `paced` plays files at their own speed. Cameras and URLs are given `wait` seconds to appear.
    """

    def __init__(self, sources: Sequence[Source], paced: bool = False, wait: float = 0) -> None:
        self.sources, self._paced, self._wait = _numbered(sources), paced, wait
        self.stop = threading.Event()
        self.captures: list[Capture] = []
        self.dropped = 0
        self._waiting: dict[int | None, Frame] = {}
        self._changed = threading.Condition()

    def __enter__(self) -> "Feed":
        deadline = time.monotonic() + self._wait
        with ExitStack() as stack:
            for view, source in enumerate(self.sources):
                self.captures.append(Capture(source, view if len(self.sources) > 1 else None, self.stop, deadline))
                stack.callback(self.captures[-1].close)
            self._readers = ThreadPoolExecutor(len(self.captures), "cafcn-capture")
            stack.callback(self._readers.shutdown)
            stack.callback(self.stop.set)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def live(self) -> bool:
        return any(capture.live for capture in self.captures)

    def take_events(self) -> list[SourceEvent]:
        """Which sources were lost, came back or ended since the last call."""
        return [capture.events.popleft() for capture in self.captures for _ in range(len(capture.events))]

    def steps(self) -> Iterator[Step]:
        self._began = time.perf_counter()
        return self._newest() if self.live else self._by_time()

    def _by_time(self) -> Iterator[Step]:
        readers = [capture.frames(self._began) for capture in self.captures]
        heads = {reader: frame for reader in readers if (frame := next(reader, None))}
        while heads:
            now = min(_seconds(frame) for frame in heads.values())
            due = [reader for reader, frame in heads.items() if _seconds(frame) <= now + _SAME_MOMENT]
            if self._paced:
                self._wait_until(now)
            yield [heads[reader].taken_now() for reader in due]
            for reader in due:
                if frame := next(reader, None):
                    heads[reader] = frame
                else:
                    del heads[reader]

    def _newest(self) -> Iterator[Step]:
        readers: list[Future[None]] = [self._readers.submit(self._read, capture) for capture in self.captures]
        while not self.stop.is_set():
            with self._changed:
                self._changed.wait_for(lambda: self._waiting, _HEARTBEAT)
                step, self._waiting = list(self._waiting.values()), {}
                self._changed.notify_all()
            for reader in readers:
                if reader.done():
                    reader.result()
            yield step

    def _read(self, capture: Capture) -> None:
        for frame in capture.frames(self._began):
            if not capture.live:  # beside a live source, a file plays at its own speed
                self._wait_until(_seconds(frame))
                frame = frame.taken_now()
            with self._changed:
                while not capture.live and capture.view in self._waiting and not self.stop.is_set():
                    self._changed.wait(_HEARTBEAT)
                self.dropped += capture.view in self._waiting and not self.stop.is_set()
                self._waiting[capture.view] = frame
                self._changed.notify_all()

    def _wait_until(self, seconds: float) -> None:
        self.stop.wait(self._began + seconds - time.perf_counter())


def _numbered(sources: Sequence[Source]) -> list[Source]:
    """Among several sources, a URL is told by its number, as is any other source whose label is taken."""
    labels = [source.label for source in sources]
    return [
        replace(source, label=f"{source.label} #{view}")
        if len(sources) > 1 and (source.kind == "url" or labels.count(source.label) > 1)
        else source
        for view, source in enumerate(sources)
    ]


def _seconds(frame: Frame) -> float:
    return frame.stamp.seconds or 0.0
