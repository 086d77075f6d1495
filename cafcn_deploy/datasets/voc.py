"""PASCAL VOC's XML of boxes, one file for each photo."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing, stated_size
from cafcn_deploy.datasets.coco import root_of
from cafcn_deploy.datasets.finder import PhotoFinder
from cafcn_deploy.datasets.shapes import as_points, bounds


def recognises(document: object) -> bool:
    return isinstance(document, Element) and document.tag == "annotation"


def read(documents: Sequence[tuple[Path, Element]], left_out: LeftOut) -> list[LabelledPhoto]:
    """A photo is found by its XML file's name, since the name inside is often stale."""
    root = root_of(documents[0][0])
    names = [f"{file.stem}.jpg" for file, _ in documents]
    finder = PhotoFinder(root, [root, root / "JPEGImages", root / "images"], names, left_out)
    labelled = []
    for name, (file, document) in zip(names, documents, strict=True):
        if photo := finder.find(name):
            with parsing(file, "PASCAL VOC annotations"):
                size = stated_size(document.findtext("size/width"), document.findtext("size/height"))
                annotations = [_annotation(one) for one in document.findall("object")]
            labelled.append(LabelledPhoto(photo, file, annotations, size))
    return labelled


def _annotation(element: Element) -> Annotation:
    label = element.findtext("name") or ""
    # Roboflow lists x1, y1, x2 and so on; LabelMe's XML has a <pt> for each.
    values = [value.text for value in element.findall("polygon//*") if value.tag[0] in "xy"]
    box = [element.findtext(f"bndbox/{name}") for name in ("xmin", "ymin", "xmax", "ymax")]
    if values and element.findtext("type") != "bounding_box":
        return Annotation(label, outlines=[as_points(values)])
    return Annotation(label, bounds(as_points(values or box)) if values or all(box) else None)
