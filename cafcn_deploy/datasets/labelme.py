"""LabelMe's JSON, one file for each photo."""

import base64
import hashlib
from collections import defaultdict
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing, stated_size
from cafcn_deploy.datasets.shapes import Size, as_points, bounds, ellipse, paste
from cafcn_deploy.files import cache_folder, write_whole
from cafcn_deploy.inputs.folders import PHOTO_SUFFIXES
from cafcn_deploy.inputs.masks import read_mask
from cafcn_deploy.inputs.photos import read_header
from cafcn_deploy.types import Array

_BOXES = ("rectangle", "oriented_rectangle", "rotation")
_NOT_OBJECTS = ("__ignore__", "_background_")
_CASES = (str.lower, str.upper)


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and {"shapes", "imagePath"} <= document.keys()


def read(document: Any, file: Path, left_out: LeftOut) -> list[LabelledPhoto]:
    with parsing(file, "LabelMe annotations"):
        photo = _photo(document, file)
        if photo is None:
            left_out.add("photos", "not found", document["imagePath"])
            return []
        size = stated_size(document.get("imageWidth"), document.get("imageHeight"))
        objects = defaultdict(list)
        for number, shape in enumerate(document["shapes"]):
            kind, group = shape.get("shape_type") or "polygon", shape.get("group_id")
            if shape["label"] in _NOT_OBJECTS:
                left_out.add("objects", f"labelled {shape['label']}", file)
            elif kind in ("polygon", "circle", "mask", *_BOXES):
                # Shapes with one group_id are the parts of one object.
                objects[str(shape["label"]), group, number if group is None else 0].append((kind, shape))
            else:
                left_out.not_a_region(kind, file)
        annotations = [_annotation(label, parts, size, photo) for (label, *_), parts in objects.items()]
    return [LabelledPhoto(photo, file, annotations, size)]


def _photo(document: Any, file: Path) -> Path | None:
    stated = PureWindowsPath(document["imagePath"])
    # Files that are renamed in pairs keep their old `imagePath`, which may now be another photo.
    beside = [file.with_suffix(case(suffix)) for suffix in (stated.suffix, *sorted(PHOTO_SUFFIXES)) for case in _CASES]
    elsewhere = [
        file.parent / stated.as_posix(),
        file.parent / stated.name,
        file.parent.parent / "images" / stated.name,
    ]
    photo = next((path for path in (*beside, *elsewhere) if path.suffix != file.suffix and path.is_file()), None)
    if photo is None and document.get("imageData"):
        data = base64.b64decode(document["imageData"])
        photo = cache_folder() / "photos" / hashlib.sha256(data).hexdigest()[:16] / f"{file.stem}.jpg"
        if not photo.is_file():
            photo.parent.mkdir(parents=True, exist_ok=True)
            write_whole(photo, data)
    return photo


def _annotation(label: str, parts: list[tuple[str, Any]], size: Size | None, photo: Path) -> Annotation:
    outlines, rasters = [], []
    for kind, shape in parts:
        points = as_points(shape["points"])
        if kind == "polygon":
            outlines.append(points)
        elif kind == "circle":
            outlines.append(ellipse(points[0], np.linalg.norm(points[1] - points[0])))
        elif kind == "mask":
            rasters.append(partial(_pasted, shape["mask"], points[0], size or read_header(photo).size))
    if outlines or rasters:
        return Annotation(label, None, outlines, rasters)
    return Annotation(label, bounds(np.concatenate([as_points(shape["points"]) for _, shape in parts])))


def _pasted(encoded: str, corner: Array, size: Size) -> Array:
    return paste(read_mask(base64.b64decode(encoded)), int(corner[0]), int(corner[1]), size)
