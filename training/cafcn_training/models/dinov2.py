"""DINOv2-S, with the parameter names of its published weights so that graphs can read that file in place."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_deploy.bundle.manifest import Download

PUBLISHED = Download(
    repository="facebook/dinov2-small",
    file="model.safetensors",
    sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
)
WIDTH, PATCH, _HEADS, _DEPTH, _TRAINED_GRID = 384, 14, 6, 12, 37


def _group(**children: nn.Module) -> nn.ModuleDict:
    return nn.ModuleDict(children)


class _Scale(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lambda1 = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return x * self.lambda1


class _Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH, eps=1e-6), nn.LayerNorm(WIDTH, eps=1e-6)
        self.layer_scale1, self.layer_scale2 = _Scale(), _Scale()
        projections = {name: nn.Linear(WIDTH, WIDTH) for name in ("query", "key", "value")}
        self.attention = _group(attention=_group(**projections), output=_group(dense=nn.Linear(WIDTH, WIDTH)))
        self.mlp = _group(fc1=nn.Linear(WIDTH, 4 * WIDTH), fc2=nn.Linear(4 * WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm1(x)
        query, key, value = (
            project(normed).unflatten(2, (_HEADS, -1)).transpose(1, 2)
            for project in self.attention["attention"].children()
        )
        if x.is_cpu:  # twice as quick there, and the pattern that runtimes recognise in an export
            mixed = (query @ key.transpose(2, 3) * (WIDTH // _HEADS) ** -0.5).softmax(-1) @ value
        else:
            mixed = F.scaled_dot_product_attention(query, key, value)
        x = x + self.layer_scale1(self.attention.get_submodule("output.dense")(mixed.transpose(1, 2).flatten(2)))
        out: Tensor = x + self.layer_scale2(self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x)))))
        return out


class _Embeddings(nn.Module):
    positions: Tensor

    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.cls_token = nn.Parameter(torch.zeros(1, 1, WIDTH))
        self.mask_token = nn.Parameter(torch.zeros(1, WIDTH))
        self.position_embeddings = nn.Parameter(torch.zeros(1, 1 + _TRAINED_GRID**2, WIDTH))
        self.patch_embeddings = _group(projection=nn.Conv2d(3, WIDTH, PATCH, PATCH))
        self.register_buffer("positions", torch.zeros(1, 1 + grid**2, WIDTH), persistent=False)
        self.register_load_state_dict_post_hook(lambda module, _: module.fit_positions())

    def fit_positions(self) -> None:
        trained = self.position_embeddings.detach()
        square = trained[:, 1:].transpose(1, 2).unflatten(2, (_TRAINED_GRID, _TRAINED_GRID))
        fitted = F.interpolate(square, size=self.grid, mode="bicubic").flatten(2).transpose(1, 2)
        self.positions.copy_(torch.cat([trained[:, :1] + self.cls_token.detach(), fitted], dim=1))

    def forward(self, image: Tensor) -> Tensor:
        patches = self.patch_embeddings["projection"](image).flatten(2).transpose(1, 2)
        return F.pad(patches, (0, 0, 1, 0)) + self.positions


class Dinov2(nn.Module):
    def __init__(self, grid: int) -> None:
        super().__init__()
        self.grid = grid
        self.embeddings = _Embeddings(grid)
        self.encoder = _group(layer=nn.ModuleList(_Layer() for _ in range(_DEPTH)))
        self.layernorm = nn.LayerNorm(WIDTH, eps=1e-6)
        self.requires_grad_(False)

    def forward(self, image: Tensor) -> list[Tensor]:
        """Patch features after every third layer, each [B, WIDTH, grid, grid]."""
        x = self.embeddings(F.interpolate(image, size=self.grid * PATCH, mode="bilinear"))
        taps = []
        for depth, layer in enumerate(self.encoder["layer"].children(), start=1):
            x = layer(x)
            if depth % 3 == 0:
                tap = self.layernorm(x) if depth == _DEPTH else F.layer_norm(x, (WIDTH,))
                taps.append(tap[:, 1:].transpose(1, 2).unflatten(2, (self.grid, self.grid)))
        return taps
