"""`labels/yolo/`: a YOLO segmentation dataset, with an outline for each instance and a link to each picture."""

import logging
import os
from collections.abc import Iterable, Sequence
from pathlib import PurePosixPath

import cv2
import numpy as np

from cafcn_deploy.outputs.sinks.base import Context, Item, Sink
from cafcn_deploy.types import Array

log = logging.getLogger(__name__)

_ROOT = "labels/yolo"
# Loaders round or truncate a corner to its pixel and draw the outline too, so corners lie just short of the centres.
_WITHIN_PIXEL = 0.45
_BRIDGE_SAMPLES = 200


class Yolo(Sink[None]):
    subfolder, is_document, needs_frames = "labels", True, True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._links_work = True

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        return [f"{_ROOT}/data.yaml", *(f"{_ROOT}/labels/{stem}.txt" for stem in stems)]

    def render(self, item: Item) -> None:
        lines = []
        for result, label in zip(item.results, item.labels, strict=True):
            for instance, crop in zip(result.instances, result.instance_crops(), strict=True):
                points = (outline(crop) + instance.box[:2] + _WITHIN_PIXEL) / result.size
                coordinates = " ".join(f"{value:.6f}" for value in points.ravel().tolist())
                lines.append(f"{self.context.classes.index(label)} {coordinates}\n")
        self.folder.write(f"{_ROOT}/labels/{item.stem}.txt", "".join(lines).encode(), item.group)
        if self._links_work:
            self._link(item)

    def publish(self, groups: Sequence[str]) -> None:
        import yaml

        image_root = os.path.relpath(self.context.image_root.resolve(), (self.folder.root / _ROOT).resolve())
        names = dict(enumerate(self.context.classes))
        settings = {"train": "images", "val": "images", "image_root": image_root, "nc": len(names), "names": names}
        with self.folder.replacing(f"{_ROOT}/data.yaml") as partial:
            partial.write_bytes(yaml.safe_dump(settings, encoding="utf-8", allow_unicode=True, sort_keys=False))

    def _link(self, item: Item) -> None:
        relative = f"{_ROOT}/images/{item.stem}{PurePosixPath(item.file_name).suffix}"
        try:
            self.folder.link(relative, self.context.image_root / item.file_name, item.group)
        except OSError as error:  # a memory card's file system has no links, and the labels are good without them
            self._links_work = False
            log.warning("%s: cannot link to the pictures (%s); copy them there.", self.folder.root / relative, error)


def outline(crop: Array) -> Array:
    """One polygon for a connected region. Each hole is joined to it by a cut of no width, so it stays a hole."""
    contours, hierarchy = cv2.findContours(
        np.ascontiguousarray(crop).view(np.uint8), cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE
    )
    outer_first = sorted(range(len(contours)), key=lambda index: hierarchy[0, index, 3] >= 0)
    polygon, *holes = (contours[index][:, 0].astype(np.int64) for index in outer_first)
    for hole in holes:
        step = 1 + len(hole) // _BRIDGE_SAMPLES
        distances = ((polygon[:, None] - hole[None, ::step]) ** 2).sum(-1)
        start, end = np.unravel_index(distances.argmin(), distances.shape)
        ring = np.roll(hole, -end * step, axis=0)
        polygon = np.concatenate([polygon[: start + 1], ring, ring[:1], polygon[start:]])
    return np.resize(polygon, (max(len(polygon), 3), 2))  # two points would be read as a box
