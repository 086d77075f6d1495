"""Chooses the photos of a training group, and the strangers that are mixed into it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch

from cafcn_deploy.types import Array
from cafcn_training.data.store import Store
from cafcn_training.models import Network
from cafcn_training.precision import mixed

_NEIGHBOURS = 24
_CANDIDATES = 16
_HARD_SHARE = 0.35
_VISIBLE_AREA = 0.008  # of the picture: two of the network's cells


@dataclass(frozen=True)
class DrawnGroup:
    members: Array
    strangers: Array
    """Photos of other objects, one for each member; -1 where the data has none."""
    cluttered: bool = False
    """Its photos bring their own distractors."""
    unlabelled: bool = False
    """A teacher says what they share."""


class Grouping(Protocol):
    def draw(self, rng: np.random.Generator, size: int) -> DrawnGroup: ...


class MixedGrouping:
    def __init__(self, shares: Mapping[Grouping, float]) -> None:
        self.groupings, self.shares = list(shares), np.array(list(shares.values())) + 1e-9

    def draw(self, rng: np.random.Generator, size: int) -> DrawnGroup:
        return self.groupings[rng.choice(len(self.shares), p=self.shares / self.shares.sum())].draw(rng, size)


class FolderGrouping:
    """Trusts the folders. An ungrouped photo makes a group of views of itself."""

    def __init__(self, store: Store, indices: Array) -> None:
        self.indices = indices
        self.groups, self.photos = store.groups[indices], store.photos[indices]

    def draw(self, rng: np.random.Generator, size: int) -> DrawnGroup:
        return self.around(rng, int(rng.integers(len(self.indices))), size)

    def around(self, rng: np.random.Generator, anchor: int, size: int) -> DrawnGroup:
        members = self.members(rng, anchor, size)
        strangers = self.strangers(rng, anchor, members)
        return DrawnGroup(self.indices[members], np.where(strangers < 0, -1, self.indices[strangers]))

    def members(self, rng: np.random.Generator, anchor: int, size: int) -> Array:
        return np.resize(rng.permutation(self.folder_of(anchor)), size)

    def strangers(self, rng: np.random.Generator, anchor: int, members: Array) -> Array:
        # A photo that is filed under another class may hold this one too.
        pool = np.flatnonzero(~np.isin(self.photos, self.photos[np.append(self.folder_of(anchor), members)]))
        return rng.choice(pool, len(members)) if len(pool) else np.full(len(members), -1)

    def folder_of(self, anchor: int) -> Array:
        group = self.groups[anchor]
        return np.flatnonzero(self.groups == group) if group >= 0 else np.array([anchor])


class ClutterGrouping(FolderGrouping):
    """Draws the classes of photos with instances.

    A common class comes up little more often than a rare one, and specks come up seldom.
    """

    def __init__(self, store: Store, indices: Array) -> None:
        super().__init__(store, indices)
        self.chances = np.minimum(store.areas[indices] / _VISIBLE_AREA, 1) ** 2 + 1e-6
        anchors = self.chances / np.bincount(self.groups, self.chances)[self.groups] ** 0.7
        self.anchors = anchors / anchors.sum()

    def draw(self, rng: np.random.Generator, size: int) -> DrawnGroup:
        return replace(self.around(rng, int(rng.choice(len(self.indices), p=self.anchors)), size), cluttered=True)

    def members(self, rng: np.random.Generator, anchor: int, size: int) -> Array:
        pool = self.folder_of(anchor)
        chances = self.chances[pool] / self.chances[pool].sum()
        return np.resize(rng.choice(pool, min(size, len(pool)), replace=False, p=chances), size)


class LookalikeGrouping(FolderGrouping):
    """For folders whose masks do not always mark their class, as where "baseball" marks the player.

    Members are the anchor's folder-mates that look most like it, its nearest neighbours anywhere, or views of
    itself. Strangers are photos that look unlike every member.
    """

    def __init__(self, store: Store, indices: Array, descriptors: Array) -> None:
        super().__init__(store, indices)
        self.descriptors = descriptors[indices]
        sample = self.descriptors[:: max(1, len(indices) // 1000)]
        self.unlike, self.alike = np.quantile(sample @ sample.T, [0.90, 0.97])

    def members(self, rng: np.random.Generator, anchor: int, size: int) -> Array:
        kind = rng.random()
        if kind < 0.12:
            return np.full(size, anchor)
        if kind < 0.7 and self.groups[anchor] >= 0:
            pool = self.folder_of(anchor)
            pool = pool[self.descriptors[pool] @ self.descriptors[anchor] >= self.alike]
        else:
            likeness = self.descriptors @ self.descriptors[anchor]
            count = min(int(rng.integers(3, _NEIGHBOURS)), len(likeness))
            pool = np.argpartition(-likeness, count - 1)[:count]
            pool = pool[likeness[pool] >= self.alike]
        return np.resize(rng.permutation(np.union1d(pool, [anchor])), size)

    def strangers(self, rng: np.random.Generator, anchor: int, members: Array) -> Array:
        candidates = super().strangers(rng, anchor, np.tile(members, _CANDIDATES)).reshape(_CANDIDATES, -1)
        centre = self.descriptors[members].mean(0)
        likeness = self.descriptors[candidates] @ centre
        # The more alike a group's members are, the more a stranger may resemble them.
        limit = max(self.unlike, 0.5 * centre @ centre)
        hard = rng.random(len(members)) < _HARD_SHARE
        rank = np.where(likeness > limit, 2 + likeness, -likeness * hard)
        return np.asarray(candidates[rank.argmin(0), np.arange(len(members))])


class SceneGrouping(LookalikeGrouping):
    """Cluttered photos of one scene, or of scenes whose largest things look alike.

    They share far more than one class, so their labels do not say what is meant.
    """

    def draw(self, rng: np.random.Generator, size: int) -> DrawnGroup:
        return replace(super().draw(rng, size), cluttered=True, unlabelled=True)

    def members(self, rng: np.random.Generator, anchor: int, size: int) -> Array:
        nearest = np.argsort(-self.descriptors @ self.descriptors[anchor])
        return np.resize(rng.permutation(nearest[: rng.choice([1, 1, 2, 3, 5, 8])]), size)


def largest_classes(store: Store, indices: Array) -> Array:
    """Of each photo among those, the sample whose mask is the largest."""
    by_area = indices[np.argsort(-store.areas[indices], kind="stable")]
    return by_area[np.unique(store.photos[by_area], return_index=True)[1]]


@torch.no_grad()
def describe(store: Store, network: Network, indices: Array) -> Array:
    """A unit vector for the object in each of those photos, with what all objects share taken out."""
    parts = []
    for start in range(0, len(indices), 64):
        photos = store.take(indices[start : start + 64])
        with mixed(store.device):
            parts.append(network.describe((photos[:, :3] * 255).permute(0, 2, 3, 1), photos[:, 3:4]))
    vectors = torch.cat(parts).float()
    described = np.zeros((len(store), vectors.shape[1]), np.float32)
    described[indices] = torch.nn.functional.normalize(vectors - vectors.mean(0)).cpu().numpy()
    return described
