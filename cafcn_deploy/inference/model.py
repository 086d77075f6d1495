"""The three steps that folders, references and streams all share: encode, make a bank, decode."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from cafcn_deploy.backends.base import Backend, pad_bank, reference_weights
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.results import Result
from cafcn_deploy.types import Array, Picture, Pixels

MEMBER_PRIOR = 0.95
"""A photo was put in its group because it shows the object, so it takes strong evidence to call it a stranger."""
SEARCH_PRIOR = 0.5
"""A photo that is searched for the references' object is as likely to lack it."""
_BLANK_RANGE = 8  # grey levels


@dataclass(frozen=True)
class Encoded:
    pictures: Sequence[Picture]
    features: Any


@dataclass(frozen=True)
class Bank:
    tensors: Any
    slots: Sequence[int]
    """Where each summary that it was made from lies."""
    prior: float
    agreement: float = 0
    """Of reference photos: the median log odds at which one is found from the others."""


def log_odds(probability: float) -> float:
    return math.log(max(probability, 1e-12) / max(1 - probability, 1e-12))


def from_log_odds(value: float) -> float:
    return 0.5 + 0.5 * math.tanh(value / 2)


@dataclass(frozen=True)
class Inference:
    backend: Backend
    manifest: Manifest
    threshold: float

    def encode(self, pictures: Sequence[Picture]) -> Encoded:
        """At most `backend.batch_size` pictures."""
        return Encoded(pictures, self.backend.encode(np.stack([picture.pixels for picture in pictures])))

    def summaries(self, encoded: Encoded) -> list[Array]:
        return list(self.backend.summaries(encoded.features))

    def make_bank(self, summaries: Sequence[Array], prior: float) -> Bank:
        # Ordered by content, so that not even rounding depends on the files' order.
        order = sorted(range(len(summaries)), key=lambda index: summaries[index].tobytes())
        tensors = self.backend.make_bank(pad_bank([summaries[index] for index in order], self.manifest))
        return Bank(tensors, np.argsort(order).tolist(), prior)

    def decode(
        self, encoded: Encoded, bank: Bank, names: Sequence[str], members: Sequence[int | None] | None = None
    ) -> list[Result]:
        """`members` gives, for a picture that is in the bank, its index among the bank's summaries."""
        own = [None if member is None else bank.slots[member] for member in members or [None] * len(names)]
        maps = self.backend.decode(
            encoded.features, bank.tensors, reference_weights(len(bank.slots), own, self.manifest)
        )
        results = []
        for name, picture, slot, mask, evidence, attention in zip(names, encoded.pictures, own, *maps, strict=True):
            alone = slot is not None and len(bank.slots) == 1
            small = np.asarray(cv2.convertScaleAbs(mask, alpha=255), np.uint8)
            score = float(mask.max())
            if self.manifest.judges_presence and not alone:
                score = from_log_odds(evidence + log_odds(bank.prior))
                if score < 0.5:
                    small[:] = 0
            if _is_blank(picture.pixels):  # blank pictures match each other perfectly, but hold no object
                score, small[:] = 0.0, 0
            results.append(Result(name, picture.size, score, self.threshold, small, attention))
        return results


def _is_blank(pixels: Pixels) -> bool:
    """One row settles it for almost every picture."""
    parts = pixels[len(pixels) // 2][None], pixels
    return all((part.max(0).max(0) - part.min(0).min(0)).max() <= _BLANK_RANGE for part in parts)
