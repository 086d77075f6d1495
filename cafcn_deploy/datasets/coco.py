"""COCO's instance annotations. Each category is a group, and a mask joins all its instances in a photo."""

import io
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from cafcn_deploy.datasets.sample import Sample
from cafcn_deploy.errors import CafcnError, InputError, install_hint
from cafcn_deploy.types import Array

_LEAST_AREA = 0.02  # of the photo; a smaller object is hardly salient, and under a cell of the coarsest features
_MALFORMED = (AssertionError, AttributeError, IndexError, KeyError, TypeError, ValueError)


def find_annotations(root: Path) -> Path | None:
    files = sorted([*root.glob("annotations/instances*.json"), *root.glob("instances*.json")])
    usable = files if len(files) == 1 else [file for file in files if any(map(Path.is_dir, _split_folders(file)))]
    if files and len(usable) != 1:
        raise InputError(f"{root}: give --data one of its files: {', '.join(map(str, files))}")
    return usable[0] if usable else None


def read(file: Path) -> list[Sample]:
    try:
        from pycocotools.coco import COCO
    except ImportError as error:
        raise CafcnError(f"reading COCO needs pycocotools; {install_hint('train')}") from error
    try:
        with redirect_stdout(io.StringIO()):  # it reports its progress there
            return _samples(COCO(str(file)), file)
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(f"{file}: not COCO instance annotations ({type(error).__name__}: {error})") from error


def _samples(index: Any, file: Path) -> list[Sample]:
    folders = [*_split_folders(file), _root(file) / "images", _root(file)]
    folder = next(folder for folder in folders if folder.is_dir())
    samples = []
    for category, details in sorted(index.cats.items()):
        group = details["name"].replace("/", "_")
        for number in sorted(set(index.catToImgs[category])):
            image = index.imgs[number]
            instances = [one for one in index.imgToAnns[number] if one["category_id"] == category]
            if sum(one["area"] for one in instances) < _LEAST_AREA * image["width"] * image["height"]:
                continue
            if not (photo := folder / image["file_name"]).is_file():
                raise InputError(f"{photo}: missing, though {file.name} lists it")
            samples.append(Sample(group, photo.stem, photo, partial(_union, index, instances, photo), file))
    return samples


def _root(file: Path) -> Path:
    folder = file.absolute().parent
    return folder.parent if folder.name == "annotations" else folder


def _split_folders(file: Path) -> list[Path]:
    split = file.stem.removeprefix("instances_")
    return [_root(file) / split, _root(file) / "images" / split]


def _union(index: Any, instances: list[Any], photo: Path) -> Array:
    try:
        return np.asarray(np.any([index.annToMask(one) for one in instances], axis=0))
    except Exception as error:  # pycocotools raises a bare Exception for a polygon that it cannot read
        raise InputError(f"{photo}: its annotation has no usable segmentation ({error})") from error
