"""What the group's head learns from, and is validated on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.datasets import Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.types import Array
from cafcn_training import runs
from cafcn_training.batch import Batch
from cafcn_training.data.batches import make_batch
from cafcn_training.data.gist import GistGrouping, describe_scenes
from cafcn_training.data.grouping import (
    ClutterGrouping,
    FolderGrouping,
    Grouping,
    LookalikeGrouping,
    MixedGrouping,
    SceneGrouping,
    describe,
    largest_classes,
)
from cafcn_training.data.store import Store
from cafcn_training.models import Network
from cafcn_training.models.cafcn import Cafcn
from cafcn_training.precision import mixed
from cafcn_training.recipe import Batches, EdgeSpec, Recipe
from cafcn_training.train.replay import compile_if
from cafcn_training.train.teacher import Teacher
from cafcn_training.train.trunk_cache import TrunkCache

_CALIBRATION_GROUPS = 8
_GROUPS_AT_ONCE = 8
_VIEWS_OF_A_PHOTO = 4
_MOST_PICTURES = {"cuda": 4096, "cpu": 512}


class GroupLessons:
    def __init__(
        self, network: Network, teacher: Network | None, samples: Sequence[Sample], recipe: Recipe, run: Path
    ) -> None:
        self.network, self.teacher, self.spec = network, teacher, recipe.batches
        imitates = recipe.trains == "all" and isinstance(recipe.network, EdgeSpec)
        advised = imitates or self.spec.clutter > 0
        self._adviser = Teacher(network, teacher, imitates, recipe.compiled) if teacher and advised else None
        self._loss = compile_if(recipe.compiled, network.loss)
        self.store = Store(samples, network.input_size, next(network.parameters()).device, run)
        parts = [part for part in self.store.split(self.spec.held_out) if len(part)]
        self.training, *self._validation = self._groupings(parts)
        self._sizes = [len(part) for part in parts]
        self.epochs_a_step = self.spec.groups * self.spec.group_size / self._sizes[0]
        frozen = recipe.trains == "head" or (isinstance(network, Cafcn) and not recipe.optimiser.backbone_rate)
        if self.spec.cached and not frozen:
            raise InputError('cached = true needs trains = "head", or for the kind "cafcn", backbone_rate = 0')
        self._cache = TrunkCache(lambda pixels: network.trunk(network.normalise(pixels))) if self.spec.cached else None

    def calibration_pictures(self) -> Tensor:
        return self.calibration_batch().pixels.cpu().unflatten(0, (-1, 8))

    def calibration_batch(self) -> Batch:
        spec = msgspec.structs.replace(self.spec, groups=_CALIBRATION_GROUPS, group_size=8)
        return make_batch(np.random.default_rng(0), self.store, self.training, spec)

    def draw(self, seeds: Sequence[Sequence[int]]) -> Iterator[Batch]:
        for seed in seeds:
            yield make_batch(np.random.default_rng(seed), self.store, self.training, self.spec)

    def loss(self, batch: Batch) -> Tensor:
        if self._cache:
            batch = replace(batch, trunk=self._cache.features(batch))
        # Without the photos' numbers, since each new value would be compiled anew.
        batch = replace(batch, unchanged=())
        return self._loss(self._adviser.advised(batch) if self._adviser else batch)

    def validate(self, steps: int) -> dict[str, float]:
        """A short run gets a short validation, of no more pictures than it has trained on."""
        if not self._validation:
            return {}
        most = min(max(steps * self.spec.groups * self.spec.group_size, 1), self._sizes[1] * _VIEWS_OF_A_PHOTO)
        return _validate(self.network, self.store, self._validation[0], self.spec, most)

    def _groupings(self, parts: list[Array]) -> list[Grouping]:
        store, spec = self.store, self.spec
        cluttered = store.has_instances & (store.groups >= 0) & (spec.clutter > 0)
        make_plain = self._plain_grouping(np.flatnonzero(~cluttered))
        groupings: list[Grouping] = []
        for part in parts:
            classes, rest = part[cluttered[part]], part[~cluttered[part]]
            shares: dict[Grouping, float] = {}
            if len(rest):
                shares[make_plain(rest)] = max(0, 1 - spec.clutter - spec.scenes)
            if len(classes):
                shares[ClutterGrouping(store, classes)] = spec.clutter
            if len(classes) and spec.scenes and self._adviser and part is parts[0]:
                largest = largest_classes(store, classes)
                shares[SceneGrouping(store, largest, describe(store, self._describer(), largest))] = spec.scenes
            groupings.append(MixedGrouping(shares) if len(shares) > 1 else next(iter(shares)))
        return groupings

    def _plain_grouping(self, indices: Array) -> Callable[[Array], Grouping]:
        store, spec = self.store, self.spec
        if spec.grouping == "gist":
            return partial(GistGrouping, store, descriptors=describe_scenes(store))
        if spec.grouping == "folder" or not len(indices):
            return partial(FolderGrouping, store)
        return partial(LookalikeGrouping, store, descriptors=describe(store, self._describer(), indices))

    def _describer(self) -> Network:
        """A trained backbone would describe the photos differently after a resume."""
        if self.spec.described_by:
            return runs.load_network(self.spec.described_by)[0].to(self.store.device)
        if not self.teacher and not self.network.downloads:
            raise InputError('grouping = "lookalike" needs a teacher, described_by, or a network with a frozen DINOv2')
        return self.teacher or self.network


@torch.no_grad()
def _validate(network: Network, store: Store, grouping: Grouping, spec: Batches, most: int) -> dict[str, float]:
    """Also calibrates presence, since these are the only pictures that the network has not learnt from."""
    spec = msgspec.structs.replace(spec, groups=max(1, min(_GROUPS_AT_ONCE, most // spec.group_size)))
    pictures = min(_MOST_PICTURES[store.device.type], most)
    rng, rows = np.random.default_rng(0), []
    for _ in range(0, pictures, spec.groups * spec.group_size):
        batch = make_batch(rng, store, grouping, spec)
        with mixed(store.device):
            decoded = network.predict(batch)
        mask = F.interpolate(decoded.logits.float(), batch.common.shape[2:], mode="bilinear") > 0
        truth = batch.common > 0.5
        iou = (mask & truth).sum((1, 2, 3)) / (mask | truth).sum((1, 2, 3)).clamp_min(1)
        distracted = (batch.salient - batch.common).mean((1, 2, 3)) > 0.005
        rows.append((iou, distracted, batch.present, decoded.presence.float()))
    iou, distracted, present, presence = (torch.cat(column) for column in zip(*rows, strict=True))
    scores = {"iou": iou[present & ~distracted], "iou_among_distractors": iou[present & distracted]}
    if network.judges_presence and present.any() and not present.all():
        scores |= {"absent_rejected": presence[~present] < 0, "present_rejected": presence[present] < 0}
        network.calibrate_presence(presence, present)
    return {name: round(values.float().mean().item(), 4) for name, values in scores.items() if len(values)}
