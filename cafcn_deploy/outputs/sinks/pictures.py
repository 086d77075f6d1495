"""The formats that are a picture file for each photo or frame."""

from abc import abstractmethod
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import ClassVar

import numpy as np

from cafcn_deploy.inference.presence import fit_to_edges
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.outputs import render
from cafcn_deploy.outputs.sinks.base import FRAMES, Item, Sink
from cafcn_deploy.results import Result
from cafcn_deploy.types import Size


class _ObjectPictures(Sink[None]):
    """A file for each picture and object. Each object has a subfolder, unless the run began with it alone."""

    suffix: ClassVar[str]

    @abstractmethod
    def encode(self, photo: LoadedPhoto, result: Result) -> bytes: ...

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        names: Sequence[str | None] = self.context.objects or (None,)
        return (self._path(name, stem) for name in names for stem in stems)

    def render(self, item: Item) -> None:
        for result in item.results:
            self.folder.write(self._path(result.object, item.stem), self.encode(item.photo, result), item.group)

    def _path(self, name: str | None, stem: str) -> str:
        alone = len(self.context.objects) <= 1 and name in (None, *self.context.objects)
        folder = self.subfolder if alone else f"{self.subfolder}/{name}"
        return f"{folder}/{stem}{self.suffix}"


class Masks(_ObjectPictures):
    subfolder, suffix = "masks", ".png"

    def encode(self, photo: LoadedPhoto, result: Result) -> bytes:
        if not result.soft_mask.pixels.any():
            return _empty_png(result.size, channels=1)
        return render.encode(result.soft_mask.full(), self.suffix)


class Cutouts(_ObjectPictures):
    subfolder, suffix = "cutouts", ".png"

    def encode(self, photo: LoadedPhoto, result: Result) -> bytes:
        if not result.soft_mask.pixels.any():
            return _empty_png(result.size, channels=4)
        layers, mask = photo.layers, fit_to_edges(result.soft_mask, photo).full()
        return render.encode(render.cutout(layers.colours, mask, layers.alpha), self.suffix, layers.profile)


class HeatMaps(_ObjectPictures):
    subfolder, suffix = "attention", ".jpg"

    def encode(self, photo: LoadedPhoto, result: Result) -> bytes:
        return render.encode(render.heat_map(photo.layers.visible, result.attention), self.suffix, photo.layers.profile)


class Frames(Sink[None]):
    """A stream's frames as they came, without which its labels could not be trained on."""

    subfolder = FRAMES

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        return (f"{FRAMES}/{stem}.jpg" for stem in stems)

    def render(self, item: Item) -> None:
        self.folder.write(f"{FRAMES}/{item.file_name}", render.encode(item.photo.full, ".jpg"), item.group)


@lru_cache(maxsize=8)
def _empty_png(size: Size, channels: int) -> bytes:
    """Among many objects, most are absent from any one picture."""
    shape = (size[1], size[0]) if channels == 1 else (size[1], size[0], channels)
    return render.encode(np.zeros(shape, np.uint8), ".png")
