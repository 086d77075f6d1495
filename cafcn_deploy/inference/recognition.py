"""Remembers what a followed thing looks like, and keeps that memory from drifting onto something else.

A mask that has slipped keeps itself in place, through the recent frame and the prior. So every few frames, and
whenever there is doubt, the thing is also sought by its first frame alone.
"""

from dataclasses import replace

import cv2
import numpy as np

from cafcn_deploy.bundle.cells import Memory
from cafcn_deploy.inference.detection import Detection
from cafcn_deploy.inference.matcher import Look, Matcher
from cafcn_deploy.soft_mask import SoftMask, above
from cafcn_deploy.types import Array

_CHECK_EVERY = 4  # frames
_UNDOUBTED = 2.5  # the log odds below which a frame is checked out of turn
_SHRUNK = 0.65  # of its usual area: it may be hidden in part
_SETTLING = 0.06  # how fast the usual area follows the present one
_VOUCHED, _RECOGNISED = -0.5, 0.5  # the first frame's evidence from which it allows a mask, and redraws it
_AGREEING = 0.5  # the IoU of the two masks
_BLEND = 0.35  # the first frame's share in a mask on which they agree


class Recogniser:
    def __init__(self, matcher: Matcher, first: Array, mask: SoftMask) -> None:
        """`first` holds the labelled cells of the frame in which the thing is marked."""
        self._matcher, self._memory = matcher, Memory([first])
        self._recent: Array | None = None
        self._usual_area = _area(mask)
        self._unchecked, self._vouched = 0, True

    def glance(self, look: Look, prior: Array | None = None) -> Detection:
        """Unchecked, and without learning from it."""
        return self._matcher.decode(look, self._matcher.make_bank(self._memory, True, self._recent, prior))

    def find(self, look: Look, odds: float, prior: Array | None = None, was_lost: bool = True) -> Detection:
        """`odds` are the log odds of a match here, before it is seen."""
        found = self.glance(look, prior)
        self._unchecked += 1
        doubted = was_lost or found.log_odds + odds < _UNDOUBTED or not self.is_whole(found.mask)
        if found.log_odds + odds >= 0 and (doubted or self._unchecked >= _CHECK_EVERY):
            found = self._checked(look, found, odds)
        found = replace(found, evidence=found.log_odds + odds)
        if found.log_odds >= 0:
            if self._vouched:
                self._recent = self._matcher.cells(look, found.mask.pixels / np.float32(255))
            self._usual_area += _SETTLING * (_area(found.mask) - self._usual_area)
        return found

    def _checked(self, look: Look, found: Detection, odds: float) -> Detection:
        afresh, mask = self._matcher.decode(look, self._matcher.make_bank(self._memory, True)), found.mask
        evidence = (found.log_odds + afresh.log_odds) / 2
        own, other = above(mask.pixels, 0.5), above(afresh.mask.pixels, 0.5)
        shared, areas = cv2.countNonZero(own & other), (cv2.countNonZero(own), cv2.countNonZero(other))
        agree, is_there = shared > _AGREEING * (sum(areas) - shared), evidence + odds >= 0
        # One that lies apart may be a twin. One that holds the mask, or lies within it, is the thing drawn anew.
        if is_there and afresh.log_odds >= _RECOGNISED and shared > min(areas) / 2:
            share = _BLEND if agree else 1
            pixels = cv2.addWeighted(mask.pixels, 1 - share, afresh.mask.pixels, share, 0)
            mask = replace(mask, pixels=np.asarray(pixels, np.uint8))
            self._recent = self._recent if agree else None
        self._vouched = is_there and agree and afresh.log_odds >= _VOUCHED and self.is_whole(mask)
        self._unchecked = 0
        return replace(found, mask=mask, evidence=evidence)

    def is_whole(self, mask: SoftMask) -> bool:
        return _area(mask) >= _SHRUNK * self._usual_area


def _area(mask: SoftMask) -> float:
    """As a share of the picture."""
    return cv2.mean(mask.pixels)[0] / 255 * mask.window[2] * mask.window[3] / (mask.size[0] * mask.size[1])
