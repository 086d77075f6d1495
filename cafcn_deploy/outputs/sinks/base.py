"""What a sink is given, and what it does."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path
from typing import ClassVar, Generic, TypeVar

from cafcn_deploy.inputs.frames import Stamp
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.outputs.folder import OutputFolder
from cafcn_deploy.results import Failure, Result

T = TypeVar("T")
FRAMES = "frames"
"""The subfolder in which a stream's frames are kept for its labels."""


@dataclass(frozen=True)
class Context:
    """What all the sinks of a run share."""

    folder: OutputFolder
    objects: Sequence[str]
    """The names of the objects that are searched for, in the order of their results. Empty without references."""
    classes: list[str]
    """The labels' classes. A watch adds to them, and so does a stream that is steered."""
    image_root: Path
    """The folder to which an item's `file_name` is relative."""
    live: bool = False
    first_frame: int = 0
    """Above 0 where a live stream carries on after its history."""
    pixel_aspects: dict[int | None, Fraction] = field(default_factory=dict)
    """For each source of a stream, a pixel's width over its height. Empty for photos."""


@dataclass(frozen=True)
class Item:
    """A photo or a frame on its way out, with a result for each object."""

    photo: LoadedPhoto
    results: Sequence[Result]
    name: str
    """As in its line of the results."""
    stem: str
    """Its files' path within a format's subfolder, without the suffix."""
    labels: Sequence[str]
    """Each result's class."""
    group: str = ""
    position: tuple[int, int] | None = None
    """A photo's index in its group, and the group's size."""
    stamp: Stamp | None = None

    @property
    def file_name(self) -> str:
        """Its picture's path within the context's `image_root`."""
        return f"{self.stem}.jpg" if self.stamp else self.name


class Sink(ABC, Generic[T]):
    """Writes one format: it plans its paths, renders on a worker, writes in order, and closes."""

    subfolder: ClassVar[str | None]
    is_document: ClassVar[bool] = False
    """Whether it describes the whole run, so that a resumed run must keep it up."""
    needs_frames: ClassVar[bool] = False
    """Whether a stream's frames must be saved with it."""

    def __init__(self, context: Context) -> None:
        self.context, self.folder = context, context.folder

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        """The paths that it will write for these pictures, so that a clash is found before anything changes."""
        return ()

    def start_group(self, group: str) -> None:
        """Called before a group of photos is run, whether for the first time or again."""

    @abstractmethod
    def render(self, item: Item) -> T:
        """The work that needs no order. It runs on a worker thread, and may write a picture's own files."""

    def write(self, rendered: T) -> None:
        """Called with what `render` gave, in the pictures' order, on one thread."""

    def write_failure(self, group: str, failure: Failure) -> None:
        """Called in the place of `write` for a photo that could not be read."""

    def end_group(self, group: str) -> None:
        """Called after a group's last picture. A stream is one group, named ""."""

    def publish(self, groups: Sequence[str]) -> None:
        """Bring the files of the whole run up to date. `groups` includes those of the run that this carries on."""

    def close(self) -> None:
        """Called last, whatever has happened."""
