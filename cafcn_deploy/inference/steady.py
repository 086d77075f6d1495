"""Keeps one source's masks and `present` from flickering, without lagging behind what moves."""

import math

import cv2
import numpy as np

from cafcn_deploy.inference.banks import is_whole_scene
from cafcn_deploy.inference.model import Bank, from_log_odds, log_odds
from cafcn_deploy.results import Result
from cafcn_deploy.types import Array, Pixels

LENIENT_PRIOR = 0.999
"""Frames are decoded with this prior, so that a doubtful one keeps its mask until earlier frames have had a say."""

_CELLS = 32  # motion is judged on this grid, which averages sensor noise away
_NOISE, _MOTION, _JUMP = 3.0, 12.0, 40.0  # a cell's change in grey levels
_MOVING_SHARE, _CUT_SHARE = 0.01, 0.25  # of the cells
_KEEP_STILL, _KEEP_MOVING = 0.9, 0.3  # the past's weight
_MOST_EVIDENCE = 4.0  # in log odds; bounds how long the past can outvote the present
_STICKINESS = 0.5  # log odds in favour of the last verdict
_LOOSE_AGREEMENT, _STRICTNESS, _MOST_STRICTNESS = 3.0, 0.6, 3.0  # chosen on videos of held-out DUTS groups


class Steadier:
    """`own_group` says that the frames are compared with this source's earlier ones, and with nothing else."""

    def __init__(self, judges_presence: bool, own_group: bool = False) -> None:
        self._judges_presence, self._own_group = judges_presence, own_group
        self._cells: Array | None = None
        self._mask: Array | None = None
        self._evidence, self._leaning = 0.0, 0.0

    def __call__(self, result: Result, pixels: Pixels, prior: float) -> tuple[float, Pixels]:
        """The score and the small mask. `result` was decoded from `pixels` with `LENIENT_PRIOR`."""
        keep, stillness = self._compare(pixels)
        empty = self._own_group and is_whole_scene(result.small_mask)
        mask = result.small_mask.astype(np.float32) * (not empty)
        if self._mask is not None and keep:
            mask += cv2.resize(keep * stillness, mask.shape[::-1]) * (self._mask - mask)
        self._mask = mask
        small = np.asarray(cv2.convertScaleAbs(mask), np.uint8)
        if not self._judges_presence:
            return float(small.max()) / 255, small
        evidence = -_MOST_EVIDENCE if empty else log_odds(result.score) - log_odds(LENIENT_PRIOR) + log_odds(prior)
        self._evidence = keep * max(-_MOST_EVIDENCE, min(self._evidence, _MOST_EVIDENCE)) + (1 - keep) * evidence
        verdict = self._evidence + (self._leaning if keep else 0)
        self._leaning = math.copysign(_STICKINESS, verdict)
        return from_log_odds(verdict), small if verdict >= 0 else np.zeros_like(small)

    def _compare(self, pixels: Pixels) -> tuple[float, Array]:
        """The past's weight for the frame as a whole, and for each cell how still it is, from 0 to 1."""
        cells = cv2.resize(pixels, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA).astype(np.float32)
        before, self._cells = self._cells, cells
        change = np.full((_CELLS, _CELLS), 255, np.float32) if before is None else np.abs(cells - before).max(-1)
        nearby = cv2.dilate(change, np.ones((3, 3), np.uint8))
        stillness = np.clip((_MOTION - nearby) / (_MOTION - _NOISE), 0, 1).astype(np.float32)
        if (change > _JUMP).mean() > _CUT_SHARE:
            return 0.0, stillness
        return _KEEP_MOVING if (change > _MOTION).mean() > _MOVING_SHARE else _KEEP_STILL, stillness


def prior_for_frames(bank: Bank) -> float:
    """References that match each other closely show one particular thing, so a frame must match them more closely."""
    strictness = min(max(0.0, _STRICTNESS * (bank.agreement - _LOOSE_AGREEMENT)), _MOST_STRICTNESS)
    return from_log_odds(log_odds(bank.prior) - strictness)
