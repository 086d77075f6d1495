"""Labelled groups of photos, for training and evaluation."""

from functools import partial
from pathlib import Path

from cafcn_deploy.datasets.sample import UNGROUPED, Dataset, Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.folders import list_photos, list_subfolders, output_stems
from cafcn_deploy.masks import read_mask

__all__ = ["UNGROUPED", "Dataset", "Sample", "open_dataset"]


def open_dataset(root: Path) -> Dataset:
    samples = []
    for folder in list_subfolders(root / "images"):
        photos = list_photos(folder)
        for photo, stem in zip(photos, output_stems(photos), strict=True):
            mask = root / "masks" / folder.name / f"{stem}.png"
            if not mask.is_file():
                raise InputError(f"{photo}: its mask {mask} is missing")
            samples.append(Sample(folder.name, stem, photo, partial(read_mask, mask)))
    if not samples:
        raise InputError(f"{root}: no photos under images/<group>/")
    return Dataset(samples, root / "references" if (root / "references").is_dir() else None)
