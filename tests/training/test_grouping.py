"""The regrouping and the teacher that the shipped models learnt with."""

from types import SimpleNamespace

import numpy as np
import torch

from cafcn_deploy.datasets import open_dataset
from cafcn_training import runs
from cafcn_training.data.batches import make_batch
from cafcn_training.data.grouping import FolderGrouping, LookalikeGrouping
from cafcn_training.data.store import Store
from cafcn_training.recipe import Batches
from cafcn_training.train.loop import join_datasets
from cafcn_training.train.teacher import Teacher


def test_lookalike_groups_hold_one_kind_although_their_folders_hold_two():
    rng = np.random.default_rng(0)
    kinds = np.arange(600) // 10
    vectors = rng.normal(size=(60, 64))[kinds] + rng.normal(0, 0.2, (600, 64))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    grouping = LookalikeGrouping(SimpleNamespace(groups=kinds // 2, photos=np.arange(600)), np.arange(600), vectors)
    drawn = [grouping.draw(rng, 6) for _ in range(200)]
    assert np.mean([len(set(kinds[one.members])) == 1 for one in drawn]) > 0.6
    assert np.mean([np.isin(kinds[one.strangers], kinds[one.members]).mean() for one in drawn]) < 0.02


def test_the_teacher_teaches_and_is_not_taught(dataset, tmp_path):
    pupil, teacher = (runs.load_network(name)[0] for name in ("edge", "large"))
    store = Store(open_dataset(dataset).samples, 256, torch.device("cpu"), tmp_path)
    batch = make_batch(np.random.default_rng(0), store, FolderGrouping(store, np.arange(18)), Batches(1, 2))
    alone = pupil.loss(batch)
    alone.backward()
    assert pupil.imitate.weight.grad is None
    taught = pupil.loss(Teacher(pupil, teacher, imitated=True).advised(batch))
    taught.backward()
    assert taught > alone
    assert pupil.imitate.weight.grad.any()
    assert all(parameter.grad is None for parameter in teacher.parameters())


def test_groups_of_one_name_in_two_datasets_stay_apart(dataset):
    samples = open_dataset(dataset).samples
    assert len({sample.group for sample in join_datasets([samples, samples])}) == 6
