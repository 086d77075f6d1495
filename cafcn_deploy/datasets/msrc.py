"""MSRC-v2 as Microsoft published it: `<row>_<n>_s.bmp`, with every class coloured in `<row>_<n>_s_GT.bmp`."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cafcn_deploy.datasets.annotations import LeftOut
from cafcn_deploy.datasets.sample import Sample
from cafcn_deploy.inputs.folders import list_photos
from cafcn_deploy.inputs.photos import read_full
from cafcn_deploy.types import Array

# Each row's class and its colours. Rows 1, 17 and 18 are grass, road and water, which are not objects.
_ROWS: dict[str, tuple[Any, ...]] = {
    "2": ("tree", (128, 128, 0)),
    "3": ("building", (128, 0, 0)),
    "4": ("aeroplane", (192, 0, 0)),
    "5": ("cow", (0, 0, 128)),
    "6": ("face", (192, 128, 0)),
    "7": ("car", (64, 0, 128)),
    "8": ("bicycle", (192, 0, 128)),
    "9": ("sheep", (0, 128, 128)),
    "10": ("flower", (64, 128, 128)),
    "11": ("sign", (192, 128, 128)),
    "12": ("bird", (0, 64, 0)),
    "13": ("book", (128, 64, 0)),
    "14": ("chair", (0, 192, 0)),
    "15": ("cat", (0, 192, 128)),
    "16": ("dog", (128, 192, 128)),
    "19": ("person", (64, 64, 0), (192, 128, 0)),
    "20": ("boat", (192, 64, 0)),
}


def is_original(mask_folder: Path) -> bool:
    return any(mask_folder.glob("*_s_GT.bmp"))


def read(photo_folder: Path, mask_folder: Path, left_out: LeftOut) -> list[Sample]:
    samples = []
    for photo in list_photos(photo_folder):
        row, labels = _ROWS.get(photo.stem.split("_")[0]), mask_folder / f"{photo.stem}_GT.bmp"
        if row is None:
            left_out.add("photos", "its row is not of objects", photo)
        elif not _class_mask(labels, row[1:]).any():
            left_out.add("photos", "its row's class is not in it", photo)
        else:
            samples.append(Sample(row[0], photo.stem, photo, partial(_class_mask, labels, row[1:]), labels))
    return samples


def _class_mask(labels: Path, colours: Sequence[Any]) -> Array:
    pixels = read_full(labels)
    return np.asarray(np.any([(pixels == colour).all(-1) for colour in colours], axis=0))
