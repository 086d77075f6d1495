"""Training pictures, rendered once and kept as a frozen trunk's features.

Each is filed under every object that it shows, so it comes up in ever new groups, with another mask in each.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from cafcn_training.data.batches import _as_another_camera, _render
from cafcn_training.data.scenes import Scenes, lay_out
from cafcn_training.precision import mixed

LEAST_AREA = 0.004
CROWDED_WEIGHT = 3  # only a picture with several objects asks the network to compare


class View(NamedTuple):
    features: tuple
    mask: torch.Tensor
    crowded: bool


class KeptScenes:
    def __init__(self, store, network):
        self.store, self.network, self.views, self.pictures = store, network, defaultdict(list), 0

    def add_composites(self, rng, grouping):
        """Some scenes of two different objects, and fewer of one."""
        scenes = lay_out(rng, [grouping.draw(rng, 4) for _ in range(32)], self.store.boxes)
        crowded = scenes.pasted | scenes.panels[:, :2].any(1)
        kept = scenes.reliable & ~scenes.is_member.all(1) & (crowded | (rng.random(len(crowded)) < 0.5))
        scenes, crowded = Scenes(**{name: values[kept] for name, values in vars(scenes).items()}), crowded[kept]
        (colour, back, _), (_, front, _) = (
            _render(replace(scenes, is_member=np.tile(layer, (len(crowded), 1))), self.store) for layer in np.eye(2)
        )
        features = self._features(_as_another_camera(rng, colour, ~scenes.whole, self.store))
        for own, samples, masks, several in zip(
            features, scenes.photos, torch.cat([back, front], 1), crowded, strict=True
        ):
            self._file(own, samples, masks, several)

    def add_photo(self, samples):
        """A photo with a sample for each of its classes, whole and mirrored."""
        layers = self.store.take(samples)
        for shown in (layers, layers.flip(3)):
            self._file(self._features(shown[:1, :3])[0], samples, shown[:, 3], crowded=True)

    def draw(self, rng, grouping, groups, size):
        """The features and the half-size masks of some groups."""
        views = []
        while len(views) < groups * size:
            members = [sample for sample in grouping.draw(rng, size).members if sample in self.views]
            if len(members) == size and (len(set(members)) > 2 or rng.random() < 0.2):
                views += [self._choose(rng, self.views[sample]) for sample in members]
        by_layer = zip(*(view.features for view in views), strict=True)
        trunk = tuple(torch.stack(maps).float().permute(0, 3, 1, 2) for maps in by_layer)
        return trunk, torch.stack([view.mask for view in views]) / 255

    @torch.no_grad()
    def _features(self, colour):
        """A byte a value: 325 kB a picture."""
        self.pictures += len(colour)
        with mixed(self.store.device):
            trunk = self.network.trunk(self.network.normalise(255 * colour.clamp(0, 1).permute(0, 2, 3, 1)))
        small = (maps.permute(0, 2, 3, 1).contiguous().clamp(max=448).to(torch.float8_e4m3fn) for maps in trunk)
        return list(zip(*small, strict=True))

    def _file(self, features, samples, masks, crowded):
        for sample, mask in zip(samples, F.avg_pool2d(masks[:, None], 2), strict=True):
            if mask.mean() > LEAST_AREA:
                self.views[sample].append(View(features, (mask * 255).round().byte(), crowded))

    @staticmethod
    def _choose(rng, views):
        weights = np.array([CROWDED_WEIGHT if view.crowded else 1 for view in views])
        return views[rng.choice(len(views), p=weights / weights.sum())]
