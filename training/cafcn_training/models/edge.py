"""`edge`: the shipped head on a mobile backbone."""

import logging
from typing import Any

import timm
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_training.losses import cosine_distance
from cafcn_training.models import dinov2
from cafcn_training.models.layers import blocks, conv, double
from cafcn_training.models.network import Tensors
from cafcn_training.models.similarity import Extracted, SimilarityNetwork
from cafcn_training.recipe import EdgeSpec


def pyramid(name: str, levels: tuple[int, ...], pretrained: bool) -> tuple[nn.Module, list[int]]:
    """A timm backbone cut after the last level asked for (4 is the coarsest), and each level's channels."""
    logging.getLogger("timm").setLevel(logging.ERROR)  # it warns that the classifier is left out
    backbone: Any = timm.create_model(name, pretrained, features_only=True, out_indices=levels)
    if stage := backbone.feature_info.get_dicts()[-1].get("stage"):  # mobile nets would run on to the end
        backbone.blocks = backbone.blocks[:stage]
    return backbone, backbone.feature_info.channels()


class Edge(SimilarityNetwork):
    def __init__(self, spec: EdgeSpec, pretrained: bool) -> None:
        backbone, (fine, middle, coarse, deep) = pyramid(spec.backbone, (1, 2, 3, 4), pretrained)
        super().__init__(spec, (fine, middle, spec.width, spec.width), (96, 48, 16))
        self.backbone = backbone
        self.deep = nn.Sequential(
            conv(deep, 2 * spec.width),
            blocks(2 * spec.width, spec.deep_blocks, kernel=7),
            conv(2 * spec.width, spec.width, relu=False),
        )
        self.lateral = conv(coarse, spec.width, relu=False)
        self.context = blocks(spec.width, spec.context_blocks)
        self.imitate = nn.Conv2d(spec.width, dinov2.WIDTH, 1)

    def trunk(self, image: Tensor) -> Tensors:
        fine, middle, coarse, deep = self.backbone(image)
        return fine, middle, F.relu(self.lateral(coarse) + double(self.deep(deep)))

    def finish(self, trunk: Tensors, last_blocks: nn.Module) -> Extracted:
        fine, middle, coarse = trunk
        context = last_blocks(coarse)
        return Extracted(fine, middle, context, context, context)

    def imitation_loss(self, own: Extracted, semantic: Tensor) -> Tensor:
        return cosine_distance(self.imitate(own.semantic), semantic)
