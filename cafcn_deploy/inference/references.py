"""References say "find this object": photos of it, each with a mask or a box if it shows other things too."""

from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from numbers import Real
from os import PathLike
from typing import Any, TypeAlias

import cv2
import numpy as np

from cafcn_deploy.errors import InputError
from cafcn_deploy.inference.detection import MEMBER_PRIOR, SEARCH_PRIOR, Detection, Detector
from cafcn_deploy.inference.matcher import Matcher
from cafcn_deploy.inference.model import Bank, Model
from cafcn_deploy.inference.pool import WorkerPool
from cafcn_deploy.inference.search import Search
from cafcn_deploy.inputs.folders import spread
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.masks import read_mask, read_reference_mask
from cafcn_deploy.inputs.photos import BACKDROP, read_picture
from cafcn_deploy.soft_mask import intersection, slices
from cafcn_deploy.types import Array, Box, Photo, Picture

_MARGIN = 0.15

Mark: TypeAlias = Box | Photo | Array
"""Which thing in a picture is meant: x, y, width and height, or a mask."""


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

    def joined(self, other: "References") -> "References":
        """As if both had been encoded together. Their names must differ."""
        first, second = self.detector, other.detector
        detector: Detector
        if isinstance(first, Search) and isinstance(second, Search):
            detector = copy(first)
            detector.targets = first.targets | second.targets
        else:
            assert isinstance(first, BankDetector) and isinstance(second, BankDetector)
            detector = replace(first, banks={**first.banks, **second.banks})
        return replace(self, names=self.names + other.names, detector=detector)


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


def encode_references(
    model: Model,
    matcher: Matcher | None,
    objects: Mapping[str | None, Sequence[Reference]],
    capacity: int,
    pool: WorkerPool,
) -> References:
    """A reference that cannot be read is an error: without it, every result would change."""
    side = model.manifest.input_size
    chosen = {name: [own[index] for index in spread(len(own), capacity)] for name, own in objects.items()}

    def summarise(reference: Reference) -> Array:
        return model.summaries(model.encode([cut_out(read_reference(reference, side), side)]))[0]

    def make_bank(summaries: Sequence[Array]) -> Bank:
        return model.make_bank(_distinct(summaries), SEARCH_PRIOR)

    if matcher is None:
        banks = pool.map(make_bank, [pool.map(summarise, own) for own in chosen.values()])
        return References(tuple(objects), BankDetector(model, dict(zip(objects, banks, strict=True))), pool)
    cells = {name: _distinct(_labelled_cells(model, matcher, own, pool)) for name, own in chosen.items()}
    return References(tuple(objects), pool.submit(Search, matcher, cells).result(), pool)


def _labelled_cells(model: Model, matcher: Matcher, references: Sequence[Reference], pool: WorkerPool) -> list[Array]:
    """In a reference that marks nothing, the object is what it has in common with the others."""

    def read(reference: Reference) -> tuple[LoadedPhoto, Array | None, Picture]:
        marked = read_reference(reference, matcher.side)
        cells = None if marked.mask is None else matcher.remember(marked.photo, marked.mask, marked.boxed).cells
        picture = cut_out(marked, matcher.side)
        marked.photo.release()
        return marked.photo, cells, picture

    photos, cells, pictures = zip(*pool.map(read, references), strict=True)
    if all(one is not None for one in cells):
        return list(cells)
    encoded = pool.map(lambda picture: model.encode([picture]), pictures)
    summaries = pool.map(lambda one: model.summaries(one)[0], encoded)
    distinct = _distinct(summaries)
    bank = pool.submit(model.make_bank, distinct, MEMBER_PRIOR).result()

    def label(index: int) -> tuple[Array, bool]:
        if cells[index] is not None:
            return cells[index], True
        member = next(slot for slot, one in enumerate(distinct) if np.array_equal(one, summaries[index]))
        (found,) = model.decode(encoded[index], bank, [member])
        mask = found.mask.full()
        labelled = matcher.remember(photos[index], mask >= min(128, mask.max())).cells
        photos[index].release()
        return labelled, found.log_odds >= 0

    labelled = pool.map(label, range(len(photos)))
    return [one for one, belongs in labelled if belongs] or [one for one, _ in labelled]


def _distinct(summaries: Sequence[Array]) -> list[Array]:
    """A repeat is no further evidence. They are ordered by content, so that the files' order changes nothing."""
    return [summary for _, summary in sorted({summary.tobytes(): summary for summary in summaries}.items())]


def read_reference(reference: Reference, side: int) -> MarkedPhoto:
    """Without a mask or a box, a `<stem>.mask.png` beside the photo, or its transparency, marks the object."""
    label = str(reference.photo) if isinstance(reference.photo, str | PathLike) else "a reference"
    if reference.mask is not None and reference.box is not None:
        raise InputError(f"{label}: give it a mask or a box, not both")
    photo = LoadedPhoto(reference.photo, side)
    if reference.box is not None:
        return MarkedPhoto(photo, _box_mask(reference.box, photo, label), boxed=True)
    mask = read_reference_mask(reference.photo) if reference.mask is None else read_mask(reference.mask)
    return MarkedPhoto(photo, None if mask is None else _checked(mask, photo, label))


def is_box(mark: object) -> bool:
    if isinstance(mark, np.ndarray):
        return mark.ndim == 1
    return isinstance(mark, list | tuple) and all(isinstance(value, Real) for value in mark)


def read_mark(mark: Mark, frame: LoadedPhoto) -> MarkedPhoto:
    given: Any = mark
    if is_box(mark):
        return MarkedPhoto(frame, _box_mask(given, frame, "the frame to follow from"), boxed=True)
    return MarkedPhoto(frame, _checked(read_mask(given), frame, "the frame to follow from"))


def _checked(mask: Array, photo: LoadedPhoto, label: str) -> Array:
    if mask.shape[::-1] != photo.size:
        raise InputError(
            f"{label}: its mask is {mask.shape[1]}×{mask.shape[0]}, but it is {photo.size[0]}×{photo.size[1]}"
        )
    if not mask.any():
        raise InputError(f"{label}: its mask marks nothing")
    return mask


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
