"""Searches a stream that has no references: its own recent frames are the group."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.detection import MEMBER_PRIOR, Detection, to_log_odds
from cafcn_deploy.inference.model import Bank, Encoded, Model
from cafcn_deploy.inference.motion import JUMP, cell_change, cell_colours
from cafcn_deploy.inputs.loaded import LoadedPhoto, is_blank
from cafcn_deploy.types import Array, Pixels

SPACING = 10
"""Neighbouring frames show the same view, so one in this many enters the bank."""
VIEW_LIFETIME = 150
"""The steps after which a source that has gone quiet leaves the group."""
_SUDDEN_SHARE = 0.05  # of the cells: a change this large may have brought another object
_LEAST_MATCH, _LEAST_AREA = 1.0, 0.001  # in log odds; as a share of the frame
_SURE = 0.8  # a bare texture gives a haze that stays below this
_EMPTY_EVIDENCE = -4.0 - to_log_odds(MEMBER_PRIOR)


class RollingBank:
    """A `FrameDetector`. It counts in steps, not seconds, so results do not depend on how fast the frames come."""

    def __init__(self, model: Model, capacity: int) -> None:
        self._model, self._capacity = model, capacity
        self._step = -1
        self._earlier: deque[Array] = deque(maxlen=capacity)
        self._bank: Bank | None = None
        self._cells: Array | None = None
        self._newest: dict[int | None, tuple[int, Array]] = {}

    def detect(
        self, photos: Sequence[LoadedPhoto], views: Sequence[int | None], in_order: AbstractContextManager[None]
    ) -> list[list[Detection]]:
        batches = self._model.encode_batches([photo.picture for photo in photos])
        if views[0] is None:
            return [[_unless_whole_scene(self._over_time(batches[0], in_order))]]
        summaries = [summary for batch in batches for summary in self._model.summaries(batch)]
        with in_order:
            self._step += 1
            bank, members = self._across_sources(views, summaries)
        detections: list[Detection] = []
        for batch in batches:
            start = len(detections)
            detections += self._model.decode(batch, bank, members[start : start + len(batch.pictures)])
        return [[detection] for detection in detections]

    def _over_time(self, frame: Encoded, in_order: AbstractContextManager[None]) -> Detection:
        """Empty frames stay out of the bank, or the scene would become the object."""
        pixels = frame.pictures[0].pixels
        cells = cell_colours(pixels)
        alone = None if self._bank else self._alone(frame)  # it will be needed, and need not wait for its turn
        with in_order:
            self._step += 1
            sudden = (cell_change(self._cells, cells) > JUMP).mean() > _SUDDEN_SHARE
            self._cells = cells
            compared = self._model.decode(frame, self._bank)[0] if self._bank and sudden else None
            restart = self._bank is None or (compared is not None and not _matches(compared, pixels))
            if restart or self._step % SPACING == 0:
                alone = alone or self._alone(frame)
                if _shows_something(alone, pixels):
                    self._add(frame, restart)
                    compared = alone if restart else None
            bank = self._bank
        if bank is None:
            assert alone
            return alone if _shows_something(alone, pixels) else _emptied(alone)
        return compared or self._model.decode(frame, bank)[0]

    def _alone(self, frame: Encoded) -> Detection:
        return self._model.decode(frame, self._model.make_bank(self._model.summaries(frame), MEMBER_PRIOR))[0]

    def _add(self, frame: Encoded, restart: bool) -> None:
        if restart:
            self._earlier.clear()
        self._earlier.extend(self._model.summaries(frame))
        self._bank = self._model.make_bank(list(self._earlier), MEMBER_PRIOR)

    def _across_sources(self, views: Sequence[int | None], summaries: Sequence[Array]) -> tuple[Bank, list[int | None]]:
        """The bank of each source's newest frame, and each frame's own place in it.

        A source's earlier frames would make its whole scene look common.
        """
        newest = {view: kept for view, kept in self._newest.items() if self._step - kept[0] <= VIEW_LIFETIME}
        newest |= {view: (self._step, summary) for view, summary in zip(views, summaries, strict=True)}
        if len(newest) > self._capacity:
            raise InputError(f"{len(newest)} sources do not fit in a bank of {self._capacity}")
        self._newest, group = newest, list(newest)
        bank = self._model.make_bank([summary for _, summary in newest.values()], MEMBER_PRIOR)
        return bank, [group.index(view) if len(group) > 1 else None for view in views]


def _matches(compared: Detection, pixels: Pixels) -> bool:
    return compared.log_odds >= _LEAST_MATCH and _shows_something(compared, pixels)


def _shows_something(detection: Detection, pixels: Pixels) -> bool:
    mask = detection.mask.pixels
    return bool((mask > 255 * _SURE).mean() > _LEAST_AREA) and not _is_whole_scene(mask) and not is_blank(pixels)


def _unless_whole_scene(detection: Detection) -> Detection:
    return _emptied(detection) if _is_whole_scene(detection.mask.pixels) else detection


def _emptied(detection: Detection) -> Detection:
    evidence = None if detection.evidence is None else _EMPTY_EVIDENCE
    return replace(detection, mask=detection.mask.emptied(), evidence=evidence)


def _is_whole_scene(mask: Pixels) -> bool:
    """Where nothing stands out, a source's frames have the scene itself in common, and the mask fills the border."""
    return bool(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean() > 255 / 2)
