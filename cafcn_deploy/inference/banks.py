"""What a stream's frames are compared with when there are no reference photos."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.model import MEMBER_PRIOR, Bank, Encoded, Inference
from cafcn_deploy.types import Array, Pixels

SPACING = 10
"""Neighbouring frames show the same view, so one in this many enters the bank."""
VIEW_LIFETIME = 150
"""The steps after which a source that has gone quiet leaves the group."""


class RollingBank:
    """Counts in steps, not seconds, so that results do not depend on how fast the frames come."""

    def __init__(self, inference: Inference, capacity: int) -> None:
        self._inference, self._capacity = inference, capacity
        self._step = -1
        self._earlier: deque[Array] = deque(maxlen=capacity)
        self._bank: Bank | None = None
        self._newest: dict[int, tuple[int, Array]] = {}

    def advance(self, views: Sequence[int | None], batches: Sequence[Encoded]) -> tuple[Bank, list[int | None]]:
        """The bank for this step's frames, and the member of it that each must not be compared with."""
        self._step += 1
        if several := [view for view in views if view is not None]:
            return self._across_sources(several, [s for batch in batches for s in self._inference.summaries(batch)])
        return self._over_time(batches[0]), [None]

    def _over_time(self, frame: Encoded) -> Bank:
        """Empty frames stay out, or the scene would become the object. Until one is in, a frame is its own group."""
        due = self._step % SPACING == 0
        if self._bank and not due:
            return self._bank
        summaries = self._inference.summaries(frame)
        own = self._inference.make_bank(summaries, MEMBER_PRIOR)
        if due and not is_whole_scene(self._inference.decode(frame, own, [""], [0])[0].small_mask):
            self._earlier.extend(summaries)
            self._bank = self._inference.make_bank(list(self._earlier), MEMBER_PRIOR)
        return self._bank or own

    def _across_sources(self, views: Sequence[int], summaries: Sequence[Array]) -> tuple[Bank, list[int | None]]:
        """Each source's newest frame alone: its earlier ones would make its whole scene look common."""
        self._newest = {view: kept for view, kept in self._newest.items() if self._step - kept[0] <= VIEW_LIFETIME}
        self._newest |= {view: (self._step, summary) for view, summary in zip(views, summaries, strict=True)}
        group = list(self._newest)
        if len(group) > self._capacity:
            raise InputError(f"{len(group)} sources do not fit in a bank of {self._capacity}")
        bank = self._inference.make_bank([summary for _, summary in self._newest.values()], MEMBER_PRIOR)
        return bank, [group.index(view) if len(group) > 1 else None for view in views]


def is_whole_scene(mask: Pixels) -> bool:
    """Where nothing stands out, a source's frames have the scene itself in common, and the mask fills the border."""
    return bool(np.concatenate([mask[0], mask[-1], mask[:, 0], mask[:, -1]]).mean() > 255 / 2)
