from pathlib import Path

import pytest

from cafcn_deploy.datasets import UNGROUPED, Dataset, Sample
from cafcn_deploy.evaluation.protocols import plan


def samples(**sizes):
    return [Sample(name, str(n), Path(name, str(n)), list) for name, size in sizes.items() for n in range(size)]


@pytest.mark.parametrize(("options", "others"), [({"paper": True}, 1), ({"references": 3}, 3), ({"references": 0}, 0)])
def test_each_photo_is_scored_once_against_that_many_others(options, others):
    dataset = Dataset(samples(cats=9, dogs=4))
    photo_sets = plan(dataset, **options)
    assert sorted(one.photo for photo_set in photo_sets for one in photo_set.scored) == [
        one.photo for one in dataset.samples
    ]
    for photo_set in photo_sets:
        together = {*photo_set.scored, *photo_set.fillers}
        assert len(together) == others + 1
        assert len({sample.group for sample in together}) == 1


def test_the_paper_takes_the_same_five_of_each_icoseg_group_in_any_order():
    photos = samples(cats=12)
    forward, backward = (plan(Dataset(order, is_icoseg=True), paper=True) for order in (photos, photos[::-1]))
    assert forward == backward
    assert [len(photo_set.scored) for photo_set in forward] == [5]


def test_a_small_group_stays_whole_and_unrelated_photos_go_alone():
    photo_sets = plan(Dataset(samples(cats=2, **{UNGROUPED: 2})), references=5)
    assert [(len(photo_set.scored), len(photo_set.fillers)) for photo_set in photo_sets] == [(2, 0), (1, 0), (1, 0)]


def test_a_dataset_with_references_uses_the_first_ones(cups):
    (photo_set,) = plan(Dataset(samples(cups=3), references=cups.parent), references=2)
    assert list(photo_set.references) == sorted(cups.iterdir())[:2]
