"""Decides which photos are scored, and which others each one is predicted with."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path

from cafcn_deploy.datasets import UNGROUPED, Dataset, Sample
from cafcn_deploy.inputs.folders import require_photos

_ICOSEG_SUBSET = 5


@dataclass(frozen=True)
class PhotoSet:
    """Photos that are predicted together."""

    scored: Sequence[Sample]
    fillers: Sequence[Sample] = ()
    """Photos that complete the group, and are scored in another set."""
    references: Sequence[Path] = ()
    """If there are any, each photo is predicted against these alone."""


def plan(dataset: Dataset, paper: bool = False, references: int | None = None) -> list[PhotoSet]:
    """`references` limits how many other photos each one is compared with."""
    others = references if not paper else _ICOSEG_SUBSET - 1 if dataset.is_icoseg else 1
    photo_sets: list[PhotoSet] = []
    for name, members in groupby(dataset.samples, lambda sample: sample.group):
        samples = list(members)
        if dataset.references and others != 0:
            photo_sets.append(PhotoSet(samples, references=require_photos(dataset.references / name)[:others]))
        elif name == UNGROUPED:
            photo_sets += _split(samples, 1)
        elif others is None:
            photo_sets.append(PhotoSet(samples))
        else:
            chosen = _shuffled(samples)[: _ICOSEG_SUBSET if paper and dataset.is_icoseg else None]
            photo_sets += _split(chosen, others + 1)
    return photo_sets


def _shuffled(samples: Sequence[Sample]) -> list[Sample]:
    """By a digest of the name, which no library's version can change."""
    return sorted(samples, key=lambda sample: hashlib.sha256(os.fsencode(sample.stem)).digest())


def _split(samples: Sequence[Sample], size: int) -> Iterator[PhotoSet]:
    for start in range(0, len(samples), size):
        part = samples[start : start + size]
        yield PhotoSet(part, samples[: min(start, size - len(part))])
