"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the upright photo."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cafcn_deploy.datasets.annotations import Annotation, LabelledPhoto, LeftOut, parsing
from cafcn_deploy.datasets.coco import root_of
from cafcn_deploy.datasets.finder import PhotoFinder
from cafcn_deploy.datasets.shapes import as_points, bounds, corners, ellipse, rotated
from cafcn_deploy.inputs.decoders import MAX_PIXELS
from cafcn_deploy.inputs.folders import PHOTO_SUFFIXES
from cafcn_deploy.types import Array


def recognises(document: Any) -> bool:
    first = document[0] if isinstance(document, list) and document else None
    return isinstance(first, dict) and ({"data", "annotations"} <= first.keys() or "annotation_id" in first)


def read(document: Any, file: Path, left_out: LeftOut) -> list[LabelledPhoto]:
    with parsing(file, "a Label Studio export of photos"):
        # Where several people labelled a task, the last one counts.
        regions = {_photo_name(task.get("data", task)): list(_regions(task)) for task in document}
        root = root_of(file)
        finder = PhotoFinder(root, [root / "images", root], regions, left_out)
        labelled = []
        for name, own in regions.items():
            if photo := finder.find(name):
                annotations = [one for region in own for one in _annotations(region, file, left_out)]
                labelled.append(LabelledPhoto(photo, file, annotations, full_scale=100))
        return labelled


def _photo_name(data: dict[str, Any]) -> str:
    texts = [value for value in data.values() if isinstance(value, str)]
    names = [text for text in texts if any(suffix in text.lower() for suffix in PHOTO_SUFFIXES)]
    return str(data.get("image") or names[0])


def _regions(task: Any) -> Iterator[dict[str, Any]]:
    """Each region as JSON-MIN has it: its values and its photo's size in one dictionary."""
    if "data" not in task:
        yield from (one for value in task.values() if isinstance(value, list) for one in value if isinstance(one, dict))
        return
    done = [one for one in task["annotations"] if not one.get("was_cancelled")]
    chosen = [one for one in done if one.get("ground_truth")] or done
    # A shape and its label may be two results with one id.
    merged: dict[object, dict[str, Any]] = defaultdict(dict)
    for number, result in enumerate(chosen[-1]["result"] if chosen else []):
        merged[result.get("id", number)] |= result | result.get("value", {})
    yield from merged.values()


def _annotations(region: dict[str, Any], file: Path, left_out: LeftOut) -> list[Annotation]:
    if not {"rle", "points", "x"} & region.keys():  # a choice, a note or a relation
        return []
    labels = [str(label) for key, value in region.items() if key.endswith("labels") for label in value]
    labels = list(dict.fromkeys(labels)) or [str(region.get("from_name", "object"))]
    width, height = region.get("original_width") or 100, region.get("original_height") or 100
    if "rle" in region:
        return [Annotation(label, rasters=[partial(_brush, region["rle"], width, height)]) for label in labels]
    if "points" in region:
        return [Annotation(label, outlines=[as_points(region["points"])]) for label in labels]
    if not {"height", "radiusX"} & region.keys():
        left_out.not_a_region("point", file)
        return []
    # A turn keeps shapes only in pixels, and not in percentages.
    anchor, stretch = np.array([region["x"], region["y"]]), np.array([width, height])
    if "radiusX" in region:
        points = ellipse(anchor, (region["radiusX"], region["radiusY"]))
    else:
        points = corners((*anchor, region["width"], region["height"]))
    points = rotated(points * stretch, region.get("rotation") or 0, anchor * stretch) / stretch
    box, outlines = (None, [points]) if "radiusX" in region else (bounds(points), [])
    return [Annotation(label, box, outlines) for label in labels]


def _brush(code: list[int], width: int, height: int) -> Array:
    """The brush's RGBA bytes are packed as runs: a flag, one of four lengths of count, the count, then the values."""
    bits, position = "".join(f"{byte:08b}" for byte in code), 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        return int(bits[position - count : position], 2)

    total, value_bits = take(32), take(5) + 1
    count_bits = [take(4) + 1 for _ in range(4)]
    if total != 4 * width * height or total > 4 * MAX_PIXELS:
        raise ValueError("its brush strokes do not add up to its size")
    values, done = np.zeros(total, np.uint8), 0
    while done < total:
        repeats = take(1)
        count = take(count_bits[take(2)]) + 1
        values[done : done + count] = take(value_bits) if repeats else [take(value_bits) for _ in range(count)]
        done += count
    alpha = values[3::4].reshape(height, width)
    return np.asarray(alpha > alpha.max() // 2)
