"""The seam between the models and everything else: a detector takes photos, and gives raw detections."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Protocol

from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.soft_mask import SoftMask
from cafcn_deploy.types import Array

MEMBER_PRIOR = 0.95
"""A photo was put in its group because it shows the object, so it takes strong evidence to call it a stranger."""
SEARCH_PRIOR = 0.5
"""A photo that is searched for the references' object is as likely to lack it."""


@dataclass(frozen=True)
class Detection:
    """What a model says of one object in one picture, before any verdict."""

    mask: SoftMask
    evidence: float | None
    """The log likelihood ratio that the object is there, or None if the model cannot judge that."""
    attention: Array
    """A coarse map in 0..1, over the mask's window."""
    prior: float = SEARCH_PRIOR
    """The probability that the object is there, before the picture is seen."""
    object: str | None = None
    steady: bool = False
    """Whether it already draws on earlier frames, so that smoothing would only make it lag."""

    @property
    def log_odds(self) -> float:
        """Of the object being there. Without evidence, the mask's peak stands for the probability."""
        if self.evidence is None:
            return to_log_odds(int(self.mask.pixels.max()) / 255)
        return self.evidence + to_log_odds(self.prior)

    def with_log_odds(self, log_odds: float) -> "Detection":
        return replace(self, evidence=log_odds - to_log_odds(self.prior))


class Detector(Protocol):
    """Searches photos for known objects. It keeps no state, and any thread may call it."""

    def detect(self, photos: Sequence[LoadedPhoto]) -> list[list[Detection]]:
        """For each photo, a detection for each object."""


class FrameDetector(Protocol):
    """Searches the frames of one stream, and may remember earlier ones."""

    def detect(
        self, photos: Sequence[LoadedPhoto], views: Sequence[int | None], in_order: AbstractContextManager[None]
    ) -> list[list[Detection]]:
        """For each frame of one step, a detection for each object. `views` are the frames' sources.

        Several steps run at once on different threads. State may be touched only within `with in_order:`, which
        the steps enter one at a time, in order, and at most once each.
        """


def to_log_odds(probability: float) -> float:
    return math.log(max(probability, 1e-12) / max(1 - probability, 1e-12))


def from_log_odds(value: float) -> float:
    return 0.5 + 0.5 * math.tanh(value / 2)
