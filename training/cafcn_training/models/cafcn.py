"""CA-FCN as its paper's Table I and equations 2 to 6 give it. docs/papers.md says how each gap is read."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_training.batch import Batch
from cafcn_training.models.coattention import coattention
from cafcn_training.models.layers import Normalise, conv, unit
from cafcn_training.models.network import Decoded, Network, Tensors
from cafcn_training.models.vgg import Vgg16
from cafcn_training.recipe import CafcnSpec

_WIDTH, _AFFINITY_WIDTH, _GRID = 256, 32, 7
_POSITIONS = _GRID**2
_ETA = 0.3


@torch.no_grad()
def _layer(inputs: int, outputs: int, kernel: int, spec: CafcnSpec) -> nn.Sequential:
    if spec.batch_norm:
        layer = conv(inputs, outputs, kernel)
    else:
        layer = nn.Sequential(nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2), nn.ReLU(inplace=True))
    weight = nn.init.kaiming_normal_(layer.get_parameter("0.weight"))
    if spec.local_start:
        weight.mul_(F.pad(torch.full((1, 1), float(kernel)), [kernel // 2] * 4))
    return layer


@torch.no_grad()
def _deconvolution(inputs: int, outputs: int, stride: int, gain: float) -> nn.ConvTranspose2d:
    """It starts as a random mix of channels, enlarged bilinearly, so there is no checkerboard to unlearn."""
    layer = nn.ConvTranspose2d(inputs, outputs, 2 * stride, stride, padding=stride // 2)
    tent = 1 - (torch.arange(2 * stride) + 0.5 - stride).abs() / stride
    layer.weight.copy_(torch.randn(inputs, outputs, 1, 1) * gain * inputs**-0.5 * tent.outer(tent))
    layer.get_parameter("bias").zero_()
    return layer


def _as_tokens(features: Tensor) -> Tensor:
    return features.flatten(2).transpose(1, 2)


def _as_map(tokens: Tensor) -> Tensor:
    return tokens.transpose(1, 2).unflatten(2, (_GRID, _GRID))


def deconvolve(x: Tensor, kernel: Tensor, stride: int, padding: int) -> Tensor:
    """To one channel, as a matrix product, since a layer with a single channel cannot use a GPU's tensor cores."""
    side = kernel.shape[-1]
    patches = F.linear(_as_tokens(x), kernel.flatten(1).T).transpose(1, 2).float()
    return F.fold(patches, (x.shape[-1] - 1) * stride + side - 2 * padding, side, stride=stride, padding=padding)


def _mean_over_references(tokens: Tensor, weights: Tensor) -> Tensor:
    """[B or 1, R, P, c] to [B, P, c]."""
    shares = weights / weights.sum(1, keepdim=True)
    return (shares[:, None] @ tokens.flatten(2)).reshape(-1, *tokens.shape[2:])


class CoAttentionModule(nn.Module):
    """Equations 2 to 4, where x is the picture being decoded and y is each of its references."""

    identity: Tensor

    def __init__(self, width: int, spec: CafcnSpec) -> None:
        super().__init__()
        self.f, self.g = (nn.Linear(width, _AFFINITY_WIDTH, bias=False) for _ in range(2))
        self.h1, self.h2 = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.gamma = nn.Parameter(torch.full((2,), float(spec.local_start)))
        self.g.load_state_dict(self.f.state_dict())  # so that affinity starts out as similarity
        for layer in (self.h1, self.h2) if spec.local_start else ():
            layer.load_state_dict({"weight": -torch.eye(width)})
        # Padded to a width that vector loads divide.
        self.register_buffer("identity", torch.eye(_POSITIONS, 64)[None, None], persistent=False)

    def weigh_picture(self, x: Tensor, query: Tensor, keys: Tensor, values: Tensor, weights: Tensor) -> Tensor:
        unbiased = weights.new_zeros(1, *keys.shape[1:3])
        return x + self.gamma[0] * coattention(query, keys, values, unbiased, weights)

    def look_back(self, query: Tensor, keys: Tensor, weights: Tensor) -> Tensor:
        """[B, P, P]: how each position of the references, on average, spreads its attention over the picture.

        Attending to an identity matrix yields the attention itself. Its mean then weighs h1(x) once, and not once
        for each reference.
        """
        unbiased, single = weights.new_zeros(1, 1, _POSITIONS), torch.ones_like(weights[:, :1])
        each = coattention(keys.flatten(1, 2), query[:, None], self.identity, unbiased, single)
        return _mean_over_references(each.unflatten(1, (-1, _POSITIONS)), weights)[..., :_POSITIONS]


class Cafcn(Network):
    input_size = 224
    bank_capacity = 16

    def __init__(self, spec: CafcnSpec | None = None, pretrained: bool = False) -> None:
        super().__init__()
        self.spec = spec = spec or CafcnSpec()
        self.normalise = Normalise()
        self.backbone = Vgg16(pretrained and spec.narrowing == 1, spec.narrowing)
        width = _WIDTH // spec.narrowing
        self.conv1 = _layer(2 * width, 4 * width, 7, spec)
        self.conv2 = _layer(4 * width, 4 * width, 1, spec)
        self.conv3 = _layer(4 * width, width, 1, spec)
        if spec.co_attention:
            self.attention = CoAttentionModule(width, spec)
        if spec.merging:
            self.conv4 = _layer(2 * width, width, 7, spec)
            self.conv5 = _layer(width, width, 1, spec)
        self.conv6 = _layer((1 + spec.merging) * width, width, 1, spec)
        # VGG16's pooled maps are several times unit scale: the gains keep the skips from drowning the deep path,
        # and the small last weight keeps the first logits near 0.
        self.deconv7 = _deconvolution(width, 2 * width, 2, gain=4)
        self.deconv8 = _deconvolution(2 * width, width, 2, gain=2)
        self.deconv9 = _deconvolution(width, 1, 8, gain=0.5)
        self.classify = nn.Conv2d(1, 1, 1)
        nn.init.constant_(self.classify.weight, 0.1)
        nn.init.zeros_(self.classify.get_parameter("bias"))

    def pair(self, pixels: Tensor) -> Tensor:
        """The paper's own interface: two pictures, uint8 [2, 224, 224, 3], to their masks [2, 224, 224]."""
        summaries, features = self.encode(pixels)
        other = torch.ones(2, 1, device=pixels.device)
        return self.decode(features, self.make_bank(summaries.flip(0)[:, None], other), other).logits.sigmoid()[:, 0]

    def encode(self, pixels: Tensor) -> tuple[Tensor, Tensors]:
        return self.project(self.trunk(self.normalise(pixels)))

    def trunk(self, image: Tensor) -> Tensors:
        return tuple(self.backbone(image)[1][2:])

    def project(self, trunk: Tensors) -> tuple[Tensor, Tensors]:
        pool3, pool4, pool5 = trunk
        x = self.conv3(self.conv2(self.conv1(pool5)))
        return _as_tokens(x), (x, pool4, pool3)

    def make_bank(self, summaries: Tensor, valid: Tensor) -> Tensors:
        y = summaries * valid[:, :, None, None].to(summaries.dtype)
        if not self.spec.co_attention:
            return (y,)
        return self.attention.g(y), self.attention.h2(y), *([y] if self.spec.merging else [])

    def decode(self, features: Tensors, bank: Tensors, weights: Tensor) -> Decoded:
        own, pool4, pool3 = features
        x_weighted, y_weighted, heat = self._weigh(_as_tokens(own), bank, weights)
        merged = _as_map(x_weighted)
        if self.spec.merging:
            consistent = self.conv5(self.conv4(torch.cat([merged, _as_map(y_weighted)], 1)))
            merged = torch.cat([consistent, merged], 1)
        logits = self.enlarge(self.conv6(merged), pool4, pool3)
        return Decoded(logits, logits.amax((1, 2, 3)), heat.reshape(-1, 1, _GRID, _GRID))

    def enlarge(self, deep: Tensor, pool4: Tensor, pool3: Tensor) -> Tensor:
        return self._predict(self.deconv8(self.deconv7(deep) + pool4) + pool3)

    def _weigh(self, x: Tensor, bank: Tensors, weights: Tensor) -> Tensors:
        """The picture's weighted features, the mean of its references' (for merging), and its heat map."""
        if not self.spec.co_attention:
            y = _mean_over_references(bank[0], weights)
            return x, y, (unit(x) * unit(y.mean(1, keepdim=True))).sum(-1).clamp(0, 1)
        module, query = self.attention, self.attention.f(x)
        looked_at = module.look_back(query, bank[0], weights)
        y = module.gamma[1] * (looked_at @ module.h1(x))
        if self.spec.merging:
            y = y + _mean_over_references(bank[2], weights)
        heat = looked_at.sum(1)
        return module.weigh_picture(x, query, bank[0], bank[1], weights), y, heat / heat.amax(1, keepdim=True)

    def _predict(self, x: Tensor) -> Tensor:
        if not self.training:
            return self.classify(self.deconv9(x))
        enlarged = deconvolve(x, self.deconv9.weight, stride=8, padding=4) + self.get_parameter("deconv9.bias")
        return enlarged * self.classify.weight + self.get_parameter("classify.bias")

    def loss(self, batch: Batch) -> Tensor:
        encoded = self.project(batch.trunk) if batch.trunk else None
        return weighted_entropy(self.predict(batch, encoded).logits, batch.common, batch.present.float())


def weighted_entropy(logits: Tensor, truth: Tensor, counted: Tensor) -> Tensor:
    """Equation 6, over the pictures that `counted` [B] marks: the paper has no picture without the object."""
    logits = logits.float()
    gains = (1 - _ETA) * truth * F.logsigmoid(logits) + _ETA * (1 - truth) * F.logsigmoid(-logits)
    return -(gains.mean((1, 2, 3)) * counted).sum() / counted.sum().clamp_min(1)
