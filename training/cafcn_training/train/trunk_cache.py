"""Keeps a frozen trunk's features of whole photos, which is most of a step's work for `large` and `cafcn`."""

from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from cafcn_training.batch import Batch
from cafcn_training.models.network import Tensors

_MOST_BYTES = 4 << 30


class TrunkCache:
    def __init__(self, trunk: Callable[[Tensor], Tensors]) -> None:
        self._trunk = trunk
        self._kept: dict[Hashable, Tensors] = {}
        self._bytes = 0

    @torch.no_grad()
    def features(self, batch: Batch) -> Tensors:
        rows = {index: self._kept[key] for index, key in enumerate(batch.unchanged) if key in self._kept}
        missing = [index for index in range(len(batch.pixels)) if index not in rows]
        computed = self._trunk(batch.pixels[missing]) if missing else ()
        for place, index in enumerate(missing):
            rows[index] = tuple(maps[place : place + 1].clone() for maps in computed)
            if batch.unchanged[index] and self._bytes < _MOST_BYTES:
                self._kept[batch.unchanged[index]] = rows[index]
                self._bytes += sum(maps.nbytes for maps in rows[index])
        return tuple(torch.cat(column) for column in zip(*(rows[index] for index in sorted(rows)), strict=True))
