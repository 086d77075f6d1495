"""Labelled videos, for scoring how well an object is followed. docs/evaluation.md gives the layouts."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.decoders import open_image
from cafcn_deploy.inputs.folders import list_photos, list_subfolders
from cafcn_deploy.inputs.masks import read_mask
from cafcn_deploy.inputs.photos import read_full
from cafcn_deploy.types import Array, Box, Pixels

_VIDEO_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi", ".webm")
_DAVIS_SPLITS = ("2017/val.txt", "2016/val.txt", "480p/val.txt")
_VOID = 255


@dataclass(frozen=True)
class LabelledVideo:
    """Its truth is either `masks` or `boxes`, with one for each frame."""

    name: str
    source: Path
    """A video file, or a folder of frames."""
    masks: list[Path]
    boxes: list[Box | None]
    read_labels: Callable[[Path], Array] = read_mask
    """Gives 0 for the background, and another number for each object."""
    skips_last: bool = False
    """DAVIS leaves out the last frame, as well as the first."""

    @property
    def files(self) -> list[Path]:
        own = list_photos(self.source) if self.source.is_dir() else [self.source, self.source.with_suffix(".csv")]
        return own + self.masks

    def frames(self) -> Iterator[Pixels]:
        from cafcn_deploy.inputs.video import read_frames

        return map(read_full, list_photos(self.source)) if self.source.is_dir() else read_frames(self.source)

    def __len__(self) -> int:
        return len(self.masks or self.boxes)


def open_videos(root: Path) -> list[LabelledVideo]:
    """Empty if `root` is in none of the layouts for videos."""
    if (root / "JPEGImages/480p").is_dir() and (root / "Annotations/480p").is_dir():
        return _davis(root)
    files = sorted(path for path in root.glob("*") if path.suffix.lower() in _VIDEO_SUFFIXES)
    labelled = [file for file in files if file.with_suffix(".csv").is_file() or (root / "masks" / file.stem).is_dir()]
    if labelled and (bare := [file for file in files if file not in labelled]):
        raise InputError(f"{bare[0]}: it has neither {bare[0].stem}.csv nor masks/{bare[0].stem}/")
    return [
        LabelledVideo(file.stem, file, [], _read_boxes(file.with_suffix(".csv")))
        if file.with_suffix(".csv").is_file()
        else LabelledVideo(file.stem, file, list_photos(root / "masks" / file.stem), [])
        for file in labelled
    ]


def _davis(root: Path) -> list[LabelledVideo]:
    """Its validation split, if it lists one. The 2016 release lists frames, and the 2017 one names."""
    names = [folder.name for folder in list_subfolders(root / "JPEGImages/480p")]
    lists = [path for split in _DAVIS_SPLITS if (path := root / "ImageSets" / split).is_file()]
    if lists:
        listed = {Path(word).parent.name or word for word in lists[0].read_text("utf-8-sig").split()}
        names = [name for name in names if name in listed]
    video = partial(LabelledVideo, boxes=[], read_labels=_davis_labels, skips_last=True)
    return [
        video(name, root / "JPEGImages/480p" / name, list_photos(root / "Annotations/480p" / name)) for name in names
    ]


def _davis_labels(path: Path) -> Array:
    with open_image(path) as image:
        labels = np.asarray(image) if image.mode == "P" else None
    return read_mask(path) if labels is None else np.where(labels == _VOID, 0, labels)


def _read_boxes(path: Path) -> list[Box | None]:
    boxes: list[Box | None] = []
    try:
        for row in csv.reader(path.read_text("utf-8-sig").splitlines()[1:]):
            if not "".join(row).strip():
                boxes.append(None)
                continue
            x, y, width, height = (round(float(cell)) for cell in row)
            boxes.append((x, y, width, height))
    except (ValueError, OverflowError) as error:
        raise InputError(f"{path}, line {len(boxes) + 2}: expected x,y,width,height or nothing ({error})") from error
    return boxes
