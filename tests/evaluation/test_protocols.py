from pathlib import Path

import pytest

from cafcn_deploy.datasets import UNGROUPED, Dataset, Sample
from cafcn_deploy.evaluation.protocols import plan


def samples(**sizes):
    return [Sample(name, str(n), Path(name, str(n)), list) for name, size in sizes.items() for n in range(size)]


@pytest.mark.parametrize(("options", "others"), [({"paper": True}, 1), ({"references": 3}, 3), ({"references": 0}, 0)])
def test_each_photo_is_scored_once_against_that_many_others(options, others):
    dataset = Dataset(samples(cats=9, dogs=4))
    sittings = plan(dataset, **options)
    assert sorted(one.photo for sitting in sittings for one in sitting.scored) == [one.photo for one in dataset.samples]
    for sitting in sittings:
        together = {*sitting.scored, *sitting.fillers}
        assert len(together) == others + 1
        assert len({sample.group for sample in together}) == 1


def test_the_paper_takes_the_same_five_of_each_icoseg_group_in_any_order():
    photos = samples(cats=12)
    forward, backward = (plan(Dataset(order, is_icoseg=True), paper=True) for order in (photos, photos[::-1]))
    assert forward == backward
    assert [len(sitting.scored) for sitting in forward] == [5]


def test_a_small_group_stays_whole_and_unrelated_photos_go_alone():
    sittings = plan(Dataset(samples(cats=2, **{UNGROUPED: 2})), references=5)
    assert [(len(sitting.scored), len(sitting.fillers)) for sitting in sittings] == [(2, 0), (1, 0), (1, 0)]


def test_a_dataset_with_references_uses_the_first_ones(cups):
    (sitting,) = plan(Dataset(samples(cups=3), references=cups.parent), references=2)
    assert list(sitting.references) == sorted(cups.iterdir())[:2]
