"""Works out which layout or export a folder holds, and reads it."""

import json
import os
import xml.etree.ElementTree as ElementTree
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cafcn_deploy.datasets import coco, cvat, label_maps, label_studio, labelme, layouts, msrc, voc, yolo
from cafcn_deploy.datasets.annotations import LabelledPhoto, LeftOut
from cafcn_deploy.datasets.collect import collect
from cafcn_deploy.datasets.finder import split_of
from cafcn_deploy.datasets.sample import Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.folders import list_files, list_subfolders

ICOSEG_ARCHIVE = "dataset_public"
_DEEPEST = 4
_MOST_SPLITS = 10  # among more files or folders, `train` and `test` are names like any other
_DOCUMENTS = {"COCO": coco, "LabelMe": labelme, "Label Studio": label_studio, "CVAT": cvat}
_FILE_FOR_EACH_PHOTO = ("LabelMe", "PASCAL VOC")


@dataclass(frozen=True)
class Part:
    """What one folder or file holds."""

    place: Path
    format: str
    samples: list[Sample] = field(default_factory=list)
    labelled: list[LabelledPhoto] = field(default_factory=list)


class Discovery:
    """With `training`, splits named `val` or `test` are left out where there is one named `train`."""

    def __init__(self, root: Path, training: bool) -> None:
        self._root, self._training = root, training
        self.left_out = LeftOut()

    def read(self) -> tuple[list[Part], list[Sample]]:
        parts = self._read_file(self._root) if self._root.is_file() else self._search(self._root, _DEEPEST)
        labelled = [one for part in parts for one in part.labelled]
        if self._training:
            labelled = self._for_training(labelled)
        return parts, [sample for part in parts for sample in part.samples] + collect(labelled, self.left_out)

    def _read_file(self, file: Path) -> list[Part]:
        if file.suffix.lower() in (".yaml", ".yml"):
            return [Part(file.parent, "YOLO", labelled=yolo.read(file.parent, file, self.left_out))]
        what = "COCO, CVAT, Label Studio, LabelMe or PASCAL VOC annotations"
        if parts := self._read_documents([file]):
            return parts
        raise InputError("; ".join([f"{file}: not {what}", *self.left_out.lines()]))

    def _search(self, folder: Path, depth: int) -> list[Part]:
        if parts := self._read_folder(folder):
            return parts
        subfolders = list_subfolders(folder, outputs=True) if depth else []
        subfolders = [one for one in subfolders if not folder.resolve().is_relative_to(one.resolve())]
        subfolders = [one for one in subfolders if one.name == ICOSEG_ARCHIVE] or subfolders
        found = {one: self._search(one, depth - 1) for one in self._wanted(subfolders)}
        return self._joined(folder, {one: parts for one, parts in found.items() if parts})

    def _read_folder(self, folder: Path) -> list[Part]:
        maps = label_maps.read(folder, self.left_out)
        if any(one.annotations for one in maps):
            return [Part(folder, "label maps", labelled=maps)]
        # Before `masks/`, which beside an export may hold a model's guesses.
        if parts := self._read_documents(self._label_files(folder)):
            return parts
        if folders := layouts.find_folders(folder):
            if msrc.is_original(folders[1]):
                return [Part(folder, "MSRC-v2", msrc.read(*folders, self.left_out))]
            named = folder.resolve().parent if split_of([folder.resolve().name]) else folder.resolve()
            return [Part(folder, "masks", layouts.read(*folders, named.name, self._training, self.left_out))]
        for saved in (folder / "labels/coco.json", folder / "labels/yolo/data.yaml"):  # as `run --save` leaves them
            if saved.is_file():
                return self._read_file(saved)
        names, has_tree = yolo.find_names(folder), yolo.has_tree(folder)
        if not names and not has_tree:
            return []
        # A split of an export keeps its names one folder up.
        labelled = yolo.read(folder, names or yolo.find_names(folder.resolve().parent), self.left_out)
        return [Part(folder, "YOLO", labelled=labelled)] if labelled or has_tree else []

    def _for_training(self, labelled: list[LabelledPhoto]) -> list[LabelledPhoto]:
        """One label file or tree may cover every split, which the photos' folders then tell apart."""
        folders = {one.photo.parent: one.photo.absolute().parent for one in labelled}
        top = os.path.commonpath(list(folders.values())) if folders else ""
        splits = {folder: split_of(absolute.relative_to(top).parts) for folder, absolute in folders.items()}
        if "train" not in splits.values():
            return labelled
        for folder, split in splits.items():
            if _is_held(split):
                self.left_out.held_out(folder)
        return [one for one in labelled if not _is_held(splits[one.photo.parent])]

    def _label_files(self, folder: Path) -> list[Path]:
        inner = [one for one in list_subfolders(folder) if one.name.lower() == "annotations"]
        files = [file for place in (folder, *inner) for file in list_files(place, ".json", ".xml")]
        # COCO's archive also holds captions, keypoints, and the splits whose photos were not downloaded.
        instances = [file for file in files if file.name.startswith("instances")]
        present = [file for file in instances if any(map(Path.is_dir, coco.split_folders(file)))]
        for file in instances:
            if present and file not in present:
                self.left_out.add("label files", "its split's photos are not here", file)
        return self._wanted(present or instances or files)

    def _read_documents(self, files: Sequence[Path]) -> list[Part]:
        found: dict[Path, list[Part]] = {}
        boxes = []
        for file in files:
            try:
                document = _load(file)
            except (ValueError, ElementTree.ParseError, RecursionError) as error:
                self.left_out.add("label files", "not valid JSON or XML", f"{file}: {error}")
                continue
            if voc.recognises(document):
                boxes.append((file, document))
            for name, reader in _DOCUMENTS.items():
                if reader.recognises(document):
                    found[file] = [Part(file, name, labelled=reader.read(document, file, self.left_out))]
        if boxes and not found:
            return [Part(boxes[0][0].parent, "PASCAL VOC", labelled=voc.read(boxes, self.left_out))]
        return self._joined(files[0].parent, found) if found else []

    def _wanted(self, places: Sequence[Path]) -> list[Path]:
        splits = {place: split_of([place.stem]) for place in places}
        if not self._training or "train" not in splits.values() or len(places) > _MOST_SPLITS:
            return list(places)
        for place in places:
            if _is_held(splits[place]):
                self.left_out.held_out(place)
        return [place for place in places if not _is_held(splits[place])]

    def _joined(self, folder: Path, found: dict[Path, list[Part]]) -> list[Part]:
        """Several places are one dataset if they are its splits, or if they label different photos in one format."""
        parts = [part for own in found.values() for part in own]
        photos = [{one.photo for part in own for one in part.labelled} for own in found.values()]
        formats = {part.format for part in parts}
        are_splits = all(split_of([place.stem]) for place in found)
        are_pieces = formats <= set(_FILE_FOR_EACH_PHOTO) or (
            all(place.is_file() for place in found) and sum(map(len, photos)) == len(set().union(*photos))
        )
        if len(found) > 1 and not (len(formats) == 1 and (are_splits or are_pieces)):
            names = ", ".join(str(place) for place in list(found)[:6])
            raise InputError(f"{folder}: it holds several datasets; give --data one of them: {names}")
        return parts


def _load(file: Path) -> Any:
    data = file.read_bytes()
    return ElementTree.fromstring(data) if file.suffix.lower() == ".xml" else json.loads(data)


def _is_held(split: str | None) -> bool:
    return split in ("val", "test")
