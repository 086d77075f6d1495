"""Small layers that the models share. Activations are ReLU, which every runtime fuses in INT8."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Normalise(nn.Module):
    """uint8 [B, H, W, 3] to the [B, 3, H, W] that ImageNet backbones expect."""

    mean: Tensor
    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        mean, spread = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 1, 3, 1, 1) * 255
        self.register_buffer("mean", mean.clone(), persistent=False)
        self.register_buffer("scale", 1 / spread, persistent=False)

    def forward(self, pixels: Tensor) -> Tensor:
        return (pixels.to(self.mean.dtype).permute(0, 3, 1, 2) - self.mean) * self.scale


def conv(inputs: int, outputs: int, kernel: int = 1, groups: int = 1, relu: bool = True) -> nn.Sequential:
    layers = [nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)]
    return nn.Sequential(*layers, nn.BatchNorm2d(outputs), *([nn.ReLU(inplace=True)] if relu else []))


class Block(nn.Module):
    """A residual block: a wide depthwise filter, then two pointwise ones."""

    def __init__(self, width: int, kernel: int = 5, expansion: int = 2) -> None:
        super().__init__()
        self.body = nn.Sequential(
            conv(width, width, kernel, groups=width, relu=False),
            conv(width, width * expansion),
            conv(width * expansion, width, relu=False),
        )
        nn.init.constant_(self.body.get_parameter("2.1.weight"), 0.2)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.body(x))


def blocks(width: int, count: int, kernel: int = 5) -> nn.Sequential:
    return nn.Sequential(*(Block(width, kernel) for _ in range(count)))


def double(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):  # autocast would widen it to FP32
        return F.interpolate(x, scale_factor=2.0, mode="nearest")


def fitted(maps: Tensor, side: int) -> Tensor:
    """At that side, for a network whose size is another's."""
    return maps if maps.shape[-1] == side else F.interpolate(maps, side, mode="bilinear")


def unit(x: Tensor, dim: int = -1) -> Tensor:
    """Scale to length 1. The floor on the length is one that FP16 can hold."""
    return x * torch.rsqrt((x * x).sum(dim, keepdim=True) + 1e-4)
