"""Plays episodes through the matcher, frame by frame, so that it learns from its own earlier masks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.bundle import cells as bank
from cafcn_deploy.types import Array
from cafcn_training.data.episodes import FRAMES, Episode
from cafcn_training.data.views import Pose
from cafcn_training.losses import bce_and_iou
from cafcn_training.models.similarity import SimilarityNetwork

_LEAST_AREA = 0.0008
_GONE_TO_THERE = (0.2, 0.55)  # the shares in sight between which a followed thing comes to count as present


class Played(NamedTuple):
    """The loss, and then values [frames, episodes]."""

    loss: Tensor
    present: Tensor
    iou: Tensor
    presence: Tensor


@dataclass
class _Seen:
    """The last frame of a clip that showed the object."""

    cells: Tensor
    mask: Array
    pose: Pose


def play(network: SimilarityNetwork, episodes: Sequence[Episode], rng: np.random.Generator) -> Played:
    assert network.matcher is not None
    device, grid = network.saliency.weight.device, network.input_size // 16

    def tensor(arrays: Sequence[Array]) -> Tensor:
        return torch.from_numpy(np.stack(arrays)).to(device)

    def labelled(cells: Tensor, masks: Sequence[Array]) -> Tensor:
        labels = tensor([bank.quarter_labels(mask, grid) for mask in masks])
        return torch.cat([cells[..., : -bank.QUARTERS].float(), labels], -1)

    shown = network.encode_cells(tensor([pixels for one in episodes for pixels in one.references]))[0]
    marked_cells = labelled(shown, [mark for one in episodes for mark in one.marks])
    references = marked_cells.split([len(one.marks) for one in episodes])
    vectors = [bank.object_vectors(cells.detach().cpu().numpy()) for cells in references]
    packed = [_packed(cells, bank.REFERENCE_CELLS) for cells in references]
    seen: list[_Seen | None] = [None] * len(episodes)
    losses, rows = [], []
    for frame in range(FRAMES):
        cells, features = network.encode_cells(tensor([episode.frames[frame] for episode in episodes]))
        banks, priors, hints = [], [], []
        for episode, now, own, last, described in zip(episodes, cells, packed, seen, vectors, strict=True):
            prior = _prior(rng, episode, frame, last) if episode.kind == "clip" else None
            has_recent = last is not None and rng.random() < 0.75
            recent = _packed(labelled(last.cells[None], [last.mask]), bank.RECENT_CELLS) if last else None
            if episode.kind == "close-up":
                prior, has_recent = episode.rough[frame], True
                recent = _packed(labelled(now[None], [prior]), bank.RECENT_CELLS)
            banks.append(torch.cat([own, own[: bank.RECENT_CELLS] if recent is None else recent]))
            priors.append(bank.quarter_labels(np.zeros((1, 1)) if prior is None else prior, grid))
            hints.append(bank.make_hints(described, episode.kind != "search", has_recent, prior is not None))
        with torch.autocast(device.type, enabled=False):
            made = network.matcher.make_bank(torch.stack(banks), tensor(priors), tensor(hints))
        decoded = network.matcher.decode(features, made, torch.ones(len(episodes), 1, device=device))
        logits = decoded.logits.float()
        truth = F.avg_pool2d(tensor([episode.truths[frame] for episode in episodes])[:, None], 2)
        present = truth.mean((1, 2, 3)) > _LEAST_AREA
        found, marked = logits > 0, truth > 0.5
        iou = (found & marked).sum((1, 2, 3)) / (found | marked).sum((1, 2, 3)).clamp_min(1)
        # A mask on the wrong thing is no find, so presence also warns of mistakes.
        in_sight = np.array([one.in_sight[frame] if one.kind == "clip" else 1 for one in episodes])
        counts = torch.tensor(np.interp(in_sight, _GONE_TO_THERE, (0, 1)), dtype=iou.dtype, device=device)
        hit = present * (iou / 0.4).clamp(max=1) * counts
        empty = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean((1, 2, 3))
        masks = bce_and_iou(logits, truth, present) + 0.4 * bce_and_iou(decoded.side_logits[0], truth, present)
        judged = F.binary_cross_entropy_with_logits(decoded.presence.float(), hit)
        losses.append(masks * present.float().mean() + (empty * ~present).mean() + 0.4 * judged)
        rows.append((present & (counts > 0.5), iou, decoded.presence.detach().float()))

        guesses = logits.detach().sigmoid()[:, 0].cpu().numpy()
        for index, episode in enumerate(episodes):
            if episode.kind == "clip" and present[index]:
                mask = guesses[index] if rng.random() < 0.7 and iou[index] > 0.15 else episode.truths[frame]
                seen[index] = _Seen(cells[index], _spoiled(rng, mask, episode.others[frame]), episode.poses[frame])
    return Played(torch.stack(losses).mean(), *(torch.stack(column) for column in zip(*rows, strict=True)))


def _packed(cells: Tensor, budget: int) -> Tensor:
    chosen = bank.choose_cells(cells[..., -bank.QUARTERS :].detach().cpu().numpy(), budget)
    return cells.flatten(0, 1).index_select(0, torch.from_numpy(chosen).to(cells.device))


def _prior(rng: np.random.Generator, episode: Episode, frame: int, last: _Seen | None) -> Array | None:
    """The last mask, moved to where the object is expected."""
    expected = episode.expected[frame]
    if expected is None:
        return None
    if last is None:  # the clip starts in the middle of a video
        mask, pose = _spoiled(rng, episode.truths[frame - 1], episode.others[frame - 1]), episode.poses[frame - 1]
    else:
        mask, pose = last.mask, last.pose
    scale, side = expected.size / pose.size, len(mask)
    move = np.column_stack([np.diag(scale), (expected.centre - scale * pose.centre) * side])
    return cv2.warpAffine(mask, move, (side, side))


def _spoiled(rng: np.random.Generator, mask: Array, others: Array) -> Array:
    """At times a part is lost, or the mask spills, as happens over many frames. The next mask must mend it."""
    mask = cv2.resize(mask, (64, 64), interpolation=cv2.INTER_AREA)
    inside = np.argwhere(mask > 0.5)
    if len(inside) and rng.random() < 0.3:
        away = cv2.distanceTransform((mask <= 0.5).view(np.uint8), cv2.DIST_L2, 3)
        near = away < rng.uniform(0.2, 1.2) * np.sqrt(len(inside))
        mask = np.maximum(mask, cv2.resize(others, (64, 64), interpolation=cv2.INTER_AREA) * near)
    if len(inside) and rng.random() < 0.3:
        reach = np.sqrt(len(inside))
        y, x = inside[rng.integers(len(inside))] + rng.normal(0, 0.25 * reach, 2)
        axes = rng.uniform(0.3, 1.0, 2) * reach
        cv2.ellipse(mask, ((x, y), tuple(axes), rng.uniform(0, 180)), (float(rng.random() < 0.45),), -1)
    return np.asarray(mask)
