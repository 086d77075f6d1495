"""What every dataset layout is read into."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from cafcn_deploy.types import Array

UNGROUPED = "unrelated"
"""Photos in a group of this name have nothing in common."""


@dataclass(frozen=True)
class Sample:
    group: str
    stem: str
    photo: Path
    read_mask: Callable[[], Array]
    """Gives upright booleans."""
    mask_file: Path | None = None
    """The file that the mask is read from."""


@dataclass(frozen=True)
class Dataset:
    samples: list[Sample]
    references: Path | None = None
    """A folder with each group's reference photos, if the groups are predicted against those."""
    is_icoseg: bool = False
    """The CA-FCN paper tests on iCoseg in a way of its own."""
