"""Runs a stream's steps on the thread pool. Only the bank and the steadying go strictly in order."""

import threading
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from queue import SimpleQueue
from typing import Generic, TypeVar

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.banks import RollingBank
from cafcn_deploy.inference.groups import Pipeline
from cafcn_deploy.inference.model import Bank
from cafcn_deploy.inference.refine import refine
from cafcn_deploy.inference.steady import LENIENT_PRIOR, Steadier, prior_for_frames
from cafcn_deploy.inputs.frames import Frame, Step
from cafcn_deploy.inputs.photos import read_picture
from cafcn_deploy.results import FrameResult, Result
from cafcn_deploy.types import Picture, Pixels

T = TypeVar("T")
FinishFrame = Callable[[Frame, FrameResult], T]
"""It runs on the pool, and its value is what the caller gets."""


@dataclass(frozen=True)
class _Turns:
    """Set when a step has left the stages that go in order."""

    banked: threading.Event = field(default_factory=threading.Event)
    steadied: threading.Event = field(default_factory=threading.Event)

    def pass_all(self) -> None:
        self.banked.set()
        self.steadied.set()


@contextmanager
def _in_turn(before: threading.Event, own: threading.Event) -> Iterator[None]:
    before.wait()  # the pool starts tasks in order, so the step before is already running
    yield
    own.set()


class Stream(Generic[T]):
    def __init__(self, pipeline: Pipeline, references: Bank | None, finish: FinishFrame[T]) -> None:
        self._pipeline, self._inference = pipeline, pipeline.inference
        self._references, self._finish = references, finish
        self._rolling = RollingBank(pipeline.inference, pipeline.capacity)
        self._steadiers: dict[int | None, Steadier] = {}
        self._last = _Turns()
        self._last.pass_all()

    def run(self, steps: Iterable[Step], ahead: int) -> Generator[T, None, None]:
        """Yield a value for each frame, in order. With `ahead`, another thread keeps that many steps under way."""
        if ahead:
            yield from self._run_ahead(iter(steps), ahead)
        else:
            for step in filter(None, steps):
                yield from self._submit(step).result()

    def _run_ahead(self, steps: Iterator[Step], ahead: int) -> Generator[T, None, None]:
        under_way = SimpleQueue[Future[list[T]] | BaseException | None]()
        room, closing = threading.Semaphore(ahead), threading.Event()

        def feed() -> None:
            try:
                # Room comes first, so that a live source hands over the frame that is newest by then.
                while room.acquire() and not closing.is_set() and (step := next(steps, None)) is not None:
                    if step:
                        under_way.put(self._submit(step))
                    else:
                        room.release()
                under_way.put(None)
            except BaseException as error:
                under_way.put(error)

        (feeder := threading.Thread(target=feed, name="cafcn-feed", daemon=True)).start()
        try:
            while (item := under_way.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                values = item.result()
                room.release()
                yield from values
        finally:
            closing.set()
            room.release()
            feeder.join()
            left = [under_way.get() for _ in range(under_way.qsize())]
            wait([item for item in left if isinstance(item, Future) and not item.cancelled()])

    def _submit(self, step: Step) -> Future[list[T]]:
        before, own = self._last, _Turns()
        self._last = own
        try:
            future = self._pipeline.pool.submit(self._process, step, before, own)
        except RuntimeError as error:
            raise InputError("this Predictor is closed") from error
        future.add_done_callback(lambda _: own.pass_all())  # a step that fails must not hold up the next
        return future

    def _process(self, step: Step, before: _Turns, own: _Turns) -> list[T]:
        inference, size = self._inference, self._inference.backend.batch_size
        pictures, stamps = [self._read(frame) for frame in step], [frame.stamp for frame in step]
        parts = [slice(start, start + size) for start in range(0, len(step), size)]
        batches = [inference.encode(pictures[part]) for part in parts]
        members: Sequence[int | None] = [None] * len(step)
        if (bank := self._references) is None:
            with _in_turn(before.banked, own.banked):
                bank, members = self._rolling.advance([stamp.view for stamp in stamps], batches)
        lenient, names = replace(bank, prior=LENIENT_PRIOR), [stamp.name for stamp in stamps]
        results = [
            result
            for batch, part in zip(batches, parts, strict=True)
            for result in inference.decode(batch, lenient, names[part], members[part])
        ]
        with _in_turn(before.steadied, own.steadied):
            steadied = [
                self._steadier(stamp.view)(result, picture.pixels, prior_for_frames(bank))
                for stamp, result, picture in zip(stamps, results, pictures, strict=True)
            ]
        return [self._conclude(f, result, *steady) for f, result, steady in zip(step, results, steadied, strict=True)]

    def _steadier(self, view: int | None) -> Steadier:
        if view not in self._steadiers:
            own_group = view is None and self._references is None
            self._steadiers[view] = Steadier(self._inference.manifest.judges_presence, own_group)
        return self._steadiers[view]

    def _read(self, frame: Frame) -> Picture:
        try:
            return read_picture(frame.photo, self._inference.manifest.input_size)
        except InputError as error:
            raise InputError(f"frame {frame.stamp.number}: {error}") from error

    def _conclude(self, frame: Frame, raw: Result, score: float, mask: Pixels) -> T:
        if self._pipeline.refine and mask.any():
            mask = refine(mask, frame.pixels)
        return self._finish(
            frame, FrameResult(raw.name, raw.size, score, raw.threshold, mask, raw.attention, frame.stamp)
        )
