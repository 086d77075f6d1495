"""What every label format is parsed into, and the count of what had to be left out."""

import xml.etree.ElementTree as ElementTree
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from cafcn_deploy.datasets.sample import Box
from cafcn_deploy.datasets.shapes import Size
from cafcn_deploy.errors import InputError
from cafcn_deploy.types import Array

_MALFORMED = (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, ElementTree.ParseError)


@dataclass(frozen=True)
class Annotation:
    """One object, in its file's coordinates. With neither outlines nor rasters, it has only its box."""

    label: str
    box: Box | None = None
    """Worked out from the outlines and rasters if it is not given."""
    outlines: Sequence[Array] = ()
    rasters: Sequence[Callable[[], Array]] = ()
    """Each gives booleans for the whole photo."""


@dataclass(frozen=True)
class LabelledPhoto:
    photo: Path
    file: Path
    """Where its labels are."""
    annotations: Sequence[Annotation]
    size: Size | None = None
    """The photo's width and height, if the labels state them."""
    full_scale: float | None = None
    """For relative coordinates, the value at the far edge: 1 or 100."""
    separates_objects: bool = True
    """False if an annotation is all of a class."""


@dataclass
class LeftOut:
    """Counts by kind and reason, such as ("photos", "not found"), each with its first example."""

    counts: Counter[tuple[str, str]] = field(default_factory=Counter)
    examples: dict[tuple[str, str], str] = field(default_factory=dict)

    def add(self, kind: str, reason: str, example: object) -> None:
        self.counts[kind, reason] += 1
        self.examples.setdefault((kind, reason), str(example))

    def not_a_region(self, shape: str, file: Path) -> None:
        self.add("objects", f"the shape `{shape}` marks no region", file)

    def held_out(self, split: Path) -> None:
        self.add("splits", "kept for testing", split)

    def lines(self) -> list[str]:
        return [
            f"{counted(count, kind)} left out: {reason} ({'first: ' * (count > 1)}{self.examples[kind, reason]})"
            for (kind, reason), count in self.counts.items()
        ]


def counted(count: int, plural: str) -> str:
    return f"{count} {plural.removesuffix('s') if count == 1 else plural}"


def stated_size(width: str | float | None, height: str | float | None) -> Size | None:
    """Tools that do not know the size write 0, or nothing."""
    size = round(float(width or 0)), round(float(height or 0))
    return size if min(size) > 0 else None


@contextmanager
def parsing(place: object, what: str) -> Iterator[None]:
    """Whatever a file of the wrong shape raises becomes an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{error.filename or place}: {error.strerror}") from error
    except _MALFORMED as error:
        detail = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(f"{place}: not {what} ({detail})") from error


def read_lines(file: Path) -> list[str]:
    with parsing(file, "UTF-8 text"):
        return [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
