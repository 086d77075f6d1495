"""References say "find this object": photos of it, each with a mask or a box if it shows other things too."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from os import PathLike

import cv2
import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.detection import SEARCH_PRIOR, Detection, Detector
from cafcn_deploy.inference.model import Bank, Model
from cafcn_deploy.inference.pool import WorkerPool
from cafcn_deploy.inputs.folders import spread
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.masks import read_mask, read_reference_mask
from cafcn_deploy.inputs.photos import BACKDROP, read_picture
from cafcn_deploy.soft_mask import intersection, slices
from cafcn_deploy.types import Array, Box, Photo, Picture

_MARGIN = 0.15


@dataclass(frozen=True, eq=False)
class Reference:
    """A reference photo, and which object in it is meant. Give a mask or a box, not both."""

    photo: Photo
    mask: Photo | Array | None = None
    """A mask file, its bytes, a Pillow image, or an array of shape (height, width), at the photo's upright size."""
    box: Box | None = None
    """x, y, width and height."""


@dataclass(frozen=True, eq=False)
class MarkedPhoto:
    """A reference once it has been read."""

    photo: LoadedPhoto
    mask: Array | None
    """Booleans at the photo's size, or None if nothing says which object is meant."""
    boxed: bool = False
    """Whether the mask is only a box around the object."""


@dataclass(frozen=True, eq=False)
class References:
    """Encoded references, for the `Predictor` that made them."""

    names: tuple[str | None, ...]
    """The objects' names, in the order of their results. A lone object that was given no name has None."""
    detector: Detector = field(repr=False)
    pool: WorkerPool = field(repr=False)
    """Tells whose they are."""


@dataclass(frozen=True)
class BankDetector:
    """A `Detector` with a bank for each object. A picture is encoded once, and decoded against each bank."""

    model: Model
    banks: Mapping[str | None, Bank]

    def detect(self, photos: Sequence[LoadedPhoto]) -> list[list[Detection]]:
        detections: list[list[Detection]] = []
        for batch in self.model.encode_batches([photo.picture for photo in photos]):
            by_object = [
                [replace(detection, object=name) for detection in self.model.decode(batch, bank)]
                for name, bank in self.banks.items()
            ]
            detections += map(list, zip(*by_object, strict=True))
        return detections


@dataclass(frozen=True)
class FrameSearch:
    """A `FrameDetector` that searches each frame as a photo would be."""

    detector: Detector
    needs_smoothing: bool = True

    def detect(
        self, photos: Sequence[LoadedPhoto], views: Sequence[int | None], in_order: AbstractContextManager[None]
    ) -> list[list[Detection]]:
        return self.detector.detect(photos)


def encode_references(
    model: Model, objects: Mapping[str | None, Sequence[Reference]], capacity: int, pool: WorkerPool
) -> References:
    """A reference that cannot be read is an error: without it, every result would change."""
    side = model.manifest.input_size

    def summarise(reference: Reference) -> Array:
        return model.summaries(model.encode([cut_out(read_reference(reference, side), side)]))[0]

    def make_bank(summaries: Sequence[Array]) -> Bank:
        distinct = {summary.tobytes(): summary for summary in summaries}  # a repeat is no further evidence
        return model.make_bank(list(distinct.values()), SEARCH_PRIOR)

    chosen = [[references[index] for index in spread(len(references), capacity)] for references in objects.values()]
    banks = pool.map(make_bank, [pool.map(summarise, references) for references in chosen])
    return References(tuple(objects), BankDetector(model, dict(zip(objects, banks, strict=True))), pool)


def read_reference(reference: Reference, side: int) -> MarkedPhoto:
    """Without a mask or a box, a `<stem>.mask.png` beside the photo, or its transparency, marks the object."""
    label = str(reference.photo) if isinstance(reference.photo, str | PathLike) else "a reference"
    if reference.mask is not None and reference.box is not None:
        raise InputError(f"{label}: give it a mask or a box, not both")
    photo = LoadedPhoto.read(reference.photo, side)
    if reference.box is not None:
        return MarkedPhoto(photo, _box_mask(reference.box, photo, label), boxed=True)
    mask = read_reference_mask(reference.photo) if reference.mask is None else read_mask(reference.mask)
    if mask is not None and mask.shape[::-1] != photo.size:
        raise InputError(
            f"{label}: its mask is {mask.shape[1]}×{mask.shape[0]}, but it is {photo.size[0]}×{photo.size[1]}"
        )
    if mask is not None and not mask.any():
        raise InputError(f"{label}: its mask marks nothing")
    return MarkedPhoto(photo, mask)


def cut_out(marked: MarkedPhoto, side: int) -> Picture:
    """The marked object on plain grey, or the whole photo if nothing is marked."""
    if marked.mask is None:
        return marked.photo.picture
    x, y, width, height = cv2.boundingRect(marked.mask.view(np.uint8))
    crop = slices((x, y, width, height))
    cut = np.where(marked.mask[crop][..., None], marked.photo.full[crop], np.uint8(BACKDROP))
    span = round(max(width, height) * (1 + 2 * _MARGIN))
    margins = [((span - length) // 2,) * 2 for length in (height, width)]
    return read_picture(np.pad(cut, [*margins, (0, 0)], constant_values=BACKDROP), side)


def _box_mask(box: Box, photo: LoadedPhoto, label: str) -> Array:
    try:
        x, y, width, height = (round(float(value)) for value in box)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"{label}: a box is four numbers, x, y, width and height, not {box!r}") from None
    inside = intersection((x, y, width, height), (0, 0, *photo.size))
    if not inside[2]:
        raise InputError(f"{label}: the box {x},{y},{width},{height} holds none of its {photo.size[0]}×{photo.size[1]}")
    mask = np.zeros(photo.size[::-1], bool)
    mask[slices(inside)] = True
    return mask
