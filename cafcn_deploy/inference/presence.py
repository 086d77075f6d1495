"""Turns detections into results. Whether an object is present is decided here, for photos and frames alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cafcn_deploy.inference.competition import compete, separate
from cafcn_deploy.inference.detection import Detection, from_log_odds
from cafcn_deploy.inference.matcher import Matcher
from cafcn_deploy.inference.quality import estimate_iou
from cafcn_deploy.inference.refine import refine_mask
from cafcn_deploy.inference.second_look import look_again, tidy
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.results import Result
from cafcn_deploy.soft_mask import SoftMask, reproject
from cafcn_deploy.types import Array, Pixels

_ATTENTION_SIZE = (64, 64)


@dataclass(frozen=True)
class Postprocessor:
    """The settings that turn detections into results."""

    threshold: float = 0.5
    min_score: float = 0.5
    refine: bool = False
    matcher: Callable[[], Matcher] | None = None
    """Gives refined masks a second look."""

    def results(self, name: str, photo: LoadedPhoto, detections: Sequence[Detection]) -> list[Result]:
        """A result for each of a photo's detections, in their order."""
        if photo.is_blank:  # blank pictures match each other perfectly, but hold no object
            detections = [replace(one, mask=one.mask.emptied(), evidence=-float("inf")) for one in detections]
        odds = [detection.log_odds for detection in detections]
        masks = [
            detection.mask.emptied() if self._rejects(detection, from_log_odds(own)) else detection.mask
            for detection, own in zip(detections, odds, strict=True)
        ]
        masks, odds = compete([_visible(mask, photo.alpha) for mask in masks], odds, self.threshold)
        qualities = [estimate_iou(mask, own) for mask, own in zip(masks, odds, strict=True)]
        if self.refine:
            masks = [self._refined(mask, photo) for mask in masks]
        masks = separate(masks, odds, self.threshold)
        return [
            Result(name, detection.object, from_log_odds(own), quality, self.threshold, mask, _attention(detection))
            for detection, own, quality, mask in zip(detections, odds, qualities, masks, strict=True)
        ]

    def _refined(self, mask: SoftMask, photo: LoadedPhoto) -> SoftMask:
        return fit_to_edges(look_again(self.matcher(), photo, mask) if self.matcher else mask, photo)

    def _rejects(self, detection: Detection, score: float) -> bool:
        """A model that cannot judge presence keeps a mask that is too faint to count, since the papers score it."""
        too_faint = detection.evidence is None and score <= self.threshold
        return score < self.min_score and not too_faint


def fit_to_edges(mask: SoftMask, photo: LoadedPhoto) -> SoftMask:
    """The mask tidied, and refined against the photo's full-size pixels."""
    if mask.refined or not mask.pixels.any():
        return mask
    return _visible(refine_mask(tidy(mask), photo.layers.visible), photo.layers.alpha)


def _visible(mask: SoftMask, alpha: Pixels | None) -> SoftMask:
    """Nothing is found where a photo is transparent."""
    if alpha is None:
        return mask
    height, width = mask.pixels.shape
    return replace(mask, pixels=np.minimum(mask.pixels, reproject(alpha, mask.frame, mask.window, (width, height))))


def _attention(detection: Detection) -> Array:
    mask = detection.mask
    if mask.window == mask.frame:
        return detection.attention
    return reproject(detection.attention, mask.window, mask.frame, _ATTENTION_SIZE)
