"""One stream's state, and the order in which its frames pass through the pool."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Generic, NamedTuple, TypeVar

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.followers import Followers
from cafcn_deploy.inference.instance_ids import InstanceTracker
from cafcn_deploy.inference.motion import cell_colours
from cafcn_deploy.inference.pool import Turn, WorkerPool
from cafcn_deploy.inference.presence import Postprocessor
from cafcn_deploy.inference.references import Mark, read_mark
from cafcn_deploy.inference.smoothing import Smoother
from cafcn_deploy.inputs.frames import Frame, Step, make_step
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.results import FrameResult
from cafcn_deploy.types import Photo

S = TypeVar("S")
T = TypeVar("T")
FinishFrame = Callable[[Frame, LoadedPhoto, Sequence[FrameResult]], T]
"""Takes a frame and its result for each object. It runs on the pool, and its value is what the caller gets."""

_CHECK_SECONDS = 0.25  # how soon a stream that waits for a frame sees that its Predictor is closed


@dataclass(frozen=True)
class Notice(Generic[T]):
    """Something among a stream's steps that is not a frame. `Session.run` yields its value in its place."""

    value: T


class _Turns(NamedTuple):
    """A step's turns at the stages that go in order. Everything between them runs in parallel."""

    detect: Turn
    smooth: Turn
    identify: Turn


class Session:
    """A stream that is pushed one frame at a time. `Predictor.session` makes one."""

    def __init__(
        self, detector: Followers, side: int, pool: WorkerPool, postprocessor: Postprocessor, smooth: bool
    ) -> None:
        self._detector, self._side, self._pool, self._postprocessor = detector, side, pool, postprocessor
        self._smooths = smooth
        self._smoothers: dict[int | None, Smoother] = defaultdict(lambda: Smoother(postprocessor.min_score))
        self._new_ids: Iterator[int] = itertools.count(1)
        self._trackers: dict[tuple[int | None, str | None], InstanceTracker] = defaultdict(
            lambda: InstanceTracker(self._new_ids)
        )
        self._numbers = itertools.count()
        self._last: _Turns | None = None
        self._lock = threading.Lock()

    def push(self, frame: Photo | Sequence[Photo]) -> list[FrameResult]:
        """The results for the next frame: one for each object, and for each camera if `frame` is a tuple.

        A frame that cannot be read raises `InputError`, and the session can go on with the next.
        """
        by_camera = self.submit(make_step(frame, next(self._numbers)), only_results).result()
        return [result for results in by_camera for result in results]

    def follow(
        self,
        name: str | None,
        mark: Mark,
        frame: Photo | None = None,
        view: int | None = None,
        since: Sequence[Photo] = (),
    ) -> None:
        """Follow the thing that a box or a mask marks in `frame`, or else in the next frame. Any thread may call it.

        `view` is the source's position, if there are several. If `frame` is an old one, give a few of the frames
        `since` then, through which the thing is followed first.
        """

        def add() -> None:
            start = mark if frame is None else read_mark(mark, LoadedPhoto(frame, self._side))
            self._detector.add(name, start, view, (LoadedPhoto(photo, self._side) for photo in since))

        self._pool.submit(add).result()

    def unfollow(self, name: str | None) -> None:
        self._detector.remove(name)
        for key in [key for key in list(self._trackers) if key[1] == name]:
            self._trackers.pop(key, None)

    def rename(self, name: str | None, new: str) -> None:
        """Go on following a thing under another name. Its instances get new ids."""
        self._detector.rename(name, new)

    def start_ids_at(self, first: int) -> None:
        """Before the first frame: carry on after the ids of an earlier stream."""
        self._new_ids = itertools.count(first)

    def submit(self, step: Step, finish: FinishFrame[T]) -> Future[list[T]]:
        """Start on a step without waiting for it. Its future holds a value for each frame."""
        self._pool.check()
        with self._lock:
            turns = _Turns(*map(Turn, self._last)) if self._last else _Turns(Turn(), Turn(), Turn())
            future = self._pool.submit(self._process, step, turns, finish)
            self._last = turns
        return future

    def run(
        self, steps: Iterable[Step | Notice[T]], finish: FinishFrame[T], ahead: int, patience: float | None = None
    ) -> Generator[T, None, None]:
        """Yield a value for each frame, in order. With `ahead`, another thread keeps that many steps under way.

        If the caller leaves early, that thread is given `patience` seconds to come back from `steps`.
        """

        def submit(step: Step | Notice[T]) -> Future[list[T]]:
            if not isinstance(step, Notice):
                return self.submit(step, finish)
            ready = Future[list[T]]()
            ready.set_result([step.value])
            return ready

        if not ahead:
            for step in filter(None, steps):
                yield from submit(step).result()
            return
        reader = _ReadAhead(iter(steps), submit, ahead)
        try:
            while (values := reader.next_values(self._pool.check)) is not None:
                yield from values
        finally:
            reader.close(patience)

    def _process(self, step: Step, turns: _Turns, finish: FinishFrame[T]) -> list[T]:
        try:
            photos, views = [self._read(frame) for frame in step], [frame.stamp.view for frame in step]
            detections = self._detector.detect(photos, views, turns.detect)
            if self._smooths:
                detections = self._smooth(photos, views, detections, turns.smooth)
            results = [self._results(*parts) for parts in zip(step, photos, detections, strict=True)]
            self._identify([result for own in results for result in own], turns.identify)
        finally:
            for turn in turns:
                turn.finish()
        return [finish(*parts) for parts in zip(step, photos, results, strict=True)]

    def _read(self, frame: Frame) -> LoadedPhoto:
        try:
            return LoadedPhoto(frame.photo, self._side)
        except InputError as error:
            raise InputError(f"frame {frame.stamp.number}: {error}") from error

    def _smooth(
        self, photos: Sequence[LoadedPhoto], views: Sequence[int | None], raw: list[list[Detection]], turn: Turn
    ) -> list[list[Detection]]:
        if all(detection.steady for own in raw for detection in own):
            return raw
        cells = [cell_colours(photo.picture.pixels) for photo in photos]
        with turn:
            return [self._smoothers[view](own, colours) for view, own, colours in zip(views, raw, cells, strict=True)]

    def _results(self, frame: Frame, photo: LoadedPhoto, detections: Sequence[Detection]) -> list[FrameResult]:
        results = self._postprocessor.results(frame.stamp.name, photo, detections)
        return [FrameResult.of(result, frame.stamp) for result in results]

    def _identify(self, results: Sequence[FrameResult], turn: Turn) -> None:
        boxes = [[instance.box for instance in result.instances] for result in results]
        with turn:
            for result, own in zip(results, boxes, strict=True):
                result.set_ids(self._trackers[result.stamp.view, result.object](own))


def only_results(frame: Frame, photo: LoadedPhoto, results: Sequence[FrameResult]) -> Sequence[FrameResult]:
    """The `FinishFrame` that does nothing more."""
    return results


class _ReadAhead(Generic[S, T]):
    """A thread that takes steps and submits them, while fewer than `ahead` are under way."""

    def __init__(self, steps: Iterator[S], submit: Callable[[S], Future[list[T]]], ahead: int) -> None:
        self._steps, self._submit = steps, submit
        self._under_way = SimpleQueue[Future[list[T]] | BaseException | None]()
        self._room, self._lock, self._closed = threading.Semaphore(ahead), threading.Lock(), False
        self._thread = threading.Thread(target=self._read, name="cafcn-feed", daemon=True)
        self._thread.start()

    def next_values(self, check: Callable[[], None]) -> list[T] | None:
        """The next step's values, or None at the end. `check` is called while no step comes."""
        while True:
            try:
                item = self._under_way.get(timeout=_CHECK_SECONDS)
                break
            except Empty:
                check()
        if isinstance(item, BaseException):
            raise item
        values = None if item is None else item.result()
        self._room.release()
        return values

    def close(self, patience: float | None) -> None:
        with self._lock:
            self._closed = True
        self._room.release()
        self._thread.join(patience)
        while not self._under_way.empty():
            item = self._under_way.get()
            if isinstance(item, Future):
                item.exception()  # not cancelled, since the steps after it wait for its turns

    def _read(self) -> None:
        try:
            # Room comes first, so that a live source hands over the frame that is newest by then.
            while self._room.acquire() and not self._closed:
                step = next(self._steps, None)
                if step is None:
                    break
                with self._lock:
                    if step and not self._closed:
                        self._under_way.put(self._submit(step))
                    else:
                        self._room.release()
            self._under_way.put(None)
        except BaseException as error:
            self._under_way.put(error)
