"""Moves batch norms' scales into their convolutions for a bundle, and out again for a long training."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn


@torch.no_grad()
def fold_batch_norms(network: nn.Module, run: Callable[[], object]) -> None:
    """So that PyTorch and ONNX can share the weights. `run` passes some pictures through the network."""
    for convolution, norm, running_mean, running_var, _ in _pairs(network, run):
        scale = norm.weight * torch.rsqrt(running_var + norm.eps)
        # What is left of the norm scales by 1/√(1 + eps), which is lost in rounding to FP16.
        _scale(convolution, scale)
        norm.bias.sub_(running_mean * scale)
        norm.weight.fill_(1)
        running_mean.zero_()
        running_var.fill_(1)


@torch.no_grad()
def unfold_batch_norms(network: nn.Module, run: Callable[[], object]) -> None:
    """Give each filter the length 1, and each norm the statistics of `run`'s pictures. The results stay as they are."""
    for convolution, norm, running_mean, running_var, (variance, mean) in _pairs(network, run):
        scale = norm.weight * torch.rsqrt(running_var + norm.eps)
        lengths = convolution.weight.flatten(1).norm(dim=1).clamp_min(1e-3)
        _scale(convolution, 1 / lengths)
        norm.bias.add_((mean - running_mean) * scale)
        running_mean.copy_(mean / lengths)
        running_var.copy_(variance / lengths**2)
        norm.weight.copy_(scale * lengths * (running_var + norm.eps).sqrt())


def _scale(convolution: nn.Conv2d, scale: Tensor) -> None:
    convolution.weight.mul_(scale[:, None, None, None])
    if convolution.bias is not None:
        convolution.bias.mul_(scale)


def _pairs(
    network: nn.Module, run: Callable[[], object]
) -> Iterator[tuple[nn.Conv2d, nn.BatchNorm2d, Tensor, Tensor, tuple[Tensor, Tensor]]]:
    """Each convolution that feeds a norm; that norm, with its mean and variance; and the variance and mean it met."""
    latest: list[tuple[nn.Conv2d, Tensor]] = []
    pairs: dict[nn.BatchNorm2d, tuple[nn.Conv2d, tuple[Tensor, Tensor]]] = {}

    def watch(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(module, nn.BatchNorm2d) and latest and latest[0][1] is inputs[0]:
            pairs[module] = latest[0][0], torch.var_mean(inputs[0], (0, 2, 3))
        latest[:] = [(module, output)] if isinstance(module, nn.Conv2d) else []

    watched = [module for module in network.modules() if isinstance(module, nn.Conv2d | nn.BatchNorm2d)]
    hooks = [module.register_forward_hook(watch) for module in watched]
    run()
    for hook in hooks:
        hook.remove()
    for norm, (convolution, met) in pairs.items():
        assert norm.running_mean is not None and norm.running_var is not None
        yield convolution, norm, norm.running_mean, norm.running_var, met
