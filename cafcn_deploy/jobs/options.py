"""What a job is told about its outputs, and what it tells when it is done."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from cafcn_deploy.choices import SINKS
from cafcn_deploy.errors import InputError


@dataclass(frozen=True)
class Output:
    """Where a job's results go, and what is saved beside `results.jsonl`."""

    folder: str | os.PathLike[str] = "cafcn-out"
    save: Collection[str] | str | None = None
    """As `--save`. None is masks for photos, nothing for streams, and for a resumed run what it saved before."""
    overwrite: bool = False
    """Whether earlier results are deleted, and not moved to `earlier/`."""
    rotate_mb: float = 64
    """The size at which a live source's lines are compressed into a numbered file."""
    keep_rotated: int | None = None
    """How many such files stay. None keeps them all."""

    def __post_init__(self) -> None:
        if unknown := (self.kinds or frozenset()) - SINKS.keys():
            raise InputError(f"--save takes {', '.join(SINKS)} or none, not {', '.join(sorted(unknown))}")
        require_positive("--rotate-mb", self.rotate_mb)
        if self.keep_rotated is not None and self.keep_rotated < 0:
            raise InputError(f"--keep-rotated must be at least 0, not {self.keep_rotated}")

    @property
    def root(self) -> Path:
        return Path(self.folder)

    @property
    def kinds(self) -> frozenset[str] | None:
        if self.save is None:
            return None
        parts = self.save.split(",") if isinstance(self.save, str) else self.save
        return frozenset(part.strip().lower() for part in parts) - {"", "none"}


@dataclass
class Summary:
    """How a job went."""

    done: int = 0
    """The photos or frames that were predicted."""
    present: int = 0
    """Those of them that hold an object."""
    failed: int = 0
    """The photos, folders and videos that could not be done."""
    kept: int = 0
    """The groups that an earlier run had finished."""
    interrupted: bool = False
    """Whether it was stopped before the end of its input."""


def require_positive(option: str, value: float | None) -> None:
    if value is not None and not 0 < value < float("inf"):
        raise InputError(f"{option} must be a number above 0, not {value:g}")
