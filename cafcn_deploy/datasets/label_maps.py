"""Pictures that give each pixel its class: PASCAL VOC's layout, which CVAT and LabelMe export, and Roboflow's."""

import csv
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
from PIL import ImageOps

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing, read_lines
from cafcn_deploy.datasets.finder import PhotoFinder
from cafcn_deploy.datasets.shapes import mask_bounds
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.decoders import open_image
from cafcn_deploy.inputs.folders import find_photos, list_files
from cafcn_deploy.inputs.masks import IGNORED_COLOUR, IGNORED_LABEL, pack_colours
from cafcn_deploy.types import Array

_ROBOFLOW_CLASSES, _ROBOFLOW_ENDING = "_classes.csv", "_mask.png"
_BACKGROUNDS = ("background", "_background_", "__background__")
_MOST_UNNAMED = 255  # more colours than this are a photo's, or a JPEG's noise


def read(root: Path, left_out: LeftOut) -> list[LabelledPhoto]:
    """Empty if `root` is in neither layout."""
    folders = [root / name for name in ("SegmentationClassPNG", "SegmentationClass") if (root / name).is_dir()]
    if folders:
        files = find_photos(folders[0])
        names = [file.relative_to(folders[0]).with_suffix(".jpg").as_posix() for file in files]
        objects = [root / "SegmentationObject" / file.relative_to(folders[0]) for file in files]
    elif (root / _ROBOFLOW_CLASSES).is_file():
        files = list_files(root, _ROBOFLOW_ENDING)
        names, objects = [f"{file.name[: -len(_ROBOFLOW_ENDING)]}.jpg" for file in files], []
    else:
        return []
    classes, by_colour = _classes(root) if files else ({}, False)
    finder = PhotoFinder(root, [root / "JPEGImages", root], names, left_out)
    found = [(number, photo) for number, name in enumerate(names) if (photo := finder.find(name))]

    def survey(number: int, photo: Path) -> LabelledPhoto:
        separate = objects[number] if objects and objects[number].is_file() else None
        return _labelled(photo, files[number], separate, classes, by_colour)

    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda pair: survey(*pair), found))


def _classes(root: Path) -> tuple[dict[int, str], bool]:
    """Each value's class, and whether the values are colours or indices."""
    with parsing(root, "a dataset with a readable list of classes"):
        if (file := root / "labelmap.txt").is_file():
            rows = [line.split(":") for line in read_lines(file) if line and not line.startswith("#")]
            return {int(pack_colours(np.array(row[1].split(","), int))): row[0] for row in rows if row[1]}, True
        if (file := root / _ROBOFLOW_CLASSES).is_file():
            return {int(row[0]): row[1].strip() for row in csv.reader(read_lines(file)[1:]) if row}, False
        if (file := root / "class_names.txt").is_file():
            return dict(enumerate(read_lines(file))), False
    return {}, False


def _labelled(photo: Path, file: Path, objects: Path | None, classes: dict[int, str], by_colour: bool) -> LabelledPhoto:
    values = _read_values(file, by_colour)
    numbers = _read_values(objects, False) if objects else None
    present = np.unique(values).tolist()
    if len(present) > _MOST_UNNAMED:
        raise InputError(f"{file}: it has {len(present)} colours, so it is not a map of labels")
    annotations = []
    for value in present:
        name = classes.get(value)
        if name is None and value in (0, IGNORED_COLOUR, 0xFFFFFF if by_colour else IGNORED_LABEL):
            continue
        if name is None and classes:
            raise InputError(f"{file}: the value {value:#08x} is not in the list of classes")
        if name in _BACKGROUNDS:
            continue
        region = values == value
        for number in [None] if numbers is None else np.unique(numbers[region]).tolist():
            box = mask_bounds(region if numbers is None else region & (numbers == number))
            raster = partial(_read_region, (file, by_colour, value), (objects, False, number))
            annotations.append(
                Annotation(
                    name or (f"class {value}" if value <= _MOST_UNNAMED else f"colour {value:06x}"),
                    box,
                    rasters=[raster],
                )
            )
    size = values.shape[1], values.shape[0]
    return LabelledPhoto(photo, file, annotations, size, separates_objects=objects is not None)


def _read_region(*conditions: tuple[Path | None, bool, int | None]) -> Array:
    matches: Sequence[Array] = [_read_values(file, by_colour) == value for file, by_colour, value in conditions if file]
    return np.asarray(np.logical_and.reduce(matches))


def _read_values(file: Path, by_colour: bool) -> Array:
    with open_image(file) as opened:
        image = ImageOps.exif_transpose(opened)
        if not by_colour and len(image.getbands()) == 1:
            return np.asarray(image)
        colours = np.asarray(image.convert("RGBA"))[..., :3]
    return colours[..., 0] if not by_colour and (colours == colours[..., :1]).all() else pack_colours(colours)
