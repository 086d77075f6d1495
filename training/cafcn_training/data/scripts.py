"""Turns episodes into tensors of fixed shapes. Nothing here depends on the network, so other processes can do it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch import Tensor

from cafcn_deploy.bundle import cells as bank
from cafcn_deploy.types import Array
from cafcn_training.data.episodes import FRAMES, Episode
from cafcn_training.data.views import Pose

_LEAST_AREA = 0.0008
_GONE_TO_THERE = (0.2, 0.55)  # the shares in sight between which a followed thing comes to count as present
_NOWHERE = np.array([[0, 0, 9], [0, 0, 9]])


class Shot(NamedTuple):
    """One frame of each episode. The last mask is that of the latest frame before it that showed the object."""

    truth: Tensor
    """0 to 255, at half the side. The other masks are at a quarter."""
    present: Tensor
    counts: Tensor
    """From 0 to 1: how far the object is enough in sight to count as present."""
    hints: Tensor
    """Without the references' agreement, which the network measures."""
    given: Tensor
    """The prior, where it is not the last mask."""
    move: Tensor
    """From this frame's coordinates to the last mask's."""
    itself: Tensor
    """Whether the recent frame is this very one, marked by its prior."""
    recent: Tensor
    """Which of the recent frame's cells are banked."""
    trusted: Tensor
    """Whether the network's own mask is handed on, and not the truth."""
    kept: Tensor
    spilt: Tensor
    """With `kept`: how the mask is spoilt as it is handed on."""


@dataclass(frozen=True)
class Script:
    """What one training step sees of E episodes, which have R references in all."""

    pixels: Tensor
    """uint8: the references, then each episode's first frame, each one's second, and so on."""
    labels: Tensor
    """[R, cells, 4]."""
    owners: Tensor
    """[E, R] of 0 and 1."""
    chosen: Tensor
    """[E, REFERENCE_CELLS]: indices into all the references' cells."""
    shots: Shot
    """Each is [frames, E, ...]."""
    trunk: tuple[Tensor, ...] = ()
    """The trunk's features, where they are at hand."""


def write_script(rng: np.random.Generator, episodes: Sequence[Episode]) -> Script:
    grid = len(episodes[0].frames[0]) // 16
    pixels = [pixels for one in episodes for pixels in one.references]
    pixels += [one.frames[frame] for frame in range(FRAMES) for one in episodes]
    labels = [np.stack([bank.quarter_labels(mark, grid) for mark in one.marks]) for one in episodes]
    counts = [len(own) for own in labels]
    starts = (np.cumsum(counts) - counts) * grid**2
    chosen = [start + bank.choose_cells(own, bank.REFERENCE_CELLS) for start, own in zip(starts, labels, strict=True)]
    owners = np.eye(len(episodes), dtype=np.float32).repeat(counts, 1)
    by_frame = list(zip(*(_shots(rng, one, grid) for one in episodes), strict=True))
    columns = (np.array([[one[name] for one in row] for row in by_frame]) for name in Shot._fields)
    shots = Shot(*map(torch.from_numpy, columns))
    tensor = torch.from_numpy
    return Script(
        tensor(np.stack(pixels)), tensor(np.concatenate(labels)), tensor(owners), tensor(np.stack(chosen)), shots
    )


def _shots(rng: np.random.Generator, episode: Episode, grid: int) -> Iterator[dict[str, object]]:
    def small(mask: Array, side: int = 4 * grid) -> Array:
        return np.asarray(cv2.resize(mask, (side, side), interpolation=cv2.INTER_AREA), np.float32)

    is_clip, is_close_up = episode.kind == "clip", episode.kind == "close-up"
    truths, blank = [small(truth) for truth in episode.truths], np.zeros((4 * grid, 4 * grid), np.float32)
    spoilings = [_spoiling(rng, truth, small(others)) for truth, others in zip(truths, episode.others, strict=False)]
    handed_on = [np.maximum(truth * kept, spilt) for truth, (kept, spilt) in zip(truths, spoilings, strict=False)]
    last: int | None = None
    for frame, truth in enumerate(truths):
        given, move, expected = blank, _NOWHERE, episode.expected[frame] if is_clip else None
        if is_close_up:
            given = small(episode.rough[frame])
        elif expected and last is not None:
            move = _move(expected, episode.poses[last])
        elif expected:  # the clip starts in the middle of a video
            given = _moved(handed_on[frame - 1], _move(expected, episode.poses[frame - 1]))
        # The truth stands in for the network's mask in choosing the cells, though not in labelling them.
        recent = given if last is None else handed_on[last]
        has_recent = is_close_up or (last is not None and rng.random() < 0.75)
        vectors, has_prior = np.eye(len(episode.marks)), is_close_up or expected is not None
        present = truth.mean() > _LEAST_AREA
        kept, spilt = spoilings[frame] if is_clip else (blank, blank)
        yield {
            "truth": cv2.convertScaleAbs(small(episode.truths[frame], 8 * grid), alpha=255)[None],
            "present": present,
            "counts": np.float32(np.interp(episode.in_sight[frame], _GONE_TO_THERE, (0, 1)) if is_clip else 1),
            "hints": bank.make_hints(vectors, episode.kind != "search", has_recent, has_prior),
            "given": given[None],
            "move": move.astype(np.float32),
            "itself": is_close_up,
            "recent": bank.choose_cells(bank.quarter_labels(recent, grid)[None], bank.RECENT_CELLS),
            "trusted": rng.random() < 0.7,
            "kept": kept[None],
            "spilt": spilt[None],
        }
        last = frame if is_clip and present else last


def _move(expected: Pose, last: Pose) -> Array:
    """From where the object is expected to where it last was, in coordinates from -1 to 1."""
    scale = last.size / expected.size
    return np.column_stack([np.diag(scale), (2 * last.centre - 1) - scale * (2 * expected.centre - 1)])


def _moved(mask: Array, move: Array) -> Array:
    half = len(mask) / 2
    in_pixels = np.column_stack([move[:, :2], move[:, 2] * half + (1 - move.diagonal()) * (half - 0.5)])
    return cv2.warpAffine(mask, in_pixels, mask.shape, flags=cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP)


def _spoiling(rng: np.random.Generator, truth: Array, others: Array) -> tuple[Array, Array]:
    """At times a part is lost, or the mask spills, as happens over many frames. The next mask must mend it."""
    kept, spilt, inside = np.ones_like(truth), np.zeros_like(truth), np.argwhere(truth > 0.5)
    reach = np.sqrt(len(inside))
    if reach and rng.random() < 0.3:
        away = cv2.distanceTransform((truth <= 0.5).view(np.uint8), cv2.DIST_L2, 3)
        spilt = others * (away < rng.uniform(0.2, 1.2) * reach) * (truth <= 0.5)
    if reach and rng.random() < 0.3:
        y, x = inside[rng.integers(len(inside))] + rng.normal(0, 0.25 * reach, 2)
        ellipse, value = ((x, y), tuple(rng.uniform(0.3, 1.0, 2) * reach), rng.uniform(0, 180)), rng.random() < 0.45
        for layer in (kept, spilt):
            cv2.ellipse(layer, ellipse, (float(value),), -1)
    return kept, spilt
