"""Plays a script through the matcher, frame by frame, so that it learns from its own earlier masks."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from cafcn_deploy.bundle.cells import AGREEMENT, HINTS, IDENTITY, QUARTERS
from cafcn_training.data.scripts import Script, Shot
from cafcn_training.losses import bce_and_iou
from cafcn_training.models.network import Tensors
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.train.replay import compile_if


class Played(NamedTuple):
    """The loss, and then values [frames, episodes]."""

    loss: Tensor
    present: Tensor
    iou: Tensor
    presence: Tensor


class Player:
    def __init__(self, network: SimilarityNetwork, compiled: bool) -> None:
        assert network.matcher is not None
        self.network, self.matcher = network, network.matcher
        self._finish, self._frame = compile_if(compiled, network.finish_cells), compile_if(compiled, self._play_frame)

    def play(self, script: Script) -> Played:
        cells, features = self._finish(script.trunk or self.network.trunk(self.network.normalise(script.pixels)))
        sizes = [len(script.labels)] + [len(script.owners)] * len(script.shots.truth)
        (shown, *_), *frames = zip(*(maps.split(sizes) for maps in (cells, *features)), strict=True)
        references = _labelled(shown, script.labels).flatten(0, 1).index_select(0, script.chosen.flatten())
        references = references.unflatten(0, script.chosen.shape)
        hints = script.shots.hints + _agreement_hints(shown.detach().float(), script)
        last_cells, last_mask, rows = frames[0][0].clone(), torch.zeros_like(script.shots.given[0]), []
        for (now, *own), *values in zip(frames, *script.shots._replace(hints=hints), strict=True):
            last_cells, last_mask, *row = self._frame(now, tuple(own), references, last_cells, last_mask, Shot(*values))
            rows.append(row)
        losses, iou, presence = (torch.stack(column) for column in zip(*rows, strict=True))
        return Played(losses.mean(), script.shots.present & (script.shots.counts > 0.5), iou, presence)

    def _play_frame(
        self, cells: Tensor, features: Tensors, references: Tensor, last_cells: Tensor, last_mask: Tensor, shot: Shot
    ) -> Tensors:
        """The cells and the mask to hand on, then the loss, the IoU and the presence."""
        with torch.autocast(cells.device.type, enabled=False):
            places = F.affine_grid(shot.move, list(last_mask.shape), align_corners=False)
            prior = shot.given + F.grid_sample(last_mask, places, align_corners=False)
            labels = _quarter_labels(_either(shot.itself, prior, last_mask))
            recent = _labelled(_either(shot.itself, cells, last_cells), labels)
            recent = recent.gather(1, shot.recent[..., None].expand(-1, -1, recent.shape[2]))
            bank = self.matcher.make_bank(torch.cat([references, recent], 1), _quarter_labels(prior), shot.hints)
        decoded = self.matcher.decode(features, bank, torch.ones_like(shot.hints[:, :1]))
        logits, truth, present = decoded.logits.float(), shot.truth / 255, shot.present
        found, marked = logits > 0, truth > 0.5
        iou = (found & marked).sum((1, 2, 3)) / (found | marked).sum((1, 2, 3)).clamp_min(1)
        # A mask on the wrong thing is no find, so presence also warns of mistakes.
        hit = present * (iou / 0.4).clamp(max=1) * shot.counts
        empty = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean((1, 2, 3))
        masks = bce_and_iou(logits, truth, present) + 0.4 * bce_and_iou(decoded.side_logits[0], truth, present)
        judged = F.binary_cross_entropy_with_logits(decoded.presence.float(), hit)
        loss = masks * present.float().mean() + (empty * ~present).mean() + 0.4 * judged

        mask = F.avg_pool2d(_either(shot.trusted & (iou > 0.15), logits.detach().sigmoid(), truth), 2)
        handed_on = (
            _either(present, cells, last_cells),
            _either(present, shot.spilt.maximum(mask * shot.kept), last_mask),
        )
        return *handed_on, loss, iou, decoded.presence.detach().float()


def _either(first: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return torch.where(first.view(-1, *[1] * (a.ndim - 1)), a, b)


def _labelled(cells: Tensor, labels: Tensor) -> Tensor:
    return torch.cat([cells[..., :-QUARTERS].float(), labels], -1)


def _quarter_labels(masks: Tensor) -> Tensor:
    return F.pixel_unshuffle(F.avg_pool2d(masks, 2), 2).flatten(2).transpose(1, 2)


def _agreement_hints(cells: Tensor, script: Script) -> Tensor:
    """[E, HINTS]: the one of `cells.make_hints` that depends on the network, and zeros for the others."""
    with torch.autocast(cells.device.type, enabled=False):
        vectors = F.normalize((script.labels.mean(-1)[:, None] @ cells[..., :IDENTITY])[:, 0])
        counts = script.owners.sum(1, keepdim=True)
        pairs = (script.owners @ vectors).square().sum(1, keepdim=True) - counts
    agreement = pairs * (counts > 1) / (counts * (counts - 1)).clamp_min(1)
    return F.pad(agreement, (AGREEMENT, HINTS - AGREEMENT - 1))
