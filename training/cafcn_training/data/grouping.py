"""Chooses the photos of a training group, and the strangers that are mixed into it."""

from dataclasses import dataclass

import numpy as np
import torch

from cafcn_deploy.types import Array
from cafcn_training.data.store import Store
from cafcn_training.models import Network

_NEIGHBOURS = 24
_CANDIDATES = 16
_HARD_SHARE = 0.35


@dataclass(frozen=True)
class DrawnGroup:
    members: Array
    strangers: Array
    """Photos of other objects, one for each member; -1 where the data has none."""


class FolderGrouping:
    """Trusts the folders. An ungrouped photo makes a group of views of itself."""

    def __init__(self, store: Store, indices: Array) -> None:
        self.indices = indices
        self.groups = store.groups[indices]

    def draw(self, rng: np.random.Generator, size: int) -> DrawnGroup:
        anchor = int(rng.integers(len(self.indices)))
        members = self.members(rng, anchor, size)
        strangers = self.strangers(rng, anchor, members)
        return DrawnGroup(self.indices[members], np.where(strangers < 0, -1, self.indices[strangers]))

    def members(self, rng: np.random.Generator, anchor: int, size: int) -> Array:
        return np.resize(rng.permutation(self.folder_of(anchor)), size)

    def strangers(self, rng: np.random.Generator, anchor: int, members: Array) -> Array:
        outside = np.ones(len(self.indices), bool)
        outside[self.folder_of(anchor)] = outside[members] = False
        pool = np.flatnonzero(outside)
        return rng.choice(pool, len(members)) if len(pool) else np.full(len(members), -1)

    def folder_of(self, anchor: int) -> Array:
        group = self.groups[anchor]
        return np.flatnonzero(self.groups == group) if group >= 0 else np.array([anchor])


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


@torch.no_grad()
def describe(store: Store, network: Network) -> Array:
    """A unit vector for each photo's object, with what all objects share taken out."""
    parts = []
    for start in range(0, len(store), 64):
        photos = store.take(np.arange(start, min(start + 64, len(store))))
        with torch.autocast(store.device.type, enabled=store.device.type == "cuda"):
            parts.append(network.describe((photos[:, :3] * 255).permute(0, 2, 3, 1), photos[:, 3:]))
    vectors = torch.cat(parts).float()
    return torch.nn.functional.normalize(vectors - vectors.mean(0)).cpu().numpy()
