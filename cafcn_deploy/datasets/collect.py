"""Turns labelled photos into samples: each class is a group, and a mask joins its objects in a photo."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing
from cafcn_deploy.datasets.placement import Placement, place
from cafcn_deploy.datasets.sample import Box, Instance, Sample
from cafcn_deploy.datasets.shapes import bounds, encloses_area, fill, mask_bounds
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.photos import SIDEWAYS, Header, read_header
from cafcn_deploy.types import Array

_OVERHANG = 1.05  # how far a hand may draw past the photo's edge


def collect(labelled: Sequence[LabelledPhoto], left_out: LeftOut) -> list[Sample]:
    readable = []
    for one in labelled:
        if not one.annotations:
            left_out.add("photos", "no labelled object", one.photo)
            continue
        try:
            readable.append((one, read_header(one.photo)))
        except InputError as error:
            left_out.add("photos", "not readable", error)
    # Sizes cannot show how an upside-down photo was labelled, but the same tool's sideways ones can.
    placed = [_placement(one, header, False) for one, header in readable if header.orientation in SIDEWAYS]
    turned = [one.orientation != 1 for one in placed if one and one.size[0] != one.size[1]]
    as_stored = bool(turned) and all(turned)

    samples: dict[tuple[str, Path], Sample] = {}
    for one, header in readable:
        placement = _placement(one, header, as_stored)
        if placement is None:
            example = f"{one.photo} is {header.size}, not {one.size}"
            left_out.add("photos", "labelled on a picture of another shape", example)
            continue
        for group, instances in _instances(one, placement, left_out).items():
            if earlier := samples.get((group, one.photo)):  # the photo is listed twice
                instances = [*earlier.instances, *instances]
            read_mask = partial(_union, instances, one.photo)
            kept = tuple(instances) if one.separates_objects else ()
            samples[group, one.photo] = Sample(group, one.photo.stem, one.photo, read_mask, one.file, kept)
    return list(samples.values())


def with_distinct_stems(samples: Sequence[Sample]) -> list[Sample]:
    """Photos of one group that share a stem are named by their paths instead: `train_1`, `valid_1`."""
    for keep_suffix in (False, True):
        counts = Counter((sample.group, sample.stem) for sample in samples)
        shared = [sample.photo.absolute().parent for sample in samples if counts[sample.group, sample.stem] > 1]
        if not shared:
            break
        top = os.path.commonpath(shared)
        samples = [
            replace(one, stem=_long_stem(one.photo, top, keep_suffix)) if counts[one.group, one.stem] > 1 else one
            for one in samples
        ]
    return list(samples)


def _long_stem(photo: Path, top: str, keep_suffix: bool) -> str:
    return "_".join([*photo.absolute().parent.relative_to(top).parts, photo.name if keep_suffix else photo.stem])


def _placement(labelled: LabelledPhoto, header: Header, as_stored: bool) -> Placement | None:
    if labelled.full_scale:
        return Placement((labelled.full_scale, labelled.full_scale), header.size)
    upright = Placement(header.size, header.size)
    if labelled.size is None:
        return upright
    if header.orientation in SIDEWAYS and labelled.size == header.size[::-1]:
        # Converters often state the stored size beside coordinates that were drawn upright.
        boxes = [one.box for one in labelled.annotations if one.box]
        boxes += [bounds(outline) for one in labelled.annotations for outline in one.outlines if len(outline)]
        reach = np.array([(x + width, y + height) for x, y, width, height in boxes]).reshape(-1, 2) / _OVERHANG
        if (reach > labelled.size).any() and (reach <= header.size).all():
            return upright
    return place(labelled.size, header, as_stored)


def _instances(labelled: LabelledPhoto, placement: Placement, left_out: LeftOut) -> dict[str, list[Instance]]:
    groups = defaultdict(list)
    for annotation in labelled.annotations:
        with parsing(labelled.file, f"a usable shape for {labelled.photo.name}"):
            instance = _instance(annotation, placement, labelled.photo)
        if instance is None:
            left_out.add("objects", "no pixel is covered", f"{annotation.label} in {labelled.photo.name}")
        else:
            groups[_group_name(annotation.label)].append(instance)
    return groups


def _instance(annotation: Annotation, placement: Placement, photo: Path) -> Instance | None:
    outlines = [placement.points(outline) for outline in annotation.outlines if encloses_area(outline)]
    draw = partial(_draw, annotation, outlines, placement, photo) if outlines or annotation.rasters else None
    if annotation.outlines and not draw:
        return None
    if annotation.box and min(annotation.box[2:]) > 0:
        box = placement.box(annotation.box)
    elif draw:
        box = mask_bounds(draw()) if annotation.rasters else bounds(np.concatenate(outlines))
    else:
        return None
    return Instance(box, draw) if _touches(box, placement.size) else None


def _touches(box: Box, size: tuple[int, int]) -> bool:
    x, y, width, height = box
    return max(x, 0) < min(x + width, size[0]) and max(y, 0) < min(y + height, size[1])


def _draw(annotation: Annotation, outlines: Sequence[Array], placement: Placement, photo: Path) -> Array:
    mask = np.zeros(placement.size[::-1], bool)
    with parsing(photo, "labelled with a usable mask"):
        for outline in outlines:
            mask |= fill(outline, placement.size)
        for read_raster in annotation.rasters:
            raster = read_raster()
            size = raster.shape[1], raster.shape[0]
            own = place(size, Header(placement.size, placement.orientation), as_stored=True)
            if own is None:
                raise InputError(f"{photo}: the photo is {placement.size} but its mask is {size}")
            mask |= own.mask(raster)
    return mask


def _union(instances: Sequence[Instance], photo: Path) -> Array:
    mask = np.zeros((), bool)
    for instance in instances:
        if instance.read_mask is None:
            raise InputError(f"{photo}: an object in it has only a box, and no mask")
        mask = mask | instance.read_mask()
    return mask


def _group_name(label: str) -> str:
    """A group names a folder of predictions, so it must be one part of a path."""
    name = re.sub(r"[/\\\0]", "_", label.strip())
    return name if name.strip(".") else f"_{name}"
