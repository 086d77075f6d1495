"""The optimiser and its schedule."""

import math

import torch

from cafcn_deploy.errors import InputError
from cafcn_training.models import Network
from cafcn_training.models.similarity import SimilarityNetwork
from cafcn_training.recipe import Optimiser, Recipe
from cafcn_training.train.soap import Soap

_WARM_UP = 0.03


def freeze(network: Network, recipe: Recipe) -> None:
    network.backbone.requires_grad_(recipe.optimiser.backbone_rate > 0)
    for parameter in network.parameters():
        if recipe.optimiser.wide_rate == 0 and _is_wide(parameter):
            parameter.requires_grad_(False)
    if recipe.trains != "all":
        if not isinstance(network, SimilarityNetwork):
            raise InputError(f'trains = "{recipe.trains}" needs a network of kind "edge" or "large"')
        network.requires_grad_(False)
        (network.matcher if network.matcher and recipe.trains == "matcher" else network.head()).requires_grad_()


def make_optimiser(network: Network, recipe: Recipe) -> torch.optim.Optimizer:
    spec, gentle = recipe.optimiser, [network.backbone]
    if recipe.trains != "all":  # what a head has of the encoder would soon forget the things that it is not shown
        gentle = [part for name, part in network.named_modules() if name.split(".")[-1] in ("context", "embed")]
    pretrained = {id(parameter) for part in gentle for parameter in part.parameters()}
    groups: dict[tuple[float, float], list[torch.Tensor]] = {}
    for parameter in network.parameters():
        if parameter.requires_grad:
            rate = spec.backbone_rate if id(parameter) in pretrained else spec.rate
            if spec.wide_rate is not None and _is_wide(parameter):
                rate = spec.wide_rate
            groups.setdefault((rate, spec.weight_decay if parameter.ndim > 1 else 0), []).append(parameter)
    options = [{"params": p, "peak": rate, "lr": rate, "weight_decay": decay} for (rate, decay), p in groups.items()]
    if spec.name == "sgd":
        return torch.optim.SGD(options, momentum=spec.momentum)
    if spec.name == "soap":
        return Soap(options, spec.momentum)
    kind = torch.optim.AdamW if spec.name == "adamw" else torch.optim.Adam
    return kind(options, betas=(spec.momentum, 0.99 if spec.name == "adamw" else 0.999), fused=True)


def set_rate(optimiser: torch.optim.Optimizer, spec: Optimiser, progress: float, epoch: float) -> None:
    """`progress` runs from 0 to 1 over the training."""
    factor = {
        "cosine": min(1, 0.02 + progress / _WARM_UP) * (1 + math.cos(math.pi * progress)) / 2,
        "constant": 1,
        "tenths": 0.1 ** (epoch // spec.tenth_every_epochs),
    }[spec.schedule]
    for group in optimiser.param_groups:
        group["lr"] = group["peak"] * factor


def _is_wide(parameter: torch.Tensor) -> bool:
    return parameter.shape[-2:] == (7, 7)
