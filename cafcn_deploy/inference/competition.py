"""Gives each region of a picture to one object at most."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from cafcn_deploy.inference.detection import to_log_odds
from cafcn_deploy.soft_mask import SoftMask, above, intersection, reproject, slices
from cafcn_deploy.types import Array

_MOST_CONTESTED = 0.5  # a region that loses more of itself than this is the winner's object, seen again
_LEAST_KEPT = 0.25  # an object left with less of its mask owed its score to what it lost
_SUREST = 0.99  # a mean probability above this says nothing more
_FRINGE = np.ones((5, 5), np.uint8)


@dataclass(frozen=True)
class _Claim:
    """One connected region of one object's mask."""

    owner: int
    cells: Array
    """1 within the region, on the grid of the owner's mask."""
    strength: float


def compete(masks: Sequence[SoftMask], odds: Sequence[float], threshold: float) -> tuple[list[SoftMask], list[float]]:
    """The masks without the regions that stronger claims take, and each object's log odds after that.

    An object that loses most of its regions is absent, and its odds become those against the winner.
    """
    masks, odds = list(masks), list(odds)
    if sum(bool(mask.pixels.any()) for mask in masks) < 2:
        return masks, odds
    claims = [claim for owner, mask in enumerate(masks) for claim in _claims(owner, mask, odds[owner], threshold)]
    winners: list[_Claim] = []
    margins: dict[int, float] = {}
    for claim in sorted(claims, key=lambda claim: -claim.strength):
        mask = masks[claim.owner]
        taken, strongest = _taken(claim, winners, masks)
        if strongest is None:
            winners.append(claim)
            continue
        if np.count_nonzero(taken & claim.cells) > _MOST_CONTESTED * np.count_nonzero(claim.cells):
            margins.setdefault(claim.owner, claim.strength - strongest)
            fringe = np.asarray(cv2.dilate(claim.cells, _FRINGE), np.uint8) & (1 - above(mask.pixels, threshold))
            lost = claim.cells | fringe
        else:
            lost = taken & claim.cells
            winners.append(_Claim(claim.owner, claim.cells - lost, claim.strength))
        masks[claim.owner] = replace(mask, pixels=mask.pixels * (1 - lost))
    for owner, margin in margins.items():
        if _area(owner, winners) <= _LEAST_KEPT * _area(owner, claims):
            masks[owner], odds[owner] = masks[owner].emptied(), min(odds[owner], margin)
    return masks, odds


def separate(masks: Sequence[SoftMask], odds: Sequence[float], threshold: float) -> list[SoftMask]:
    """The masks with no pixel in common at full size, where enlarging or refining has made their edges overlap."""
    masks = list(masks)
    found = [index for index, mask in enumerate(masks) if mask.pixels.any()]
    if len(found) < 2:
        return masks
    taken = np.zeros(masks[0].size[::-1], np.uint8)
    for index in sorted(found, key=lambda index: -odds[index]):
        patch, place = masks[index].patch()
        if not patch.size:
            continue
        inside, others = above(patch, threshold), taken[slices(place)]
        if (inside & others).any():
            masks[index] = replace(masks[index], pixels=patch * (1 - others), window=place)
        others |= inside
    return masks


def _claims(owner: int, mask: SoftMask, odds: float, threshold: float) -> list[_Claim]:
    count, labels = cv2.connectedComponents(above(mask.pixels, threshold))
    claims = []
    for label in range(1, count):
        cells = (labels == label).view(np.uint8)
        mean = cv2.mean(mask.pixels, cells)[0] / 255
        claims.append(_Claim(owner, cells, odds + to_log_odds(min(mean, _SUREST))))
    return claims


def _area(owner: int, claims: Sequence[_Claim]) -> int:
    return sum(int(np.count_nonzero(claim.cells)) for claim in claims if claim.owner == owner)


def _taken(claim: _Claim, winners: Sequence[_Claim], masks: Sequence[SoftMask]) -> tuple[Array, float | None]:
    """The cells of the claim's grid that other objects hold, and the strength of the best one that overlaps it."""
    window = masks[claim.owner].window
    height, width = claim.cells.shape
    taken, strongest = np.zeros_like(claim.cells), None
    for winner in winners:
        theirs = masks[winner.owner].window
        if winner.owner == claim.owner or not intersection(window, theirs)[2]:
            continue
        cells = reproject(winner.cells, theirs, window, (width, height))
        if (cells & claim.cells).any():
            taken |= cells
            strongest = winner.strength if strongest is None else strongest
    return taken, strongest
