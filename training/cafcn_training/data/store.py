"""Every training photo with its mask, decoded once."""

import tempfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from cafcn_deploy.datasets import UNGROUPED, Sample
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.photos import read_picture, shrink
from cafcn_deploy.types import Array

_ENOUGH_GROUPS = 25


def held_out(samples: Sequence[Sample], share: float) -> Array:
    """Marks the samples kept for validation: whole groups, or photos where groups are few."""
    by_group = len({sample.group for sample in samples} - {UNGROUPED}) >= _ENOUGH_GROUPS
    keys = [s.group if by_group and s.group != UNGROUPED else f"{s.group}/{s.stem}" for s in samples]
    # By name and not by seed, so that a teacher has seen nothing that its pupil is judged on.
    held = np.array([zlib.crc32(key.encode(errors="replace")) / 2**32 < share for key in keys])
    return held & ~held.all()


class Store:
    def __init__(self, samples: Sequence[Sample], side: int, device: torch.device, scratch: Path) -> None:
        self.device = device
        names = sorted({sample.group for sample in samples} - {UNGROUPED})
        number = {name: index for index, name in enumerate(names)}
        self.groups = np.array([number.get(sample.group, -1) for sample in samples])
        """Each photo's group number, or -1 for one that is in none."""
        self.boxes = np.zeros((len(samples), 4), np.float32)
        """Each object's centre and half-size, where the picture spans -1..1."""
        self.areas = np.zeros(len(samples))
        """The share of each picture that its mask covers."""
        self.photos = np.unique([str(sample.photo) for sample in samples], return_inverse=True)[1]
        """Each one's photo number. A photo of several classes is stored once for each."""
        self.has_instances = np.array([bool(sample.instances) for sample in samples])
        self._samples = samples
        # On disk, so that a dataset may be larger than memory.
        with tempfile.TemporaryFile(dir=scratch) as file:
            self._array = np.memmap(file, np.uint8, "w+", shape=(len(samples), side, side, 5))
        by_photo = np.split(self.photos.argsort(kind="stable"), np.bincount(self.photos).cumsum()[:-1])
        with ThreadPoolExecutor() as pool:
            list(pool.map(self._read, by_photo))
        self._pixels = torch.from_numpy(self._array)
        if device.type == "cuda" and self._array.nbytes < torch.cuda.mem_get_info(device)[0] / 4:
            self._pixels = self._pixels.to(device)

    def __len__(self) -> int:
        return len(self.groups)

    def take(self, indices: Array) -> Tensor:
        """[N, 5, side, side] in 0..1: RGB, the mask, and the mask of all that is labelled in the photo."""
        chosen = self._pixels[torch.from_numpy(indices).to(self._pixels.device, non_blocking=True)]
        return chosen.to(self.device).permute(0, 3, 1, 2) / 255

    def split(self, share: float) -> tuple[Array, Array]:
        """Training and validation indices."""
        held = held_out(self._samples, share)
        return np.flatnonzero(~held), np.flatnonzero(held)

    def _read(self, indices: Array) -> None:
        """The samples of one photo."""
        photo, side = self._samples[indices[0]].photo, self._array.shape[1]
        picture, masks = read_picture(photo, side), []
        for index in indices:
            mask = self._samples[index].read_mask()
            if mask.shape[::-1] != picture.size:
                raise InputError(f"{photo}: the photo is {picture.size} but its mask is {mask.shape[::-1]}")
            masks.append(shrink(mask.astype(np.uint8) * np.uint8(255), side))
        everything = np.maximum.reduce(masks)
        for index, small in zip(indices, masks, strict=True):
            self._array[index] = np.dstack([picture.pixels, small, everything])
            spans = [np.flatnonzero(small.any(axis)) if small.any() else np.arange(side) for axis in (0, 1)]
            low, high = np.array([(span[0], span[-1] + 1) for span in spans]).T * 2 / side - 1
            self.boxes[index] = np.concatenate([(low + high) / 2, (high - low) / 2])
            self.areas[index] = small.mean() / 255
