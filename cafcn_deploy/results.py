"""What a prediction gives back."""

from dataclasses import dataclass, field
from functools import cached_property

import cv2
import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.frames import Stamp
from cafcn_deploy.types import Array, Pixels


@dataclass(frozen=True, eq=False)
class Result:
    """One photo's or frame's outcome. The full-size mask is made when it is first read."""

    name: str
    size: tuple[int, int]
    """The upright width and height."""
    score: float
    """The probability that the group's object is in the picture."""
    threshold: float
    small_mask: Pixels = field(repr=False)
    """The mask at the network's resolution, or at full size once refined. Empty if the object is absent."""
    attention: Array = field(repr=False)
    """A coarse map in 0..1 of where the picture answers to its references."""

    @cached_property
    def mask(self) -> Pixels:
        """uint8 (height, width): the probability times 255, never stretched."""
        return np.asarray(cv2.resize(self.small_mask, self.size), np.uint8)

    @property
    def present(self) -> bool:
        return self.box is not None

    @property
    def area(self) -> float:
        """The share of pixels above the threshold."""
        return self._extent[0]

    @property
    def box(self) -> tuple[int, int, int, int] | None:
        """x, y, width and height around the pixels above the threshold."""
        return self._extent[1]

    @cached_property
    def _extent(self) -> tuple[float, tuple[int, int, int, int] | None]:
        inside = cv2.threshold(self.mask, 255 * self.threshold, 1, cv2.THRESH_BINARY)[1]
        if not (count := cv2.countNonZero(inside)):
            return 0.0, None
        x, y, width, height = cv2.boundingRect(inside)
        return count / inside.size, (x, y, width, height)

    def as_record(self) -> dict[str, object]:
        """A line of `results.jsonl`."""
        return {
            "name": self.name,
            "present": self.present,
            "score": round(self.score, 4),
            "area": round(self.area, 6),
            "box": self.box,
        }


@dataclass(frozen=True, eq=False)
class FrameResult(Result):
    stamp: Stamp

    def as_record(self) -> dict[str, object]:
        return super().as_record() | self.stamp.as_record()


@dataclass(frozen=True)
class Failure:
    """A photo that could not be read. The rest of its group is done without it."""

    name: str
    error: InputError

    def as_record(self) -> dict[str, object]:
        return {"name": self.name, "error": str(self.error)}
