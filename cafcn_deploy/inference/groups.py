"""Runs groups of photos on the pool. Each task reads, infers and writes, so all of those overlap."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Generic, TypeVar

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.detection import MEMBER_PRIOR, Detection
from cafcn_deploy.inference.model import Bank, Encoded, Model
from cafcn_deploy.inference.pool import WorkerPool, abort
from cafcn_deploy.inference.presence import Postprocessor
from cafcn_deploy.inference.references import References
from cafcn_deploy.inputs.folders import spread
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.photos import read_picture
from cafcn_deploy.results import Failure, Result
from cafcn_deploy.types import Array, Photo, Picture

T = TypeVar("T")


@dataclass(frozen=True)
class Group:
    """Photos that are predicted together."""

    name: str
    photos: Sequence[Photo]
    references: References | None = None
    """If given, the photos are searched for these objects instead of being compared with each other."""


@dataclass(frozen=True)
class Prediction:
    """A photo, and a result for each object."""

    photo: LoadedPhoto
    results: Sequence[Result]


Finish = Callable[[Group, int, Prediction | Failure], T]
"""Takes a photo's group, index and outcome. It runs on the pool, and its value is what the caller gets."""


@dataclass(frozen=True)
class GroupRunner:
    """Runs any number of groups of any size in flat memory."""

    model: Model
    pool: WorkerPool
    capacity: int
    """The most photos in a group's bank."""
    postprocessor: Postprocessor

    def run(self, groups: Iterable[Group], finish: Finish[T]) -> Generator[T, None, None]:
        """Yield a value for each photo, in order."""
        window: deque[Future[list[T]]] = deque()
        try:
            for tasks in self._one_ahead(groups, finish):
                for future in tasks.submit():
                    window.append(future)
                    if len(window) > 8 * self.pool.threads:
                        # Waking for every photo would cost the workers the interpreter lock each time.
                        window[len(window) // 2].exception()
                        while window and window[0].done():
                            yield from window.popleft().result()
            while window:
                yield from window.popleft().result()
        finally:
            abort(window)

    def _one_ahead(self, groups: Iterable[Group], finish: Finish[T]) -> Iterator["_GroupTasks[T]"]:
        """The next group's bank is queued before this group's decoding, so no thread waits for a bank."""
        previous = None
        for group in groups:
            tasks = _GroupTasks(self, group, finish)
            if previous:
                yield previous
            previous = tasks
        if previous:
            yield previous


@dataclass(frozen=True)
class _Chunk:
    """The photos of one task, by their index in the group."""

    pictures: dict[int, Picture]
    errors: dict[int, InputError]
    encoded: Encoded | None = None
    summaries: Sequence[Array] = ()


class _GroupTasks(Generic[T]):
    """One group's tasks. Making it submits those that encode the group's bank."""

    def __init__(self, runner: GroupRunner, group: Group, finish: Finish[T]) -> None:
        self.runner, self.model, self.group, self.finish = runner, runner.model, group, finish
        count = len(group.photos)
        # Small groups are cut finer than a batch, so that every thread has photos to read.
        self.step = max(1, min(self.model.backend.batch_size, count // runner.pool.threads))
        self.bank: Bank | None = None
        self.members: dict[int, int] = {}
        self.lock = threading.Lock()
        banked = [] if group.references else spread(count, runner.capacity)
        # Features are kept where the bank's photos can be decoded in the batches that they were encoded in.
        self.keeps_features = len(banked) == count or self.step == 1
        self.banked = {indices[0]: runner.pool.submit(self._summarise, indices) for indices in self._chunks(banked)}

    def submit(self) -> Iterator[Future[list[T]]]:
        for indices in self._chunks(range(len(self.group.photos))):
            yield self.runner.pool.submit(self._predict, indices)

    def _chunks(self, indices: Sequence[int]) -> Iterator[Sequence[int]]:
        return (indices[start : start + self.step] for start in range(0, len(indices), self.step))

    def _read(self, indices: Sequence[int]) -> _Chunk:
        chunk = _Chunk({}, {})
        for index in indices:
            try:
                chunk.pictures[index] = read_picture(self.group.photos[index], self.model.manifest.input_size)
            except InputError as error:
                chunk.errors[index] = error
        return chunk

    def _summarise(self, indices: Sequence[int]) -> _Chunk:
        chunk = self._read(indices)
        if not chunk.pictures:
            return chunk
        encoded = self.model.encode(list(chunk.pictures.values()))
        kept = encoded if self.keeps_features else None
        return _Chunk(chunk.pictures, chunk.errors, kept, self.model.summaries(encoded))

    def _own_bank(self) -> Bank:
        with self.lock:
            if self.bank is None:
                chunks = [future.result() for future in self.banked.values()]
                spares = iter(range(len(self.group.photos)))
                while not any(chunk.summaries for chunk in chunks):  # every photo chosen for it was unreadable
                    chunks = [self._summarise([next(spares)])]
                indices = [index for chunk in chunks for index in chunk.pictures]
                self.members = {index: member for member, index in enumerate(indices)}
                summaries = [summary for chunk in chunks for summary in chunk.summaries]
                self.bank = self.model.make_bank(summaries, MEMBER_PRIOR)
            return self.bank

    def _predict(self, indices: Sequence[int]) -> list[T]:
        kept = self.banked.get(indices[0]) if self.keeps_features else None
        chunk = kept.result() if kept else self._read(indices)
        side = self.model.manifest.input_size
        photos = {index: LoadedPhoto(self.group.photos[index], side, one) for index, one in chunk.pictures.items()}
        outcomes: dict[int, list[Detection] | InputError] = dict(chunk.errors)
        if photos and self.group.references:
            outcomes |= zip(photos, self._search(self.group.references, list(photos.values())), strict=True)
        elif photos:
            outcomes |= zip(photos, self._compare(chunk), strict=True)
        return [self._finish(index, photos.get(index), outcomes[index]) for index in indices]

    def _search(self, references: References, photos: Sequence[LoadedPhoto]) -> list[list[Detection] | InputError]:
        try:
            return list(references.detector.detect(photos))
        except InputError as error:  # a detector may read a photo again at full size
            if len(photos) == 1:
                return [error]
            return [outcome for photo in photos for outcome in self._search(references, [photo])]

    def _compare(self, chunk: _Chunk) -> list[list[Detection]]:
        encoded = chunk.encoded or self.model.encode(list(chunk.pictures.values()))
        bank = self._own_bank()
        members = [self.members.get(index) for index in chunk.pictures]
        return [[detection] for detection in self.model.decode(encoded, bank, members)]

    def _finish(self, index: int, photo: LoadedPhoto | None, outcome: list[Detection] | InputError) -> T:
        source = self.group.photos[index]
        name = fspath(source) if isinstance(source, str | PathLike) else str(index)
        if isinstance(outcome, InputError):
            return self.finish(self.group, index, Failure(name, outcome))
        assert photo
        try:
            results = self.runner.postprocessor.results(name, photo, outcome)
            return self.finish(self.group, index, Prediction(photo, results))
        except InputError as error:  # the photo changed or went between its two readings
            return self.finish(self.group, index, Failure(name, error))
        finally:
            photo.release()
