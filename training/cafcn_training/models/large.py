"""`large`: the shipped head on a frozen DINOv2-S, with a few mobile layers for the edges."""

from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_deploy.bundle.manifest import Download
from cafcn_training.models import dinov2
from cafcn_training.models.edge import pyramid
from cafcn_training.models.layers import blocks, conv
from cafcn_training.models.network import Tensors
from cafcn_training.models.similarity import Extracted, SimilarityNetwork
from cafcn_training.recipe import LargeSpec

_ANCHORED = slice(5, None, 23)  # a scatter of each picture's positions


class Large(SimilarityNetwork):
    downloads: ClassVar[dict[str, Download]] = {"dinov2": dinov2.PUBLISHED}

    def __init__(self, spec: LargeSpec, pretrained: bool) -> None:
        backbone, (fine, middle) = pyramid(spec.detail_backbone, (1, 2), pretrained)
        super().__init__(spec, (fine, middle + 64, spec.width, dinov2.WIDTH + spec.width), (128, 64, 32))
        self.backbone = backbone
        self.dinov2 = dinov2.Dinov2(spec.input_size // 16)
        self.taps = nn.ModuleList(conv(dinov2.WIDTH, spec.width, relu=False) for _ in range(4))
        self.context = blocks(spec.width, spec.context_blocks, kernel=7)
        self.unfold = nn.Sequential(conv(spec.width, 4 * 64), nn.PixelShuffle(2))

    def trunk(self, image: Tensor) -> Tensors:
        fine, middle = self.backbone(image)
        taps = self.dinov2(image)
        first, *rest = (project(tap) for project, tap in zip(self.taps, taps, strict=True))
        return fine, middle, F.relu(sum(rest, first)), taps[-1].to(first.dtype)

    def finish(self, trunk: Tensors, last_blocks: nn.Module) -> Extracted:
        fine, middle, coarse, semantic = trunk
        context = last_blocks(F.dropout2d(coarse, 0.1, self.training))
        identity = torch.cat([semantic, context], 1)
        return Extracted(fine, torch.cat([middle, self.unfold(context)], 1), context, semantic, identity)

    def anchor_loss(self, extracted: Extracted, embedding: Tensor) -> Tensor:
        """Positions that are alike to DINOv2, background included, stay alike."""
        own = embedding[:, _ANCHORED].flatten(0, 1).float()
        frozen = extracted.semantic.flatten(2).transpose(1, 2)[:, _ANCHORED].flatten(0, 1).float()
        frozen = F.normalize(frozen - frozen.mean(0))
        return F.mse_loss((own @ own.T).float(), (frozen @ frozen.T).float())
