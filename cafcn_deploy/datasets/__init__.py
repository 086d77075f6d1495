"""Labelled groups of photos, for training and evaluation. docs/datasets.md lists the layouts."""

from pathlib import Path

from cafcn_deploy.datasets import coco, layouts, msrc
from cafcn_deploy.datasets.sample import UNGROUPED, Dataset, Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.folders import list_subfolders

__all__ = ["UNGROUPED", "Dataset", "Sample", "open_dataset"]

_ICOSEG_ARCHIVE = "dataset_public"


def open_dataset(root: Path) -> Dataset:
    """`root` is a dataset's folder, the folder that its archive was unpacked into, or COCO's JSON file."""
    samples = coco.read(root) if root.is_file() else _read_folder(root)
    if samples is not None:
        if not samples:
            raise InputError(f"{root}: no labelled photos; they go in images/<group>/ and masks/<group>/")
        references = root / "references"
        name = root.absolute().name
        is_icoseg = name == _ICOSEG_ARCHIVE or "icoseg" in name.lower()
        return Dataset(samples, references if references.is_dir() else None, is_icoseg)
    inside = list_subfolders(root)
    wrapped = [folder for folder in inside if len(inside) == 1 or folder.name == _ICOSEG_ARCHIVE]
    if wrapped and list_subfolders(wrapped[0]) and not root.resolve().is_relative_to(wrapped[0].resolve()):
        return open_dataset(wrapped[0])
    raise InputError(f"{root}: not a dataset in a known layout, such as images/<group>/ beside masks/<group>/")


def _read_folder(root: Path) -> list[Sample] | None:
    if folders := layouts.find_folders(root):
        return msrc.read(*folders) if msrc.is_original(folders[1]) else layouts.read(*folders)
    annotations = coco.find_annotations(root)
    return coco.read(annotations) if annotations else None
