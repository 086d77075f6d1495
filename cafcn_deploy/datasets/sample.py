"""What every dataset layout is read into."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cafcn_deploy.types import Array

Box = tuple[float, float, float, float]

UNGROUPED = "unrelated"
"""Photos in a group of this name have nothing in common."""


@dataclass(frozen=True)
class Instance:
    """One labelled object in a photo."""

    box: Box
    """x, y, width and height in the upright photo."""
    read_mask: Callable[[], Array] | None
    """Gives upright booleans. None if the object has only its box."""


@dataclass(frozen=True)
class Sample:
    group: str
    stem: str
    photo: Path
    read_mask: Callable[[], Array]
    """Gives upright booleans. Raises `InputError` unless `has_mask`."""
    mask_file: Path | None = None
    """The file that the mask is read from."""
    instances: tuple[Instance, ...] = ()
    """The separate objects that the mask joins, in layouts that tell them apart."""

    @property
    def has_mask(self) -> bool:
        """False if any of its objects has only a box."""
        return all(instance.read_mask for instance in self.instances)


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    references: Path | None = None
    """A folder with each group's reference photos, if the groups are predicted against those."""
    is_icoseg: bool = False
    """The CA-FCN paper tests on iCoseg in a way of its own."""
