"""ICNet (Jin et al., NeurIPS 2020). Only each picture's six SIVs cross to the others."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_training.batch import Batch
from cafcn_training.models.coattention import MASKED
from cafcn_training.models.frozen_saliency import FrozenSaliency
from cafcn_training.models.layers import Normalise, unit
from cafcn_training.models.network import Decoded, Network, Tensors
from cafcn_training.models.vgg import Vgg16
from cafcn_training.recipe import IcnetSpec

_WIDTH, _NARROW = 128, 32
_GRIDS = (28, 14, 7)
_CHANNELS = (256, 256, 128)
_FLAT = 1e-4  # the least range that min-max divides by; the paper's 1e-12 is 0 in FP16


def resize(x: Tensor, side: int) -> Tensor:
    return F.interpolate(x, side, mode="bilinear", align_corners=True).to(x.dtype)  # autocast widens it


def _normalised(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


class Residual(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.Sequential(_normalised(_WIDTH, _WIDTH), nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def single_image_vectors(units: Tensor, masks: Tensor) -> Tensor:
    """NMAP: unit features [B, P, C] and K masks [B, K, P] to SIVs [B, K, C]."""
    with torch.autocast(units.device.type, enabled=False):
        return unit(masks @ units)


def cosal_attention(units: Tensor, vectors: Tensor, weights: Tensor) -> Tensor:
    """CFM: unit features [B, P, C], the group's SIVs [B or 1, R, C] and 0/1 weights [B, R] to CSA maps [B, P]."""
    with torch.autocast(units.device.type, enabled=False):
        correlations = unit(vectors @ units.transpose(1, 2))
        agreement = (weights[:, None] @ correlations) @ correlations.transpose(1, 2)
        fused = ((agreement + (1 - weights[:, None]) * MASKED).softmax(-1) @ correlations)[:, 0]
        fused = fused - fused.amin(1, keepdim=True)
        return fused / fused.amax(1, keepdim=True).clamp_min(_FLAT)


class Level(nn.Module):
    """The foreground's and the background's branch at one resolution. They share their weights."""

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.read = nn.Linear(grid**2, _WIDTH)
        self.branch = Residual()
        self.join = nn.Sequential(nn.Conv2d(2 * _WIDTH, _WIDTH, 1), Residual())

    def forward(self, units: Tensor, vectors: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The level's output, and the foreground's CSA map. `vectors` are [B or 1, R, 2, C]."""
        maps = [cosal_attention(units, vectors[:, :, side], weights) for side in range(2)]
        return self.join(torch.cat([self.branch(self.read_correlations(units, csa)) for csa in maps], 1)), maps[0]

    def read_correlations(self, units: Tensor, csa: Tensor) -> Tensor:
        """RSCF and the 1×1 convolution on it, as A(p)·(W·U_πᵀ)·u(p) + b, which never forms the P×P features."""
        order = csa.topk(self.grid**2).indices
        ranked = units.gather(1, order[..., None].expand(-1, -1, units.shape[2]))
        read = units @ F.linear(ranked.transpose(1, 2), self.read.weight)
        return (read * csa[..., None] + self.read.bias).to(read.dtype).transpose(1, 2).unflatten(2, (self.grid,) * 2)


class Icnet(Network):
    input_size = 224
    bank_capacity = 64
    includes_self = True

    def __init__(self, spec: IcnetSpec, pretrained: bool) -> None:
        super().__init__()
        assert spec.saliency, "train records the saliency model's network before it builds one"
        self.cross_entropy = spec.cross_entropy
        self.normalise = Normalise()
        self.project4, self.project5 = (nn.Conv2d(512, 256, 1) for _ in range(2))
        self.project6 = nn.Sequential(
            nn.Conv2d(512, _WIDTH, 1),
            _normalised(_WIDTH, _WIDTH),
            _normalised(_WIDTH, _WIDTH),
            nn.Conv2d(_WIDTH, _WIDTH, 3, padding=1),
        )
        self.levels = nn.ModuleList(Level(grid) for grid in _GRIDS)
        self.merge5 = Residual()
        self.merge4 = nn.Sequential(Residual(), nn.Conv2d(_WIDTH, _NARROW, 1))
        self.laterals = nn.ModuleList(nn.Conv2d(channels, _NARROW, 1) for channels in (256, 128, 64))
        self.stages = nn.ModuleList(
            nn.Sequential(_normalised(3 * _NARROW, 3 * _NARROW), _normalised(3 * _NARROW, _NARROW)) for _ in range(3)
        )
        self.heads = nn.ModuleList(nn.Conv2d(_NARROW, 1, 1) for _ in range(4))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.normal_(layer.weight, std=spec.head_spread if layer in self.heads else 0.01)
                nn.init.zeros_(layer.get_parameter("bias"))
        self.backbone = Vgg16(pretrained)
        self.saliency = FrozenSaliency(spec.saliency)

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensors]:
        image = self.normalise(pixels)
        saliency = self.saliency(image)
        stages, pooled = self.backbone(image)
        projected = self.project4(stages[3]), self.project5(stages[4]), self.project6(pooled[4])
        units = [unit(level.flatten(2).transpose(1, 2).float()) for level in projected]
        masks = [resize(saliency, grid).flatten(2) for grid in _GRIDS]
        vectors = [single_image_vectors(u, torch.cat([m, 1 - m], 1)) for u, m in zip(units, masks, strict=True)]
        laterals = [lateral(stage) for lateral, stage in zip(self.laterals, stages[2::-1], strict=True)]
        return torch.cat(vectors, -1), (saliency, *units, *laterals)

    def make_bank(self, summaries: Tensor, valid: Tensor) -> Tensors:
        return tuple((summaries * valid[:, :, None, None]).split(list(_CHANNELS), -1))

    def decode(self, features: Tensors, bank: Tensors, weights: Tensor) -> Decoded:
        saliency, units, laterals = features[0], features[1:4], features[4:]
        (g4, csa), (g5, _), (g6, _) = (
            level(u, v, weights) for level, u, v in zip(self.levels, units, bank, strict=True)
        )
        x = self.merge4(g4 + resize(self.merge5(g5 + resize(g6, _GRIDS[1])), _GRIDS[0]))
        logits = [self.heads[0](x)]
        gate = logits[0].sigmoid()
        for lateral, stage, head in zip(laterals, self.stages, list(self.heads)[1:], strict=True):
            side = lateral.shape[2]
            gated = [lateral * resize(mask, side).to(lateral.dtype) for mask in (gate, saliency)]
            x = stage(torch.cat([*gated, resize(x, side)], 1))
            logits.append(head(x))
        heat = csa.reshape(-1, 1, _GRIDS[0], _GRIDS[0])
        return Decoded(logits[-1], logits[-1].amax((1, 2, 3)), heat, tuple(logits[:-1]))

    def loss(self, batch: Batch) -> Tensor:
        decoded, truth, present = self.predict(batch), batch.common, batch.present.float()
        losses = []
        for logits in (*decoded.side_logits, decoded.logits):
            mask = resize(logits.float().sigmoid(), self.input_size)
            loss = 1 - mask.minimum(truth).sum((1, 2, 3)) / mask.maximum(truth).sum((1, 2, 3)).clamp_min(1e-6)
            if self.cross_entropy:
                entropy = F.binary_cross_entropy_with_logits(
                    logits.float(), resize(truth, logits.shape[2]), reduction="none"
                )
                loss = loss + self.cross_entropy * entropy.mean((1, 2, 3))
            losses.append((loss * present).sum() / present.sum().clamp_min(1))
        return torch.stack(losses).mean()
