"""The public way in from Python. The command line is a thin layer over it."""

import os
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, TypeVar

import numpy as np
from PIL.Image import Image

from cafcn_deploy.backends.cpu.host import usable_cores
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.choices import BackendName, Precision
from cafcn_deploy.engine.cache import obtain_engine
from cafcn_deploy.engine.record import Request
from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.groups import Finish, Group, Pipeline
from cafcn_deploy.inference.model import Bank, Inference
from cafcn_deploy.inference.references import reference_bank
from cafcn_deploy.inputs.folders import require_photos
from cafcn_deploy.results import Failure, Result
from cafcn_deploy.types import Photo

if TYPE_CHECKING:
    from cafcn_deploy.inference.pipeline import FinishFrame
    from cafcn_deploy.inputs.frames import Step
    from cafcn_deploy.results import FrameResult

T = TypeVar("T")
Photos: TypeAlias = Iterable[Photo] | str | os.PathLike[str]
"""Photos one by one, or a folder of them."""

_MOST_THREADS = 16  # beyond this, the interpreter lock is the limit


class Predictor:
    """Masks the object that photos have in common. One instance may be called from several threads.

    `threshold` sets what counts toward `present`, `area` and `box`. `refine` fits masks to the photos' edges.
    `bank` limits how many references a picture is compared with.
    """

    def __init__(
        self,
        model: str | Path = "edge",
        *,
        backend: BackendName = "auto",
        precision: Precision = "auto",
        threshold: float = 0.5,
        refine: bool = False,
        bank: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.bundle = open_bundle(model)
        capacity = self.bundle.manifest.bank_capacity
        if not 0 < threshold < 1:
            raise InputError(f"the threshold must lie between 0 and 1, not {threshold}")
        if bank is not None and not 1 <= bank <= capacity:
            raise InputError(f"this model's bank holds 1 to {capacity} pictures, not {bank}")
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}")
        self.threads = threads = threads or min(usable_cores(), _MOST_THREADS)
        self.capacity = bank or capacity
        self.engine = obtain_engine(self.bundle, Request(backend, precision))
        inference = Inference(self.engine.load(self.bundle, threads), self.bundle.manifest, threshold)
        pool = ThreadPoolExecutor(threads, "cafcn")
        self._open: Pipeline | None = Pipeline(inference, pool, threads, self.capacity, refine)

    def predict(self, photos: Photos, references: Photos | Bank | None = None) -> list[Result]:
        """One result a photo, in order. The photos are their own group unless `references` are given.

        A photo is a path, a Pillow image, or a uint8 array (height, width, 3) in RGB order.
        """
        bank = None if references is None else self.encode_references(references)
        return list(self.map_groups([Group("", _listed(photos), bank)], _result_or_raise))

    def stream(
        self, frames: Iterable[Photo | Sequence[Photo]], references: Photos | Bank | None = None, *, ahead: int = 0
    ) -> "Generator[FrameResult, None, None]":
        """One result a frame, in order, as `run --video` gives them. Without `references`, recent frames are the group.

        A frame is a photo as `predict` takes it. A tuple or list of them is one moment from several cameras.
        Each result comes before the next frame is asked for, unless `ahead` lets another thread read that many
        frames in advance, which keeps every core busy.
        """
        from cafcn_deploy.inputs.frames import number_frames

        if isinstance(frames, str | bytes | os.PathLike) or not isinstance(frames, Iterable):
            raise InputError(f"give an iterable of frames, not {type(frames).__name__}")
        if ahead < 0:
            raise InputError(f"ahead must be at least 0, not {ahead}")
        bank = None if references is None else self.encode_references(references)
        return self.map_frames(number_frames(frames, copied=ahead > 0), lambda _, result: result, bank, ahead)

    def encode_references(self, references: Photos | Bank) -> Bank:
        """Encode reference photos once, to pass as `references` any number of times."""
        if isinstance(references, Bank):
            return references
        pipeline = self._pipeline
        return reference_bank(pipeline.inference, _listed(references), pipeline.capacity, pipeline.pool)

    def map_groups(self, groups: Iterable[Group], finish: Finish[T]) -> Generator[T, None, None]:
        """Run any number of groups of any size in flat memory, calling `finish` on the worker threads."""
        return self._pipeline.run(groups, finish)

    def map_frames(
        self, steps: "Iterable[Step]", finish: "FinishFrame[T]", references: Bank | None, ahead: int
    ) -> Generator[T, None, None]:
        """Run a stream of any length in flat memory, calling `finish` on the worker threads."""
        from cafcn_deploy.inference.pipeline import Stream

        return Stream(self._pipeline, references, finish).run(steps, ahead)

    def close(self) -> None:
        pipeline, self._open = self._open, None
        if pipeline:
            pipeline.pool.shutdown(cancel_futures=True)
            pipeline.inference.backend.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _pipeline(self) -> Pipeline:
        if self._open is None:
            raise InputError("this Predictor is closed")
        return self._open


def _listed(photos: Photos) -> Sequence[Photo]:
    if isinstance(photos, str | os.PathLike) and not Path(photos).is_file():
        return require_photos(Path(photos))
    if isinstance(photos, str | os.PathLike | Image) or (isinstance(photos, np.ndarray) and photos.ndim != 4):
        return [photos]
    if not isinstance(photos, Iterable):
        raise InputError(f"give photos or a folder, not {type(photos).__name__}")
    return list(photos)


def _result_or_raise(group: Group, index: int, outcome: Result | Failure) -> Result:
    if isinstance(outcome, Failure):
        named = isinstance(group.photos[index], str | os.PathLike)
        raise outcome.error if named else InputError(f"photo {index}: {outcome.error}")
    return outcome
