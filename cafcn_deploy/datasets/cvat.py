"""CVAT's own XML, for images and for video."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from xml.etree.ElementTree import Element

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing, stated_size
from cafcn_deploy.datasets.finder import PhotoFinder
from cafcn_deploy.datasets.shapes import Size, as_points, bounds, corners, ellipse, expand_runs, paste, rotated
from cafcn_deploy.types import Array

_Shapes = list[tuple[str, Element]]


def recognises(document: object) -> bool:
    return isinstance(document, Element) and document.tag == "annotations"


def read(document: Element, file: Path, left_out: LeftOut) -> list[LabelledPhoto]:
    with parsing(file, "CVAT annotations"):
        photos = _images(document) + _video_frames(document)
        root = file.parent
        finder = PhotoFinder(root, [root / "images", root], [name for name, _, _ in photos], left_out)
        labelled = []
        for name, size, shapes in photos:
            if photo := finder.find(name):
                annotations = []
                for label, shape in shapes:
                    if shape.tag in ("box", "polygon", "ellipse", "mask"):
                        annotations.append(_annotation(label, shape, size))
                    else:
                        left_out.not_a_region(shape.tag, file)
                labelled.append(LabelledPhoto(photo, file, annotations, size))
        return labelled


def _images(document: Element) -> list[tuple[str, Size | None, _Shapes]]:
    return [
        (
            "/".join(filter(None, [image.get("subset"), image.attrib["name"]])),
            stated_size(image.get("width"), image.get("height")),
            [(shape.attrib["label"], shape) for shape in image],
        )
        for image in document.findall("image")
    ]


def _video_frames(document: Element) -> list[tuple[str, Size | None, _Shapes]]:
    size = stated_size(document.findtext(".//original_size/width"), document.findtext(".//original_size/height"))
    frames: dict[str, _Shapes] = defaultdict(list)
    for track in document.findall("track"):
        for shape in track:
            if shape.get("outside") != "1":
                name = "/".join(filter(None, [track.get("subset"), f"frame_{int(shape.attrib['frame']):06d}.png"]))
                frames[name].append((track.attrib["label"], shape))
    return [(name, size, frames[name]) for name in sorted(frames)]


def _annotation(label: str, shape: Element, size: Size | None) -> Annotation:
    def numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    if shape.tag == "polygon":
        return Annotation(label, outlines=[as_points(shape.attrib["points"].replace(";", ",").split(","))])
    if shape.tag == "mask":
        left, top, width, height = map(int, numbers("left", "top", "width", "height"))
        if size is None:
            raise ValueError("an image with a mask has no size")
        return Annotation(label, rasters=[partial(_mask, shape.attrib["rle"], (left, top, width, height), size)])
    degrees = float(shape.get("rotation", 0))
    if shape.tag == "ellipse":
        return Annotation(label, outlines=[rotated(ellipse(numbers("cx", "cy"), numbers("rx", "ry")), degrees)])
    box = bounds(as_points(numbers("xtl", "ytl", "xbr", "ybr")))
    return Annotation(label, bounds(rotated(corners(box), degrees)))


def _mask(runs: str, box: tuple[int, int, int, int], size: Size) -> Array:
    left, top, width, height = box
    return paste(expand_runs([int(run) for run in runs.split(",")], (height, width)), left, top, size)
