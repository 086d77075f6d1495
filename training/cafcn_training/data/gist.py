"""CA-FCN's pairing: photos that are near each other by Gist and by a Lab histogram."""

import math

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.types import Array
from cafcn_training.data.grouping import FolderGrouping
from cafcn_training.data.store import Store

_SIDE, _CELLS = 32, 4
_SCALES, _ORIENTATIONS = 3, 8
_LAB_BINS = 8
_PARTNERS = 22  # the paper makes over 200,000 pairs of 9,213 photos
_AT_ONCE = 32


class GistGrouping(FolderGrouping):
    """An anchor with some of its nearest photos. They come from its folder, since a mask marks the folder's object."""

    def __init__(self, store: Store, indices: Array, descriptors: Array) -> None:
        super().__init__(store, indices)
        self.descriptors = descriptors[indices]

    def members(self, rng: np.random.Generator, anchor: int, size: int) -> Array:
        pool = np.flatnonzero(self.groups == self.groups[anchor])
        pool = pool[pool != anchor]
        distances = np.linalg.norm(self.descriptors[pool] - self.descriptors[anchor], axis=1)
        count = max(size - 1, min(_PARTNERS, len(pool) // 2))  # of a small folder, the nearer half
        nearest = pool[np.argsort(distances, kind="stable")[:count]]
        return np.resize(np.append(anchor, rng.permutation(nearest)), size)


def describe_scenes(store: Store) -> Array:
    """Each photo's Gist and Lab histogram side by side, both of unit length."""
    filters, parts = _gabor_filters().to(store.device), []
    for start in range(0, len(store), _AT_ONCE):
        photos = store.take(np.arange(start, min(start + _AT_ONCE, len(store))))
        small = F.adaptive_avg_pool2d(photos, _SIDE)[:, :3]
        parts.append(np.hstack([_gist(small, filters), _lab_histograms(small)]))
    return np.concatenate(parts)


def _gabor_filters() -> Tensor:
    """In the frequency domain: an octave apart, and evenly turned."""
    frequencies = torch.fft.fftfreq(_SIDE)
    radius, angle = frequencies[:, None].hypot(frequencies), frequencies[:, None].atan2(frequencies)
    centres = (0.3 / 2 ** torch.arange(_SCALES)).view(-1, 1, 1, 1)
    turns = (torch.arange(_ORIENTATIONS) * math.pi / _ORIENTATIONS).view(-1, 1, 1)
    off_axis = (angle - turns + math.pi).remainder(2 * math.pi) - math.pi
    return (-3.5 * (radius / centres - 1) ** 2 - 2 * math.pi * off_axis**2).exp().flatten(0, 1)


def _gist(small: Tensor, filters: Tensor) -> Array:
    grey = small.mean(1, keepdim=True)
    energy = torch.fft.ifft2(torch.fft.fft2(grey - grey.mean((2, 3), keepdim=True)) * filters).abs()
    return F.normalize(F.adaptive_avg_pool2d(energy, _CELLS).flatten(1)).cpu().numpy()


def _lab_histograms(small: Tensor) -> Array:
    photos = (small * 255).byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
    labs = (cv2.cvtColor(photo, cv2.COLOR_RGB2LAB) for photo in photos)
    counts = np.stack([cv2.calcHist([lab], [0, 1, 2], None, [_LAB_BINS] * 3, [0, 256] * 3).ravel() for lab in labs])
    return np.asarray(np.sqrt(counts / _SIDE**2))
