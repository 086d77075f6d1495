"""VGG16's thirteen convolutions, the backbone of both papers."""

import os

from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from cafcn_deploy.bundle.downloads import fetch
from cafcn_deploy.bundle.manifest import Download
from cafcn_deploy.errors import InputError

PUBLISHED = Download(
    repository="timm/vgg16.tv_in1k",
    file="model.safetensors",
    sha256="57b026918159a6bf9faf8405c3a551903768e7138989d9c6224a14227203fad8",
)
_STAGES = ((64, 2), (128, 2), (256, 3), (512, 3), (512, 3))


class Vgg16(nn.Module):
    def __init__(self, pretrained: bool, narrowing: int = 1) -> None:
        super().__init__()
        self.features = nn.Sequential()
        inputs = 3
        for full_width, depth in _STAGES:
            width = full_width // narrowing
            for _ in range(depth):
                convolution = nn.Conv2d(inputs, width, 3, padding=1)
                nn.init.kaiming_normal_(convolution.weight)
                self.features.extend([convolution, nn.ReLU(inplace=True)])
                inputs = width
            self.features.append(nn.MaxPool2d(2))
        if pretrained:
            self._load_imagenet()

    def forward(self, x: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Each of the five stages' outputs, before its pooling and after it."""
        stages, pooled = [], []
        for layer in self.features:
            before, x = x, layer(x)
            if isinstance(layer, nn.MaxPool2d):
                stages.append(before)
                pooled.append(x)
        return stages, pooled

    def _load_imagenet(self) -> None:
        """CAFCN_VGG16 names a local copy, which may leave out the classifier: nine tenths of the download."""
        path = os.environ.get("CAFCN_VGG16") or fetch(PUBLISHED)
        try:
            with safe_open(path, "pt") as file:
                self.load_state_dict({name: file.get_tensor(name) for name in self.state_dict()})
        except (OSError, SafetensorError) as error:
            raise InputError(f"{path}: not VGG16's weights in a safetensors file ({error})") from error
