"""The public way in from Python. The jobs and the commands are built on it."""

import logging
import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

import numpy as np
from PIL.Image import Image

from cafcn_deploy.backends.cpu.host import usable_cores
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.choices import BackendName, Precision
from cafcn_deploy.engine.cache import obtain_engine
from cafcn_deploy.engine.record import EngineOptions
from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.groups import Finish, Group, GroupRunner, Prediction
from cafcn_deploy.inference.matcher import Matcher
from cafcn_deploy.inference.model import Model
from cafcn_deploy.inference.pool import WorkerPool
from cafcn_deploy.inference.presence import Postprocessor
from cafcn_deploy.inference.references import Mark, Reference, References, encode_references, is_box
from cafcn_deploy.inputs.folders import require_photos
from cafcn_deploy.inputs.frames import as_photo, make_step, snapshot
from cafcn_deploy.results import Failure, FrameResult, Result
from cafcn_deploy.types import Photo

if TYPE_CHECKING:
    from cafcn_deploy.inference.session import Session

T = TypeVar("T")
Photos: TypeAlias = Iterable[Photo] | Photo
"""Photos one by one, a folder of them, or one photo."""
OneObject: TypeAlias = Iterable[Photo | Reference] | Photo | Reference
"""The references for one object, or a folder of them."""
Objects: TypeAlias = OneObject | Mapping[str, OneObject] | References
"""What to search for: one object, several by name, or either once encoded."""
Marks: TypeAlias = Mark | Sequence[Mark] | Mapping[str, Mark]
"""What to follow from the first frame: one thing, several that are named 1, 2 and so on, or several by name."""

log = logging.getLogger(__name__)

_MOST_THREADS = 16  # beyond this, the interpreter lock is the limit
_READER_PATIENCE = 0.5  # seconds for which leaving a stream waits for the frame that is being read


class Predictor:
    """Masks the object that photos have in common. One instance may be called from several threads.

    An object whose score is below `min_score` is absent. `threshold` sets which pixels count toward `area`, `box` and
    `instances`. `refine` redraws outlines more finely. `bank` limits how many photos a picture is compared with.
    """

    def __init__(
        self,
        model: str | Path = "edge",
        *,
        backend: BackendName = "auto",
        precision: Precision = "auto",
        threshold: float = 0.5,
        min_score: float = 0.5,
        refine: bool = False,
        bank: int | None = None,
        threads: int | None = None,
    ) -> None:
        self.bundle = open_bundle(model)
        capacity = self.bundle.manifest.bank_capacity
        if not 0 < threshold < 1:
            raise InputError(f"the threshold must lie between 0 and 1, not {threshold}")
        if not 0 <= min_score <= 1:
            raise InputError(f"the minimum score must be from 0 to 1, not {min_score}")
        if bank is not None and not 1 <= bank <= capacity:
            raise InputError(f"this model's bank holds 1 to {capacity} pictures, not {bank}")
        if threads is not None and threads < 1:
            raise InputError(f"threads must be at least 1, not {threads}")
        self.threads = threads or min(usable_cores(), _MOST_THREADS)
        self.capacity = bank or capacity
        self.postprocessor = Postprocessor(threshold, min_score, refine, self._matcher)
        self._options = EngineOptions(backend, precision)
        self.engine = obtain_engine(self.bundle, self._options)
        self._model = Model(self.engine.load(self.bundle, self.threads), self.bundle.manifest)
        self._pool = WorkerPool(self.threads)
        self._own_matcher = self.bundle.matcher
        self._matchers: dict[bool, Matcher] = {}  # by whether it is borrowed
        self._loading = threading.Lock()

    @overload
    def predict(
        self, photos: Photos, references: Objects | None = None, *, errors: Literal["raise"] = "raise"
    ) -> list[Result]: ...

    @overload
    def predict(
        self, photos: Photos, references: Objects | None = None, *, errors: Literal["report"]
    ) -> list[Result | Failure]: ...

    def predict(
        self, photos: Photos, references: Objects | None = None, *, errors: Literal["raise", "report"] = "raise"
    ) -> list[Any]:
        """A result for each photo, in order. The photos are their own group unless `references` are given.

        A photo is a path, a file's bytes, a Pillow image, or a uint8 array (height, width, 3) in RGB order.
        With references by name, each photo has a result for each object. An unreadable photo raises, or with
        `errors="report"` gives one `Failure`.
        """
        if errors not in ("raise", "report"):
            raise InputError(f"errors must be 'raise' or 'report', not {errors!r}")
        encoded = None if references is None else self.encode_references(references)
        outcomes: list[Result | Failure] = []
        with closing(self.map_groups([Group("", _listed(photos), encoded)], _outcomes)) as by_photo:
            for own in by_photo:
                if errors == "raise" and isinstance(own[0], Failure):
                    raise own[0].error
                outcomes += own
        return outcomes

    def session(
        self, references: Objects | None = None, *, follow: Marks | None = None, smooth: bool = True
    ) -> "Session":
        """A stream to `push` frames into. Without `references` or `follow`, recent frames are the group.

        `follow` marks things in the first frame, each by a box (x, y, width, height) or a mask.
        `smooth` averages masks and scores over time wherever the picture is still.
        """
        from cafcn_deploy.inference.followers import Followers
        from cafcn_deploy.inference.frame_search import FrameSearch
        from cafcn_deploy.inference.rolling import RollingBank
        from cafcn_deploy.inference.session import Session

        self._pool.check()
        encoded = None if references is None else self.encode_references(references)
        other = FrameSearch(encoded) if encoded else RollingBank(self._model, self.capacity)
        side = self.bundle.manifest.input_size
        followers = Followers(other, partial(self._matcher, quick=True))
        session = Session(followers, side, self._pool, self.postprocessor, smooth)
        for name, mark in list_marks(follow, alone=encoded is None).items():
            session.follow(name, mark)
        return session

    def stream(
        self,
        frames: Iterable[Photo | Sequence[Photo]],
        references: Objects | None = None,
        *,
        follow: Marks | None = None,
        ahead: int = 0,
        smooth: bool = True,
    ) -> Generator[FrameResult, None, None]:
        """The results of pushing each frame into a `session`, as `run --video` gives them.

        A frame is a photo as `predict` takes it. A tuple or list of them is one moment from several cameras.
        Each result comes before the next frame is asked for, unless `ahead` lets another thread read that many
        frames in advance, which keeps every core busy.
        """
        if isinstance(frames, str | bytes | os.PathLike) or not isinstance(frames, Iterable):
            raise InputError(f"give an iterable of frames, not {type(frames).__name__}")
        if ahead < 0:
            raise InputError(f"ahead must be at least 0, not {ahead}")
        return _streamed(self.session(references, follow=follow, smooth=smooth), frames, ahead)

    def encode_references(self, references: Objects) -> References:
        """Encode references once, to pass as `references` any number of times."""
        self._pool.check()
        if not isinstance(references, References):
            objects = list_objects(references)
            matcher = self._pool.submit(self._matcher).result() if self._own_matcher else None
            return encode_references(self._model, matcher, objects, self.capacity, self._pool)
        if references.pool is not self._pool:
            raise InputError("these references were encoded by another Predictor; encode them with this one")
        return references

    def map_groups(self, groups: Iterable[Group], finish: Finish[T]) -> Generator[T, None, None]:
        """Run any number of groups of any size in flat memory, calling `finish` on the worker threads."""
        self._pool.check()
        return GroupRunner(self._model, self._pool, self.capacity, self.postprocessor).run(groups, finish)

    def close(self) -> None:
        """Free the engine, once the work under way is done. A call on another thread then returns or raises."""
        if self._pool.close():
            self._model.backend.close()
            for matcher in self._matchers.values():
                matcher.backend.close()

    def __enter__(self) -> "Predictor":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _matcher(self, quick: bool = False) -> Matcher:
        """Loaded on first use, since groups need none. It runs on the pool, so that `close` waits for it.

        Following needs a `quick` one: a matcher on a downloaded backbone is far slower, and less steady.
        """
        borrowed = not self._own_matcher or (quick and bool(self.bundle.manifest.downloads))
        with self._loading:
            if borrowed not in self._matchers:
                if borrowed:
                    log.info("%s borrows edge's matcher for this.", self.bundle.manifest.name)
                bundle = open_bundle("edge").matcher if borrowed else self._own_matcher
                assert bundle
                backend = obtain_engine(bundle, self._options).load(bundle, self.threads)
                self._matchers[borrowed] = Matcher(backend, bundle.manifest)
            return self._matchers[borrowed]


def list_objects(references: OneObject | Mapping[str, OneObject]) -> dict[str | None, list[Reference]]:
    """Each object's references, with folders listed. One that was given no name is under None."""
    named: dict[str | None, Any] = {None: references}
    if isinstance(references, Mapping):
        if not references or not all(isinstance(name, str) and name for name in references):
            raise InputError("references by name need at least one object, and each name must be some text")
        named = dict(references.items())
    objects = {}
    for name, given in named.items():
        items = [given] if isinstance(given, Reference) else _listed(given)
        if not items:
            raise InputError("references need at least one photo" + ("" if name is None else f", and {name} has none"))
        objects[name] = [item if isinstance(item, Reference) else Reference(item) for item in items]
    return objects


def list_marks(follow: Marks | None, alone: bool) -> dict[str | None, Mark]:
    """What to follow, by name. One thing that is `alone`, with no references beside it, is under None."""
    given: Any = follow
    if follow is None:
        return {}
    if isinstance(follow, Mapping):
        if not all(isinstance(name, str) and name for name in follow):
            raise InputError("each name in follow must be some text")
        return dict(follow.items())
    marks = list(given) if isinstance(follow, list | tuple) and not (follow and is_box(follow)) else [given]
    if len(marks) == 1 and alone:
        return {None: marks[0]}
    return {str(number): mark for number, mark in enumerate(marks, start=1)}


def _listed(photos: Any) -> list[Any]:
    if isinstance(photos, str | os.PathLike) and not Path(photos).is_file():
        return require_photos(Path(photos))
    if isinstance(photos, np.ndarray):
        return list(photos) if photos.ndim == 4 else [photos]
    if isinstance(photos, str | os.PathLike | Image | bytes | bytearray | memoryview):
        return [as_photo(photos)]
    if not isinstance(photos, Iterable):
        raise InputError(f"give photos or a folder, not {type(photos).__name__}")
    if isinstance(photos, list | tuple):
        return [as_photo(photo) for photo in photos]
    return [_copied(photo) for photo in photos]


def _copied(item: Any) -> Photo | Reference:
    if isinstance(item, Reference):
        return Reference(snapshot(item.photo), None if item.mask is None else snapshot(item.mask), item.box)
    return snapshot(item)


def _outcomes(group: Group, index: int, outcome: Prediction | Failure) -> Sequence[Result | Failure]:
    if isinstance(outcome, Prediction):
        return outcome.results
    named = isinstance(group.photos[index], str | os.PathLike)
    return [outcome if named else Failure(outcome.name, InputError(f"photo {index}: {outcome.error}"))]


def _streamed(
    session: "Session", frames: Iterable[Photo | Sequence[Photo]], ahead: int
) -> Generator[FrameResult, None, None]:
    from cafcn_deploy.inference.session import only_results

    steps = (make_step(frame, number, copied=ahead > 0) for number, frame in enumerate(frames))
    with closing(session.run(steps, only_results, ahead, _READER_PATIENCE)) as by_frame:
        for results in by_frame:
            yield from results
