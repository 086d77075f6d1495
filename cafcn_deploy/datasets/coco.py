"""COCO's instance annotations, as COCO, CVAT, Label Studio, Roboflow and `run --save coco` write them."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing, stated_size
from cafcn_deploy.datasets.finder import PhotoFinder, split_of
from cafcn_deploy.datasets.shapes import as_points, bounds, corners, expand_runs, rotated
from cafcn_deploy.types import Array


def recognises(document: Any) -> bool:
    return isinstance(document, dict) and {"images", "annotations", "categories"} <= document.keys()


def read(document: Any, file: Path, left_out: LeftOut) -> list[LabelledPhoto]:
    with parsing(file, "COCO instance annotations"):
        names = {str(category["id"]): str(category["name"] or category["id"]) for category in document["categories"]}
        listed = {str(image["id"]) for image in document["images"]}
        if len(listed) < len(document["images"]):
            raise ValueError("several images have the same id")
        annotations = defaultdict(list)
        for entry in document["annotations"]:
            image, category = str(entry["image_id"]), str(entry["category_id"])
            if image not in listed:
                left_out.add("objects", "its image is not listed", f"image_id {image}")
            elif category not in names:
                left_out.add("objects", "its category is not listed", f"category_id {category}")
            else:
                annotations[image].append(_annotation(entry, names[category]))

        finder = _finder(document, file, left_out)
        labelled = []
        for image in document["images"]:
            if photo := finder.find(image["file_name"]):
                size = stated_size(image.get("width"), image.get("height"))
                labelled.append(LabelledPhoto(photo, file, annotations[str(image["id"])], size))
        return labelled


def split_folders(file: Path) -> list[Path]:
    """Where the photos of `instances_<split>.json` are kept."""
    split = file.stem.removeprefix("instances_")
    return [root_of(file) / split, root_of(file) / "images" / split]


def root_of(file: Path) -> Path:
    """The dataset's folder, given one of its label files."""
    folder = file.absolute().parent
    return folder.parent if folder.name.lower() == "annotations" else folder


def _finder(document: Any, file: Path, left_out: LeftOut) -> PhotoFinder:
    root, info = root_of(file), document.get("info")
    likely = [*split_folders(file), root / "images", root, file.parent]
    if isinstance(info, dict) and info.get("image_root"):
        likely.insert(0, (file.parent / info["image_root"]).resolve())
    names = [image["file_name"] for image in document["images"]]
    return PhotoFinder(root, likely, names, left_out, split_of([file.stem]))


def _annotation(entry: Any, label: str) -> Annotation:
    box = None
    if entry.get("bbox"):
        x, y, width, height = as_points(entry["bbox"]).ravel().tolist()
        box = x, y, width, height
        attributes = entry.get("attributes")
        if isinstance(attributes, dict) and attributes.get("rotation"):  # CVAT's
            box = bounds(rotated(corners(box), float(attributes["rotation"])))
    segmentation = entry.get("segmentation") or []
    if isinstance(segmentation, dict):
        return Annotation(label, box, rasters=[partial(_decode, segmentation)])
    if segmentation and not isinstance(segmentation[0], list):
        segmentation = [segmentation]
    return Annotation(label, box, [as_points(outline) for outline in segmentation if outline])


def _decode(code: Any) -> Array:
    height, width = code["size"]
    counts = code["counts"]
    return expand_runs(_unpack(counts) if isinstance(counts, str) else counts, (width, height)).T


def _unpack(text: str) -> list[int]:
    """Compressed counts: signed numbers in 5-bit pieces, each from the fourth on relative to the last but one."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        piece = ord(character) - 48
        value |= (piece & 31) << shift
        shift += 5
        if not piece & 32:
            value -= (piece & 16) << (shift - 4)
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts
