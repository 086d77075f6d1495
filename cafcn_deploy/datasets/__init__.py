"""Labelled groups of photos, for training and evaluation. docs/datasets.md lists the layouts."""

import logging
from dataclasses import replace
from pathlib import Path

from natsort import natsort_keygen

from cafcn_deploy.datasets.annotations import counted
from cafcn_deploy.datasets.collect import with_distinct_stems
from cafcn_deploy.datasets.discovery import ICOSEG_ARCHIVE, Discovery
from cafcn_deploy.datasets.sample import UNGROUPED, Dataset, Instance, Sample
from cafcn_deploy.errors import InputError

__all__ = ["UNGROUPED", "Dataset", "Instance", "Sample", "open_dataset", "without_boxes"]

log = logging.getLogger(__name__)


def open_dataset(root: Path, training: bool = False) -> Dataset:
    """Read a dataset's folder or its label file, and log what was taken and what was left out.

    With `training`, splits named `val` or `test` are left out where there is one named `train`.
    """
    discovery = Discovery(root, training)
    parts, samples = discovery.read()
    left_out = discovery.left_out.lines()
    if not samples:
        raise InputError(f"{root}: {'; '.join([_why_empty(root, bool(parts or left_out)), *left_out])}")
    natural = natsort_keygen()
    order = {group: (natural(group), group) for group in {sample.group for sample in samples}}
    samples = sorted(with_distinct_stems(samples), key=lambda sample: order[sample.group])
    log.info("%s: %s (%s).", root, _summary(samples), parts[0].format)
    for line in left_out:
        log.warning("%s: %s.", root, line)
    folder = parts[0].place.absolute()
    references = folder / "references"
    is_icoseg = folder.name == ICOSEG_ARCHIVE or "icoseg" in folder.name.lower()
    return Dataset(samples, references if references.is_dir() else None, is_icoseg)


def without_boxes(dataset: Dataset) -> Dataset:
    """The samples that can be scored: those in which every object has a mask."""
    kept = [sample for sample in dataset.samples if sample.has_mask]
    boxed = [sample for sample in dataset.samples if not sample.has_mask]
    if not kept:
        raise InputError(f"{boxed[0].mask_file}: its objects have only boxes, and scoring needs outlines or masks")
    if boxed:
        log.warning("%s left out: an object has only a box (first: %s).", counted(len(boxed), "masks"), boxed[0].photo)
    return replace(dataset, samples=kept)


def _summary(samples: list[Sample]) -> str:
    photos, groups = {sample.photo for sample in samples}, {sample.group for sample in samples}
    objects = sum(len(sample.instances) or 1 for sample in samples)
    boxes = sum(instance.read_mask is None for sample in samples for instance in sample.instances)
    text = f"{counted(len(photos), 'photos')} with {counted(objects, 'objects')} in {counted(len(groups), 'groups')}"
    return text + (f", {boxes} with only a box" if boxes else "")


def _why_empty(root: Path, recognised: bool) -> str:
    if recognised:
        return "no labelled photos to use"
    if root.is_dir() and any(root.glob("task-*-annotation-*")):
        return "Label Studio's brush export does not name the photos; export JSON, and put the photos beside it"
    return (
        "not a dataset in a known layout, such as images/<group>/ beside masks/<group>/, "
        "or an export in COCO, YOLO, PASCAL VOC, CVAT, LabelMe or Label Studio format"
    )
