"""The matcher: finds a marked object by co-attention from each position to each of its references' cells.

It reads the same backbone as the group's head, and starts as a copy of that head with its new branches at zero.
Like that head, it hands its decoder similarities and never the references' content.
"""

import copy
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cafcn_deploy.bundle.cells import HINTS, IDENTITY, QUARTERS, REFERENCE_CELLS
from cafcn_training.models import consensus
from cafcn_training.models.coattention import coattention
from cafcn_training.models.layers import Block, double, unit
from cafcn_training.models.network import Decoded, Tensors

_LOOK, _DETAIL = 64, 32
_DETAILED_CELLS = 96  # of the references, and of the recent frame, that are also matched quarter by quarter
_VALUES = 8  # the labels are repeated to a width that matrix units take
_COARSE_CUES, _FINE_CUES = 8, 4
_CUES = 2 * (_COARSE_CUES + _FINE_CUES) + QUARTERS + HINTS


class _Cells(NamedTuple):
    """One side of the bank, references or recent frame, laid out for the decoder."""

    keys: Tensor
    """[N, M, 192]: identity and look, weighted so that a product is the attention's logit."""
    cover: Tensor
    """[N, M, 1]."""
    means: Tensor
    """[N, 2, 192]: the object's identity and look, then the background's."""
    fine_keys: Tensor
    fine_cover: Tensor
    fine_means: Tensor


class Matcher(nn.Module):
    def __init__(self, head: nn.ModuleDict, channels: tuple[int, int, int], widths: tuple[int, int, int]) -> None:
        super().__init__()
        fine, middle, context = channels
        wide, medium, _ = widths
        self.inherited: Any = nn.ModuleDict(
            {name: _folded(copy.deepcopy(part)) for name, part in head.items() if name not in ("judge", "voter")}
        )
        self.detail_from_fine = nn.Conv2d(fine, medium, 2, stride=2)
        self.detail_from_middle = nn.Conv2d(middle, medium, 1)
        self.detail_from_context = nn.Conv2d(context, medium, 1)
        self.detail = nn.Conv2d(medium, _DETAIL, 1)
        self.look_from_detail = nn.Conv2d(medium, _LOOK, 2, stride=2)
        self.look_from_context = nn.Conv2d(context, _LOOK, 1)
        self.log_sharpness = nn.Parameter(torch.tensor([8.0, 12.0, 16.0]).log())
        self.merge_coarse = _branch(_CUES, 96, wide, kernel=1)
        self.merge_late = _branch(_CUES, 64, wide, kernel=1)
        self.merge_fine = _branch(2 * _FINE_CUES + 2, 24, medium, kernel=3)
        self.weigh = _folded(Block(wide, kernel=7))
        _zero(self.weigh.get_submodule("body.2.0"))
        evidence = 3 * (_CUES + consensus.CUES) + medium + 2
        self.judge = nn.Sequential(nn.Linear(evidence, 96), nn.ReLU(), nn.Linear(96, 1))
        self.register_buffer("presence_calibration", torch.tensor([1.0, 0.0]))

    presence_calibration: Tensor

    def embed(self, identity: Tensor) -> Tensor:
        return _rows(unit(self.inherited.embed(identity), 1))

    def project(self, fine: Tensor, middle: Tensor, context: Tensor, identity: Tensor) -> tuple[Tensor, Tensors]:
        """A picture's cells [B, cells, D], labelled by saliency until a mask is known, and its features."""
        own = self.inherited
        embedding, saliency = self.embed(identity), own.saliency(context)
        mixed = self.detail_from_fine(fine) + self.detail_from_middle(middle)
        mixed = F.relu(mixed + double(self.detail_from_context(context)))
        detail = unit(self.detail(mixed), 1)
        look = _rows(unit(self.look_from_detail(mixed) + self.look_from_context(context), 1))
        queries = torch.cat([embedding.to(look.dtype), look], -1)
        labels = _rows(saliency.sigmoid()).expand(-1, -1, QUARTERS)
        cells = torch.cat([queries, _rows(_fold_quarters(detail)), labels], -1)
        kept = own.keep_context(context), own.keep_middle(middle), own.keep_fine(fine)
        return cells, (queries, _rows(detail), saliency, *kept)

    def make_bank(self, cells: Tensor, prior: Tensor, hints: Tensor) -> Tensors:
        """Takes what `cells.Memory.bank_inputs` gives."""
        references, recent = cells[:, :REFERENCE_CELLS], cells[:, REFERENCE_CELLS:]
        return *self._lay_out(references), *self._lay_out(recent), prior + 0, hints + 0

    def _lay_out(self, cells: Tensor) -> _Cells:
        identity, look, detail, labels = cells.split([IDENTITY, _LOOK, QUARTERS * _DETAIL, QUARTERS], -1)
        for_identity, for_look, for_detail = self.log_sharpness.exp()
        cover = labels.mean(-1, keepdim=True)
        fine = detail[:, :_DETAILED_CELLS].reshape(len(cells), -1, _DETAIL)
        fine_cover = labels[:, :_DETAILED_CELLS].reshape(len(cells), -1, 1)
        # A small object fills no cell, but its best cell must still count as the object.
        cover = cover / cover.amax(1, keepdim=True).clamp_min(0.05)
        return _Cells(
            torch.cat([identity * for_identity, look * for_look], -1),
            cover,
            torch.cat([_means(identity, cover), _means(look, cover)], -1),
            fine * for_detail,
            fine_cover,
            _means(fine, fine_cover),
        )

    def decode(self, features: Tensors, bank: Tensors, weights: Tensor) -> Decoded:
        queries, detail, saliency, context, middle, fine = features
        references, recent, prior, hints = _Cells(*bank[:6]), _Cells(*bank[6:12]), bank[12], bank[13]
        own, grid = self.inherited, context.shape[2:]
        embedding, salient, whole = queries[..., :IDENTITY], _rows(saliency.sigmoid()), weights[:, :1]
        means = references.means[..., :IDENTITY]
        pooled, _ = own.consensus.compare(embedding, salient, (means[:, :1], means[:, 1:], hints[:, :1] * 0), whole)

        has_recent = hints[:, None, 1:2]
        coarse_cues = [self._match(queries, references, whole), self._match(queries, recent, whole) * has_recent]
        fine_cues = torch.cat(
            [_match_finely(detail, references, whole), _match_finely(detail, recent, whole) * has_recent], -1
        )
        fine_map = _as_map(fine_cues, middle.shape[2:])
        everywhere = torch.ones_like(salient)
        prior = prior * everywhere
        cues = torch.cat([*coarse_cues, _rows(F.avg_pool2d(fine_map, 2)), prior, hints[:, None] * everywhere], -1)
        cue_map = _as_map(cues, grid)

        x = F.relu(context + own.merge(_as_map(pooled, grid)) + self.merge_coarse(cue_map))
        x = own.first_pass(self.weigh(x))
        coarse = own.coarse(x)
        guess = coarse.sigmoid()
        regions = torch.cat([guess.flatten(2), 1 - guess.flatten(2)], 1) + 1e-3
        regions = regions / regions.sum(-1, keepdim=True)
        itself = torch.cat([embedding @ unit(regions @ embedding).transpose(1, 2), _rows(guess)], -1)
        x = own.second_pass(F.relu(x + own.merge_own(_as_map(itself, grid)) + self.merge_late(cue_map)))

        # The first guess also gives the object's colours and textures as they are in this very picture.
        local = detail @ _means(detail, _rows(double(guess))).transpose(1, 2)
        local_map = torch.cat([2 * (local[..., :1] - local[..., 1:]), fine_cues], -1)
        fine_map = torch.cat([_as_map(local_map, middle.shape[2:]), F.pixel_shuffle(_as_map(prior, grid), 2)], 1)
        y = own.up_middle(F.relu(middle + double(x) + self.merge_fine(fine_map)))
        logits = F.pixel_shuffle(own.up_fine(F.relu(fine + double(y))), 2)

        seen = torch.cat([cues, pooled], -1)
        found = _rows(F.avg_pool2d(logits.sigmoid(), 8)).detach() + 1e-4
        under = (found / found.sum(1, keepdim=True)).transpose(1, 2)
        evidence = [(under @ seen)[:, 0], seen.amax(1), seen.mean(1), 0.3 * (under @ _rows(x))[:, 0]]
        presence = self.judge(torch.cat([*evidence, found.mean(1).sqrt(), found.amax(1)], -1))[:, 0]
        if not self.training:
            presence = presence * self.presence_calibration[0] + self.presence_calibration[1]
        return Decoded(logits, presence, (cue_map[:, :1] + 1) / 2, (coarse,))

    def _match(self, queries: Tensor, cells: _Cells, whole: Tensor) -> Tensor:
        """[B, P, 8]: attention to the object, attention paid back by it, and best and mean matches to either side."""
        scale = self.log_sharpness[:2].exp().sum()
        cover = cells.cover.transpose(1, 2)
        logits = queries @ cells.keys.transpose(1, 2)
        best_object = (logits + (cover - 1) * 12).max(-1, keepdim=True).values / scale
        best_background = (logits - cover * 12).max(-1, keepdim=True).values / scale
        votes = logits.transpose(1, 2).softmax(-1)
        paid_back = ((cover / cover.sum(-1, keepdim=True).clamp_min(0.05)) @ votes).transpose(1, 2)
        looks = queries[..., IDENTITY:] @ cells.means[..., IDENTITY:].transpose(1, 2)
        cues = [
            _attend(queries, cells.keys, cells.cover, whole),
            (paid_back * 32 + 1e-3).sqrt(),
            3 * best_object - 1.5,
            4 * (best_object - best_background),
            4 * (best_object - best_object.amax(1, keepdim=True)).clamp_min(-0.4),
            2 * looks - 0.5,
            2 * queries[..., :IDENTITY] @ cells.means[:, :1, :IDENTITY].transpose(1, 2) - 0.5,
        ]
        return torch.cat(cues, -1)


def _match_finely(detail: Tensor, cells: _Cells, whole: Tensor) -> Tensor:
    means = detail @ cells.fine_means.transpose(1, 2)
    contrast = 2 * (means[..., :1] - means[..., 1:])
    return torch.cat([_attend(detail, cells.fine_keys, cells.fine_cover, whole), means, contrast], -1)


def _attend(queries: Tensor, keys: Tensor, cover: Tensor, whole: Tensor) -> Tensor:
    """Co-attention with the labels as its values: from -1 for background to 1 for the object."""
    values = (2 * cover - 1)[:, None].expand(-1, -1, -1, _VALUES)
    return coattention(queries, keys[:, None], values, torch.zeros_like(cover).transpose(1, 2), whole)[..., :1]


def _means(vectors: Tensor, cover: Tensor) -> Tensor:
    """[N, 2, d]: the directions of the object and of the background."""
    sides = torch.cat([cover, 1 - cover], -1).transpose(1, 2) + 1e-4
    return unit((sides / sides.sum(-1, keepdim=True)) @ vectors)


def _rows(maps: Tensor) -> Tensor:
    return maps.flatten(2).transpose(1, 2)


def _as_map(rows: Tensor, grid: torch.Size) -> Tensor:
    return rows.transpose(1, 2).unflatten(2, grid)


def _fold_quarters(maps: Tensor) -> Tensor:
    """[B, d, 2h, 2w] to [B, 4d, h, w], one quarter after another."""
    return torch.cat([maps[:, :, row::2, column::2] for row in (0, 1) for column in (0, 1)], 1)


def _branch(inputs: int, hidden: int, outputs: int, kernel: int) -> nn.Sequential:
    first = nn.Conv2d(inputs, hidden, kernel, padding=kernel // 2)
    nn.init.kaiming_normal_(first.weight)
    return nn.Sequential(first, nn.ReLU(), _zero(nn.Conv2d(hidden, outputs, 1)))


def _zero(module: nn.Module) -> nn.Module:
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


def _folded(module: nn.Module) -> nn.Module:
    """Without batch norms: a step decodes a few pictures at a time, which are too few for statistics."""
    for layers in [part for part in module.eval().modules() if isinstance(part, nn.Sequential)]:
        if len(layers) > 1 and isinstance(layers[0], nn.Conv2d) and isinstance(layers[1], nn.BatchNorm2d):
            layers[0], layers[1] = fuse_conv_bn_eval(layers[0], layers[1]), nn.Identity()
    return module.train().requires_grad_()
