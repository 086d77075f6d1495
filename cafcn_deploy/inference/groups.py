"""Runs groups of photos on a thread pool. Each task reads, infers and writes, so all of them overlap."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass, replace
from os import PathLike, fspath
from typing import Generic, TypeVar

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.model import MEMBER_PRIOR, Bank, Encoded, Inference
from cafcn_deploy.inference.refine import refine
from cafcn_deploy.inputs.folders import spread
from cafcn_deploy.inputs.photos import read_full, read_picture
from cafcn_deploy.results import Failure, Result
from cafcn_deploy.types import Array, Photo

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    name: str
    photos: Sequence[Photo]
    references: Bank | None = None
    """If given, the photos are searched for this object instead of being compared with each other."""


Finish = Callable[[Group, int, Result | Failure], T]
"""Takes a photo's group, index and outcome. It runs on the pool, and its value is what the caller gets."""


@dataclass(frozen=True)
class Pipeline:
    inference: Inference
    pool: Executor
    threads: int
    capacity: int
    refine: bool

    def run(self, groups: Iterable[Group], finish: Finish[T]) -> Generator[T, None, None]:
        """Yield a value for each photo, in order. Memory does not grow with a group's size."""
        window: deque[Future[list[T]]] = deque()
        try:
            for job in self._one_ahead(groups, finish):
                for future in job.submit():
                    window.append(future)
                    if len(window) > 8 * self.threads:
                        # Waking for every photo would cost the workers the interpreter lock each time.
                        wait([window[len(window) // 2]])
                        while window and window[0].done():
                            yield from window.popleft().result()
            while window:
                yield from window.popleft().result()
        finally:
            wait([future for future in window if not future.cancel()])

    def _one_ahead(self, groups: Iterable[Group], finish: Finish[T]) -> Iterator["_Job[T]"]:
        """The next group's bank is queued before this group's decoding, so no thread waits for a bank."""
        previous = None
        for group in groups:
            job = _Job(self, group, finish)
            if previous:
                yield previous
            previous = job
        if previous:
            yield previous


@dataclass(frozen=True)
class _Chunk:
    indices: Sequence[int]
    failures: dict[int, InputError]
    encoded: Encoded | None
    summaries: Sequence[Array] = ()

    @property
    def readable(self) -> list[int]:
        return [index for index in self.indices if index not in self.failures]


class _Job(Generic[T]):
    def __init__(self, pipeline: Pipeline, group: Group, finish: Finish[T]) -> None:
        self.pipeline, self.inference, self.group, self.finish = pipeline, pipeline.inference, group, finish
        count = len(group.photos)
        # Small groups are cut finer than a batch, so that every thread has photos to read.
        self.step = max(1, min(self.inference.backend.batch_size, count // pipeline.threads))
        self.bank, self.members, self.lock = group.references, dict[int, int](), threading.Lock()
        banked = [] if group.references else spread(count, pipeline.capacity)
        # Features are kept where the bank's photos can be decoded in the batches that they were encoded in.
        self.keeps_features = len(banked) == count or self.step == 1
        self.banked = {
            indices[0]: pipeline.pool.submit(self._encode, indices, banked=True) for indices in self._chunks(banked)
        }

    def submit(self) -> Iterator[Future[list[T]]]:
        for indices in self._chunks(range(len(self.group.photos))):
            yield self.pipeline.pool.submit(self._decode, indices)

    def _chunks(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        return (indices[start : start + self.step] for start in range(0, len(indices), self.step))

    def _encode(self, indices: Sequence[int], banked: bool = False) -> _Chunk:
        pictures, failures = [], {}
        for index in indices:
            try:
                pictures.append(read_picture(self.group.photos[index], self.inference.manifest.input_size))
            except InputError as error:
                failures[index] = error
        encoded = self.inference.encode(pictures) if pictures else None
        summaries = self.inference.summaries(encoded) if encoded and banked else ()
        return _Chunk(indices, failures, encoded if self.keeps_features or not banked else None, summaries)

    def _ready_bank(self) -> Bank:
        with self.lock:
            if self.bank is None:
                chunks = [future.result() for future in self.banked.values()]
                spares = iter(range(len(self.group.photos)))
                while not any(chunk.summaries for chunk in chunks):  # every photo chosen for it was unreadable
                    chunks = [self._encode([next(spares)], banked=True)]
                self.members = {index: n for n, index in enumerate(i for chunk in chunks for i in chunk.readable)}
                summaries = [summary for chunk in chunks for summary in chunk.summaries]
                self.bank = self.inference.make_bank(summaries, MEMBER_PRIOR)
            return self.bank

    def _decode(self, indices: Sequence[int]) -> list[T]:
        kept = self.banked.get(indices[0]) if self.keeps_features else None
        chunk = kept.result() if kept else self._encode(indices)
        outcomes: dict[int, Result | Failure] = {i: Failure(self._name(i), e) for i, e in chunk.failures.items()}
        if chunk.encoded:
            bank, readable = self._ready_bank(), chunk.readable
            names, members = [self._name(i) for i in readable], [self.members.get(i) for i in readable]
            outcomes |= zip(readable, self.inference.decode(chunk.encoded, bank, names, members), strict=True)
        return [self._finish(index, outcomes[index]) for index in indices]

    def _finish(self, index: int, outcome: Result | Failure) -> T:
        try:
            if self.pipeline.refine and isinstance(outcome, Result) and outcome.small_mask.any():
                outcome = replace(outcome, small_mask=refine(outcome.small_mask, read_full(self.group.photos[index])))
            return self.finish(self.group, index, outcome)
        except InputError as error:  # the photo changed or went between its two readings
            if isinstance(outcome, Failure):
                raise
            return self.finish(self.group, index, Failure(outcome.name, error))

    def _name(self, index: int) -> str:
        photo = self.group.photos[index]
        return fspath(photo) if isinstance(photo, str | PathLike) else str(index)
