"""Judges an engine by what a user gets from it, beside FP32: the masks, the worst of them, and the verdicts."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from cafcn_deploy.backends.base import Backend, pad_bank, reference_weights
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.types import Array, Pixels

MOST_DIFFERENCE = 0.02
MOST_WORST_DIFFERENCE = 0.25
LEAST_IOU = 0.95
MOST_PRESENCE_SHIFT = 0.5
_CERTAIN = 6  # log odds; beyond this, no prior or threshold in use changes a verdict
_CLEAR = 2  # log odds; nearer to zero, FP32 is itself in doubt
_DOUBT = 0.1  # likewise for a pixel, around 0.5


class Predictions(NamedTuple):
    masks: Array
    presence: Array
    """Log odds. All zero for a model that does not judge presence."""


class Agreement(msgspec.Struct, frozen=True):
    """How near an engine's predictions are to FP32's."""

    difference: float
    """The mean absolute difference between the masks."""
    worst_difference: float
    """The same, in the picture where it is largest."""
    iou: float
    """Of all the masks at 0.5, over the pixels that FP32 is not in doubt about."""
    presence_shift: float
    """The mean change of the presence score, in log odds."""
    changed_verdicts: int
    """Pictures that FP32 clearly finds or rejects, and the engine judges the other way."""

    def __str__(self) -> str:
        return f"difference from FP32 {self.difference:.5f} (worst {self.worst_difference:.3f}), IoU {self.iou:.3f}"

    def faults(self) -> list[str]:
        """Why the engine must not be used. Empty if it passes."""
        faults = []
        if self.difference > MOST_DIFFERENCE:
            faults.append(f"its masks differ from FP32's by {self.difference:.4f}, over {MOST_DIFFERENCE}")
        if self.worst_difference > MOST_WORST_DIFFERENCE:
            faults.append(f"its worst mask differs by {self.worst_difference:.3f}, over {MOST_WORST_DIFFERENCE}")
        if self.iou < LEAST_IOU:
            faults.append(f"its IoU with FP32 is {self.iou:.3f}, under {LEAST_IOU}")
        if self.presence_shift > MOST_PRESENCE_SHIFT:
            faults.append(f"its presence scores move by {self.presence_shift:.2f}, over {MOST_PRESENCE_SHIFT}")
        if self.changed_verdicts:
            faults.append(f"it changes {self.changed_verdicts} of FP32's clear verdicts")
        return faults


def predict(backend: Backend, manifest: Manifest, groups: Sequence[Pixels], batch: int = 1) -> Predictions:
    """Each picture against its group, from calls of `batch` pictures."""
    maps = []
    for group in groups:
        pixels = group[: manifest.bank_capacity]
        parts = [slice(start, start + batch) for start in range(0, len(pixels), batch)]
        encoded = [backend.encode(pixels[part]) for part in parts]
        summaries = [row for features in encoded for row in backend.summaries(features)]
        bank = backend.make_bank(pad_bank(summaries, manifest))
        weights = reference_weights(len(pixels), range(len(pixels)), manifest)
        maps += [backend.decode(features, bank, weights[part]) for features, part in zip(encoded, parts, strict=True)]
    presence = np.concatenate([one.presence for one in maps])
    masks = np.concatenate([one.mask for one in maps])
    return Predictions(masks, presence if manifest.judges_presence else np.zeros_like(presence))


def compare(expected: Predictions, found: Predictions) -> Agreement:
    """A value that is not a number counts as wholly wrong."""
    differences = np.nan_to_num(np.abs(found.masks - expected.masks), nan=1, posinf=1).mean((1, 2))
    wanted, given = expected.masks > 0.5, found.masks > 0.5
    sure = np.abs(expected.masks - 0.5) > _DOUBT
    wrong, union = ((wanted != given) & sure).sum(), ((wanted | given) & sure).sum()
    shifts = np.abs(found.presence.clip(-_CERTAIN, _CERTAIN) - expected.presence.clip(-_CERTAIN, _CERTAIN))
    kept = found.presence * expected.presence > 0
    return Agreement(
        difference=float(differences.mean()),
        worst_difference=float(differences.max()),
        iou=float(1 - wrong / max(union, expected.masks[0].size)),  # a few stray pixels are no failure
        presence_shift=float(np.nan_to_num(shifts, nan=2 * _CERTAIN).mean()),
        changed_verdicts=int((~kept & (np.abs(expected.presence) > _CLEAR)).sum()),
    )
