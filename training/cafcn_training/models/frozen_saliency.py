"""The part of `edge` that finds what is salient in one picture, frozen, as ICNet's second input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_training.models.edge import Edge
from cafcn_training.recipe import EdgeSpec


class FrozenSaliency(nn.Module):
    def __init__(self, spec: EdgeSpec) -> None:
        super().__init__()
        self.edge = Edge(spec, pretrained=False).requires_grad_(False).eval()
        self._drop_unused_layers()

    @torch.no_grad()
    def forward(self, image: Tensor) -> Tensor:
        """A normalised [B, 3, H, W] to [B, 1, H, W] in 0..1."""
        fitted = F.interpolate(image, self.edge.input_size, mode="bilinear")
        logits = self.edge.saliency(self.edge.extract(fitted).context)
        return F.interpolate(logits.float(), image.shape[2:], mode="bilinear").sigmoid()

    def train(self, mode: bool = True) -> "FrozenSaliency":
        return super().train(False)

    def adopt(self, trained: nn.Module) -> None:
        weights = trained.state_dict()
        self.edge.load_state_dict({name: weights[name] for name in self.edge.state_dict()})

    def _drop_unused_layers(self) -> None:
        """A stored `icnet` then holds nothing of `edge`'s decoder, and does not depend on its shape."""
        used: set[nn.Module] = set()
        hooks = [part.register_forward_pre_hook(lambda part, _: used.add(part)) for part in self.edge.modules()]
        self(torch.zeros(1, 3, 32, 32))
        for hook in hooks:
            hook.remove()
        for name, child in list(self.edge.named_children()):
            if used.isdisjoint(child.modules()):
                delattr(self.edge, name)
