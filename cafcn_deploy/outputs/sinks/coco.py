"""`labels/coco.json`: COCO's instance annotations. Masks are run-length coded, which keeps every hole."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TextIO

from cafcn_deploy.outputs.lines import json_line
from cafcn_deploy.outputs.parts import Parts
from cafcn_deploy.outputs.rle import encode_rle
from cafcn_deploy.outputs.sinks.base import Context, Item, Sink

_FILE = "labels/coco.json"


class Coco(Sink[tuple[str, bytes]]):
    subfolder, is_document, needs_frames = "labels", True, True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._parts = Parts(self.folder, "coco")

    def plan(self, group: str, stems: Sequence[str]) -> Iterable[str]:
        return [_FILE]

    def start_group(self, group: str) -> None:
        self._parts.discard(group)

    def render(self, item: Item) -> tuple[str, bytes]:
        annotations = []
        for result, label in zip(item.results, item.labels, strict=True):
            for instance, crop in zip(result.instances, result.instance_crops(), strict=True):
                annotation = {
                    "category_id": 1 + self.context.classes.index(label),
                    "segmentation": encode_rle(crop, instance.box, result.size),
                    "area": int(crop.sum()),
                    "bbox": instance.box,
                    "iscrowd": 0,
                    "score": round(instance.score, 4),
                }
                annotations.append(annotation if instance.id is None else annotation | {"track_id": instance.id})
        width, height = item.photo.size
        return item.group, json_line([{"file_name": item.file_name, "width": width, "height": height}, annotations])

    def write(self, rendered: tuple[str, bytes]) -> None:
        self._parts.append(*rendered)

    def publish(self, groups: Sequence[str]) -> None:
        image_root = os.path.relpath(self.context.image_root.resolve(), (self.folder.root / _FILE).parent.resolve())
        info = {"description": "Model-labelled by cafcn-deploy", "image_root": image_root}
        categories = [{"id": id_, "name": name} for id_, name in enumerate(self.context.classes, start=1)]
        with self.folder.replacing(_FILE) as partial, partial.open("w") as file:
            file.write(f'{{"info": {json.dumps(info)}, "licenses": []')
            _write_list(file, "categories", categories)
            _write_list(file, "images", _numbered(image for image, _ in self._parts.read(groups)))
            _write_list(file, "annotations", _numbered(self._annotations(groups)))
            file.write("}\n")

    def close(self) -> None:
        self._parts.close()

    def _annotations(self, groups: Sequence[str]) -> Iterator[dict[str, Any]]:
        for image_id, (_, annotations) in enumerate(self._parts.read(groups), start=1):
            yield from ({"image_id": image_id} | annotation for annotation in annotations)


def _numbered(entries: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    return ({"id": id_} | entry for id_, entry in enumerate(entries, start=1))


def _write_list(file: TextIO, key: str, entries: Iterable[dict[str, Any]]) -> None:
    file.write(f',\n"{key}": [')
    for index, entry in enumerate(entries):
        file.write(("," if index else "") + "\n" + json.dumps(entry))
    file.write("\n]")
