"""Runs requests on the `Predictor`. Those that wait for the same objects become one group, to share batches."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from cafcn_deploy.backends import runtime
from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.groups import Group, Prediction
from cafcn_deploy.outputs.rle import mask_rle
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.results import Failure
from cafcn_deploy.serve.objects import NamedObject, together
from cafcn_deploy.serve.uploads import Upload

Lines = list[dict[str, Any]]
_MOST_MERGED = 256  # photos


@dataclass(frozen=True, eq=False)
class _Waiting:
    """One request."""

    photos: Sequence[Upload]
    objects: tuple[NamedObject, ...]
    answer: Future[list[Lines]] = field(default_factory=Future)


class Batcher:
    """A request never waits for company: only those that find every runner busy are merged.

    `on_batch` is told how many requests each run of the model takes.
    """

    def __init__(self, predictor: Predictor, megapixels: int, on_batch: Callable[[int], None]) -> None:
        self._predictor, self._megapixels, self._on_batch = predictor, megapixels, on_batch
        # On a GPU, one runner gathers a batch while the other's is under way. On a CPU, each thread needs work.
        runners = 2 if runtime(predictor.engine.record.variant.backend).uses_gpu() else predictor.threads + 1
        self._runners = ThreadPoolExecutor(runners, "cafcn-batch")
        self._waiting: deque[_Waiting] = deque()
        self._lock = threading.Lock()

    def submit(self, photos: Sequence[Upload], objects: tuple[NamedObject, ...]) -> Future[list[Lines]]:
        """Its future holds each photo's lines. Without `objects`, the photos are their own group."""
        request = _Waiting(photos, objects)
        request.answer.set_running_or_notify_cancel()
        with self._lock:
            self._waiting.append(request)
        self._runners.submit(self._run_next)
        return request.answer

    def close(self) -> None:
        self._runners.shutdown(cancel_futures=True)

    def _run_next(self) -> None:
        with self._lock:
            taken = [self._waiting.popleft()] if self._waiting else []
            if taken and taken[0].objects:
                room = _MOST_MERGED - len(taken[0].photos)
                for other in list(self._waiting):
                    if other.objects == taken[0].objects and len(other.photos) <= room:
                        self._waiting.remove(other)
                        taken.append(other)
                        room -= len(other.photos)
        if taken:
            self._on_batch(len(taken))
            self._answer(taken)

    def _answer(self, requests: Sequence[_Waiting]) -> None:
        try:
            self._run(requests)
        except Exception as error:
            for request in requests:
                if len(requests) == 1:
                    request.answer.set_exception(error)
                elif not request.answer.done():  # alone, so that it does not fail for another's sake
                    self._answer([request])

    def _run(self, requests: Sequence[_Waiting]) -> None:
        checked = [[(photo, self._refusal(photo)) for photo in request.photos] for request in requests]
        photos = [photo for own in checked for photo, refusal in own if not refusal]

        def finish(group: Group, index: int, outcome: Prediction | Failure) -> Lines:
            return _lines(photos[index], outcome)

        group = Group("", [photo.data for photo in photos], together(requests[0].objects))
        with closing(self._predictor.map_groups([group], finish)) as by_photo:
            for request, own in zip(requests, checked, strict=True):
                request.answer.set_result([refusal or next(by_photo) for _, refusal in own])

    def _refusal(self, photo: Upload) -> Lines | None:
        try:
            photo.check(self._megapixels)
        except InputError as error:
            return [Failure(photo.name, error).as_record()]
        return None


def _lines(photo: Upload, outcome: Prediction | Failure) -> Lines:
    if isinstance(outcome, Failure):
        return [Failure(photo.name, photo.named(outcome.error)).as_record()]
    lines = [result.as_record() | {"name": photo.name, "mask": mask_rle(result)} for result in outcome.results]
    if len(lines) == 1:  # as in results.jsonl
        lines[0].pop("object", None)
    return lines
