"""Datasets that keep a folder of photos and a folder of masks for each group, under any of the usual names."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from cafcn_deploy.datasets.sample import UNGROUPED, Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.folders import list_photos, list_subfolders, output_stems
from cafcn_deploy.inputs.masks import read_mask

_PHOTOS = ("images", "image", "img", "imgs", "img_bilinear_224")
_MASKS = ("masks", "mask", "gt", "gts", "groundtruth", "ground_truth", "binary", "gt_bilinear_224")


def find_folders(root: Path) -> tuple[Path, Path] | None:
    """The folders of photos and of masks."""
    photos, masks = _named(root, _PHOTOS), _named(root, _MASKS)
    if photos and masks:
        return photos, masks
    # Benchmark collections keep images/<dataset>/ beside gts/<dataset>/.
    root = root.absolute()
    if root.parent.name.lower() in _PHOTOS and (masks := _named(root.parent.parent, _MASKS)):
        return (root, masks / root.name) if (masks / root.name).is_dir() and list_subfolders(root) else None
    return None


def read(photo_root: Path, mask_root: Path) -> list[Sample]:
    if loose := list_photos(photo_root):
        raise InputError(f"{loose[0]}: in no group; move it into a subfolder, `{UNGROUPED}` if it has no group")
    samples = []
    for folder in list_subfolders(photo_root):
        photos, beside = list_photos(folder), mask_root / folder.name
        files = list_photos(beside) if beside.is_dir() else []
        masks = {path.stem: path for path in sorted(files, key=lambda path: path.suffix.lower() == ".png")}
        for photo, stem in zip(photos, output_stems(photos), strict=True):
            if not (mask := masks.get(stem)):
                raise InputError(f"{photo}: its mask {beside / stem}.png is missing")
            samples.append(Sample(folder.name, stem, photo, partial(read_mask, mask), mask))
    return samples


def _named(root: Path, names: Sequence[str]) -> Path | None:
    found = {folder.name.lower(): folder for folder in list_subfolders(root)}
    return next((found[name] for name in names if name in found), None)
