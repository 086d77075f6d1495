"""What a prediction gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.frames import Stamp
from cafcn_deploy.instances import Extent, Instance, instance_pixels, measure
from cafcn_deploy.soft_mask import SoftMask, slices
from cafcn_deploy.types import Array, Box, Pixels, Size

__all__ = ["Failure", "FrameResult", "Instance", "Result"]


@dataclass(eq=False)
class Result:
    """The outcome for one picture and one object. No full-size mask is kept until `mask` is read."""

    name: str
    object: str | None
    """The object's name, if the references were given by name."""
    score: float
    """The probability that the object is in the picture."""
    quality: float
    """An estimate of the mask's IoU with the truth, or 0 if the mask is empty."""
    threshold: float
    soft_mask: SoftMask = field(repr=False)
    """The mask as it is stored. Empty if the object is absent."""
    attention: Array = field(repr=False)
    """A coarse map in 0..1 of where the picture matches its references."""
    # Not `cached_property`, whose one lock for all instances would make the threads take turns before Python 3.12.
    _mask: Pixels | None = field(default=None, init=False, repr=False)
    _extent: Extent | None = field(default=None, init=False, repr=False)

    @property
    def size(self) -> Size:
        """The upright width and height."""
        return self.soft_mask.size

    @property
    def mask(self) -> Pixels:
        """uint8 (height, width): the probability times 255, never stretched."""
        if self._mask is None:
            self._mask = self.soft_mask.full()
        return self._mask

    @property
    def small_mask(self) -> Pixels:
        """The mask of the whole picture at the network's resolution, or at full size once refined."""
        height, width = self.soft_mask.pixels.shape
        return self.soft_mask.resized((width, height))

    @property
    def present(self) -> bool:
        return self.box is not None

    @property
    def area(self) -> float:
        """The share of pixels above the threshold."""
        return self._measured().area

    @property
    def box(self) -> Box | None:
        """x, y, width and height around the pixels above the threshold."""
        return self._measured().box

    @property
    def instances(self) -> tuple[Instance, ...]:
        """The mask's separate regions, the largest first, without specks."""
        return self._measured().instances

    def instance_crops(self) -> list[Array]:
        """For each instance, booleans that cover its box."""
        return instance_pixels(self.soft_mask, self.threshold, self.instances)

    def instance_masks(self) -> Array:
        """Booleans of shape (instances, height, width)."""
        masks = np.zeros((len(self.instances), *self.size[::-1]), bool)
        for mask, instance, crop in zip(masks, self.instances, self.instance_crops(), strict=True):
            mask[slices(instance.box)] = crop
        return masks

    def as_record(self) -> dict[str, Any]:
        """A line of `results.jsonl`."""
        named = {"name": self.name} if self.object is None else {"name": self.name, "object": self.object}
        return named | {
            "present": self.present,
            "score": round(self.score, 4),
            "quality": round(self.quality, 3),
            "area": round(self.area, 6),
            "box": self.box,
            "width": self.size[0],
            "height": self.size[1],
            "instances": [instance.as_record() for instance in self.instances],
        }

    def _measured(self) -> Extent:
        if self._extent is None:
            self._extent = measure(self.soft_mask, self.threshold, self.score)
        return self._extent


@dataclass(eq=False)
class FrameResult(Result):
    """The outcome for one frame of a stream and one object."""

    stamp: Stamp

    @classmethod
    def of(cls, result: Result, stamp: Stamp) -> "FrameResult":
        return cls(**{one.name: getattr(result, one.name) for one in fields(Result) if one.init}, stamp=stamp)

    def set_ids(self, ids: Sequence[int]) -> None:
        """Give each instance its id."""
        instances = [replace(instance, id=id_) for instance, id_ in zip(self.instances, ids, strict=True)]
        self._extent = replace(self._measured(), instances=tuple(instances))

    def as_record(self) -> dict[str, Any]:
        return super().as_record() | self.stamp.as_record()


@dataclass(frozen=True)
class Failure:
    """A photo that could not be read. The rest of its group is done without it."""

    name: str
    error: InputError

    def as_record(self) -> dict[str, Any]:
        return {"name": self.name, "error": str(self.error)}
