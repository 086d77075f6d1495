"""Where the masks to be scored come from: a model, or a folder of predictions."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from cafcn_deploy.datasets import Dataset, Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.evaluation.scores import Scored, score
from cafcn_deploy.groups import Group
from cafcn_deploy.images import read_full
from cafcn_deploy.predictor import Predictor
from cafcn_deploy.results import Failure, Result


def score_model(dataset: Dataset, predictor: Predictor) -> Iterator[Scored]:
    by_group = {name: list(samples) for name, samples in groupby(dataset.samples, lambda sample: sample.group)}

    def groups() -> Iterator[Group]:
        for name, samples in by_group.items():
            bank = predictor.encode_references(dataset.references / name) if dataset.references else None
            yield Group(name, [sample.photo for sample in samples], bank)

    def finish(group: Group, index: int, outcome: Result | Failure) -> Scored:
        if isinstance(outcome, Failure):
            raise outcome.error
        return score(by_group[group.name][index], outcome.mask)

    return predictor.map_groups(groups(), finish)


def score_folder(dataset: Dataset, folder: Path) -> Iterator[Scored]:
    def path_of(sample: Sample) -> Path:
        return folder / sample.group / f"{sample.stem}.png"

    if missing := [path for sample in dataset.samples if not (path := path_of(sample)).is_file()]:
        raise InputError(f"{missing[0]}: missing ({len(missing)} of {len(dataset.samples)} predictions are)")
    return (score(sample, read_full(path_of(sample))[..., 0]) for sample in dataset.samples)
