"""Datasets that keep a folder of photos and a folder of masks for each group, under any of the usual names."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cafcn_deploy.datasets.annotations import LeftOut
from cafcn_deploy.datasets.finder import split_of
from cafcn_deploy.datasets.placement import read_placed
from cafcn_deploy.datasets.sample import UNGROUPED, Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.folders import (
    PHOTO_SUFFIXES,
    find_groups,
    list_files,
    list_photos,
    list_subfolders,
    output_stems,
    walk_folders,
)
from cafcn_deploy.inputs.masks import read_mask

_PHOTOS = ("images", "image", "img", "imgs", "img_bilinear_224")
_MASKS = ("masks", "mask", "gt", "gts", "groundtruth", "ground_truth", "binary", "gt_bilinear_224", "cutouts")
_LABELS = ("labels", "label", "annotations")  # these may also hold text
_MASK_ENDING = re.compile(r"[-_.](mask|gt|seg|segmentation|label|alpha|matte)$", re.IGNORECASE)


def find_folders(root: Path) -> tuple[Path, Path] | None:
    """The folders of photos and of masks."""
    photos, masks = _named(root, _PHOTOS), _named(root, _MASKS)
    if photos and not masks and (labels := _named(root, _LABELS)):
        masks = labels if _holds_only_pictures(labels) else None
    if photos and masks:
        return photos, masks
    # Benchmark collections keep images/<dataset>/ beside gts/<dataset>/.
    root = root.absolute()
    if root.parent.name.lower() in _PHOTOS and (masks := _named(root.parent.parent, _MASKS)):
        return (root, masks / root.name) if (masks / root.name).is_dir() and list_subfolders(root) else None
    return None


def read(photo_root: Path, mask_root: Path, name: str, training: bool, left_out: LeftOut) -> list[Sample]:
    """Photos in no subfolder are one group, called `name`."""
    groups, loose = find_groups(photo_root), list_photos(photo_root)
    if loose and groups:
        raise InputError(f"{loose[0]}: in no group; move it into a subfolder, `{UNGROUPED}` if it has no group")
    # images/train/ beside images/val/ are splits. Beside images/boat/, it is a group.
    splits = {group: split_of(group.split("/")[:1]) for group in groups}
    is_split = all(splits.values()) and len(set(splits.values())) > 1
    samples = []
    for folder, photos in (groups or {"": loose}).items():
        if is_split and training and splits[folder] != "train" and "train" in splits.values():
            left_out.held_out(photo_root / folder)
            continue
        group = (folder.partition("/")[2] if is_split else folder) or name
        samples += _pair(group, photos, mask_root / folder, left_out)
    return samples


def _pair(group: str, photos: Sequence[Path], folder: Path, left_out: LeftOut) -> list[Sample]:
    files = sorted({*list_photos(folder), *list_files(folder, ".png")}) if folder.is_dir() else []
    files.sort(key=lambda file: file.suffix.lower() == ".png")
    masks = {_MASK_ENDING.sub("", file.stem): file for file in files} | {file.stem: file for file in files}
    samples = []
    for photo, stem in zip(photos, output_stems(photos), strict=True):
        if not (mask := masks.get(photo.name) or masks.get(stem)):
            raise InputError(f"{photo}: its mask {folder / stem}.png is missing")
        samples.append(Sample(group, stem, photo, partial(read_placed, partial(read_mask, mask), photo), mask))
    for file in sorted(set(files) - {sample.mask_file for sample in samples}):
        left_out.add("masks", "no photo uses it", file)
    return samples


def _holds_only_pictures(folder: Path) -> bool:
    folders = list(walk_folders(folder))
    has_text = any(list_files(each, ".txt", ".json", ".xml") for each in folders)
    return not has_text and any(list_files(each, *PHOTO_SUFFIXES) for each in folders)


def _named(root: Path, names: Sequence[str]) -> Path | None:
    found = {folder.name.lower(): folder for folder in list_subfolders(root, outputs=True)}
    return next((found[name] for name in names if name in found), None)
