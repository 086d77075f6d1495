"""The model's three raw steps, which groups, references and streams all share: encode, make a bank, decode."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from cafcn_deploy.backends.base import Backend, pad_bank, reference_weights
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.soft_mask import SoftMask
from cafcn_deploy.types import Array, Picture


@dataclass(frozen=True)
class Encoded:
    """A batch of pictures and their features."""

    pictures: Sequence[Picture]
    features: Any


@dataclass(frozen=True)
class Bank:
    """The summaries that a picture is compared with, as the decoder takes them."""

    tensors: Any
    slots: Sequence[int]
    """Where each summary that it was made from lies."""
    prior: float


@dataclass(frozen=True)
class Model:
    """A loaded engine and its manifest. Any thread may call it."""

    backend: Backend
    manifest: Manifest

    def encode(self, pictures: Sequence[Picture]) -> Encoded:
        """At most `backend.batch_size` pictures."""
        return Encoded(pictures, self.backend.encode(np.stack([picture.pixels for picture in pictures])))

    def encode_batches(self, pictures: Sequence[Picture]) -> list[Encoded]:
        """Any number of pictures."""
        size = self.backend.batch_size
        return [self.encode(pictures[start : start + size]) for start in range(0, len(pictures), size)]

    def summaries(self, encoded: Encoded) -> list[Array]:
        return list(self.backend.summaries(encoded.features))

    def make_bank(self, summaries: Sequence[Array], prior: float) -> Bank:
        # Ordered by content, so that not even rounding depends on the files' order.
        order = sorted(range(len(summaries)), key=lambda index: summaries[index].tobytes())
        tensors = self.backend.make_bank(pad_bank([summaries[index] for index in order], self.manifest))
        return Bank(tensors, np.argsort(order).tolist(), prior)

    def decode(self, encoded: Encoded, bank: Bank, members: Sequence[int | None] | None = None) -> list[Detection]:
        """`members` gives, for a picture that is in the bank, its index among the bank's summaries."""
        own = [None if member is None else bank.slots[member] for member in members or [None] * len(encoded.pictures)]
        weights = reference_weights(len(bank.slots), own, self.manifest)
        maps = self.backend.decode(encoded.features, bank.tensors, weights)
        detections = []
        for picture, slot, mask, evidence, attention in zip(encoded.pictures, own, *maps, strict=True):
            alone = slot is not None and len(bank.slots) == 1
            judged = self.manifest.judges_presence and not alone
            soft = SoftMask.whole(np.asarray(cv2.convertScaleAbs(mask, alpha=255), np.uint8), picture.size)
            detections.append(Detection(soft, float(evidence) if judged else None, attention, bank.prior))
        return detections
