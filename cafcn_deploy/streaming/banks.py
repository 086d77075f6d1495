"""What a stream's frames are compared with when there are no reference photos."""

from collections import deque
from collections.abc import Callable, Sequence

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference import MEMBER_PRIOR, Bank, Inference
from cafcn_deploy.types import Array

SPACING = 10
"""Neighbouring frames show the same view, so one in this many enters the bank."""
VIEW_LIFETIME = 150
"""The steps after which a source that has gone quiet leaves the group."""

Summaries = Callable[[], Sequence[Array]]
"""Called only when needed, since on a GPU it copies to the host."""


class RollingBank:
    """Counts in steps, not seconds, so that results do not depend on how fast the frames come."""

    def __init__(self, inference: Inference, capacity: int) -> None:
        self._inference, self._capacity = inference, capacity
        self._step = -1
        self._earlier: deque[Array] = deque(maxlen=capacity)
        self._bank: Bank | None = None
        self._newest: dict[int, tuple[int, Array]] = {}

    def advance(self, views: Sequence[int | None], summaries: Summaries) -> tuple[Bank, list[int | None]]:
        """The bank for this step's frames, and the member of it that each must not be compared with."""
        self._step += 1
        if several := [view for view in views if view is not None]:
            return self._across_sources(several, summaries())
        if self._bank is None or self._step % SPACING == 0:
            self._earlier.extend(summaries())
            self._bank = self._inference.make_bank(self._earlier, MEMBER_PRIOR)
        return self._bank, [None]

    def _across_sources(self, views: Sequence[int], summaries: Sequence[Array]) -> tuple[Bank, list[int | None]]:
        """Each source's newest frame alone: its earlier ones would make its whole scene look common."""
        self._newest = {view: kept for view, kept in self._newest.items() if self._step - kept[0] <= VIEW_LIFETIME}
        self._newest |= {view: (self._step, summary) for view, summary in zip(views, summaries, strict=True)}
        group = list(self._newest)
        if len(group) > self._capacity:
            raise InputError(f"{len(group)} sources do not fit in a bank of {self._capacity}")
        bank = self._inference.make_bank([summary for _, summary in self._newest.values()], MEMBER_PRIOR)
        return bank, [group.index(view) if len(group) > 1 else None for view in views]
