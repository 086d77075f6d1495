"""Every separate object in the training data, and which others are like it or unlike it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np

from cafcn_deploy.datasets import UNGROUPED, Sample
from cafcn_deploy.inputs.photos import read_full
from cafcn_deploy.types import Array, Pixels

_LONGEST_SIDE = 800
_FEWEST_PIXELS = 150
_MATE_CANDIDATES, _STRANGER_CANDIDATES = 32, 384


@dataclass(frozen=True)
class Entry:
    """An object that is not read yet."""

    sample: Sample
    read_mask: Callable[[], Array]


@dataclass(frozen=True)
class Cutout:
    """An object in its photo."""

    pixels: Pixels
    mask: Pixels
    """0 to 255."""
    kin: Pixels
    """The same, for every object of its kind in the photo."""
    box: Array
    """Its centre, then its width and height."""

    @property
    def rim(self) -> Array:
        return np.asarray(cv2.morphologyEx(self.mask, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)))


def list_objects(samples: Sequence[Sample]) -> list[Entry]:
    entries = []
    for sample in samples:
        readers = [one.read_mask for one in sample.instances if one.read_mask] or [sample.read_mask]
        entries += [Entry(sample, reader) for reader in readers]
    return entries


@lru_cache(64)
def read_photo(path: Path) -> Pixels:
    pixels = read_full(path)
    scale = _LONGEST_SIDE / max(pixels.shape)
    return pixels if scale >= 1 else np.asarray(cv2.resize(pixels, None, None, scale, scale, cv2.INTER_AREA), np.uint8)


def read_cutout(entry: Entry, with_kin: bool = False) -> Cutout:
    pixels = read_photo(entry.sample.photo)

    def fitted(mask: Array) -> Pixels:
        levels = np.ascontiguousarray(mask).view(np.uint8) * np.uint8(255)
        return np.asarray(cv2.resize(levels, pixels.shape[1::-1], interpolation=cv2.INTER_AREA), np.uint8)

    mask = fitted(entry.read_mask())
    kin = fitted(entry.sample.read_mask()) if with_kin and len(entry.sample.instances) > 1 else mask
    x, y, width, height = cv2.boundingRect(mask)
    return Cutout(pixels, mask, kin, np.array([x + width / 2, y + height / 2, max(width, 2), max(height, 2)]))


class Objects:
    """Draws objects from part of the data. `vectors` describe each entry's look, and `areas` count its pixels."""

    def __init__(self, entries: Sequence[Entry], vectors: Array, areas: Array, used: Array) -> None:
        large_enough = used & (areas >= _FEWEST_PIXELS)
        chosen = np.flatnonzero(large_enough if large_enough.any() else used)
        self.entries = [entries[index] for index in chosen]
        centred = vectors[chosen] - vectors.mean(0)
        self.vectors = centred / (np.linalg.norm(centred, axis=1, keepdims=True) + 1e-6)
        members, self._in_photo = defaultdict(list), defaultdict(list)
        for index, entry in enumerate(self.entries):
            members[entry.sample.group].append(index)
            self._in_photo[entry.sample.photo].append(index)
        self._members = {group: np.array(indices) for group, indices in members.items()}
        self._groups_in = defaultdict(set)
        for entry in entries:
            self._groups_in[entry.sample.photo].add(entry.sample.group)
        # A common class, such as people, comes up more often than a rare one, but far less than in the data.
        counts = np.array([len(members[entry.sample.group]) for entry in self.entries])
        counts[[entry.sample.group == UNGROUPED for entry in self.entries]] = 1
        chances = np.minimum(1, 150 / counts) ** 0.6 * np.minimum(1, areas[chosen] / 2500 + 1e-3)
        self._cumulative = np.cumsum(chances) / chances.sum()
        self._is_large = areas[chosen] >= min(900, np.median(areas[chosen]))
        sample = self.vectors[:: max(1, len(chosen) // 1000)]
        self._unlike, self._alike = np.quantile(sample @ sample.T, [0.88, 0.96])

    def draw(self, rng: np.random.Generator, count: int = 1) -> Array:
        return np.searchsorted(self._cumulative, rng.random(count)).clip(max=len(self.entries) - 1)

    def mates(self, rng: np.random.Generator, anchor: int, count: int) -> list[int]:
        """Up to `count` objects of the anchor's group, from other photos and from among those more like it."""
        sample = self.entries[anchor].sample
        if sample.group == UNGROUPED:
            return []
        pool = rng.permutation(self._members[sample.group])[: 2 * _MATE_CANDIDATES]
        pool = pool[self._is_large[pool] & ~np.isin(pool, self._in_photo[sample.photo])][:_MATE_CANDIDATES]
        likeness = self.vectors[pool] @ self.vectors[anchor]
        # A folder's masks do not always mark its class, as where "baseball" marks the player. Instances do.
        nearest = [pool[i] for i in np.argsort(-likeness) if sample.instances or likeness[i] >= self._alike]
        return list(map(int, rng.permutation(nearest[: 2 * count + 2])[:count]))

    def neighbours(self, anchor: int) -> list[int]:
        """The other objects in the anchor's photo."""
        return [index for index in self._in_photo[self.entries[anchor].sample.photo] if index != anchor]

    def lookalikes(self, rng: np.random.Generator, anchor: int, count: int) -> list[int]:
        """Objects of any group that are much like the anchor."""
        pool = np.setdiff1d(self.draw(rng, _STRANGER_CANDIDATES), self._in_photo[self.entries[anchor].sample.photo])
        return list(map(int, pool[np.argsort(-self.vectors[pool] @ self.vectors[anchor])[:count]]))

    def strangers(self, rng: np.random.Generator, members: Sequence[int], closest: float, count: int) -> list[int]:
        """Objects of other groups, half of them as like the members as `closest` allows."""
        anchor = self.entries[members[0]].sample
        centre = self.vectors[list(members)].mean(0)
        pool = self.draw(rng, _STRANGER_CANDIDATES)
        likeness = self.vectors[pool] @ centre
        allowed = likeness <= max(self._unlike * np.linalg.norm(centre), closest * centre @ centre)
        kept = [
            (int(index), value)
            for index, value in zip(pool[allowed], likeness[allowed], strict=True)
            if (photo := self.entries[index].sample.photo) != anchor.photo
            and (anchor.group == UNGROUPED or anchor.group not in self._groups_in[photo])
        ]
        near = sorted(kept, key=lambda pair: -pair[1])
        return [index for index, _ in near[: count - count // 2] + kept[: count // 2]]

    def tightness(self, members: Sequence[int]) -> float:
        """From about 0.3 for a loose class to 1 for one photo."""
        centre = self.vectors[list(members)].mean(0)
        return float(centre @ centre)
