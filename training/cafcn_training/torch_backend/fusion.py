"""Rewrites a network for inference, with as few kernels as it takes: at batch 1, their number is the latency."""

import torch
from torch import Tensor, nn

from cafcn_training.models.layers import Block
from cafcn_training.models.voter import Voter
from cafcn_training.torch_backend.convolution import FusedConv, Tuner


@torch.no_grad()
def fuse(module: nn.Module, dtype: torch.dtype, tuner: Tuner) -> None:
    """In place. The module must already be on its device."""
    for name, child in list(module.named_children()):
        if isinstance(child, Voter):  # the bank is made in FP32
            continue
        fuse(child, dtype, tuner)
        if isinstance(child, nn.Linear | nn.ConvTranspose2d):
            child.to(dtype)
        elif isinstance(child, Block):
            setattr(module, name, _FusedBlock(child))
    _fuse_children(module, dtype, tuner)
    if hasattr(module, "dw_start"):  # MobileNetV4's block
        first, second = (_convolutions(module.get_submodule(name)) for name in ("dw_start", "pw_exp"))
        if first and second:
            _carry_bias(first[0], second[0])


def _fuse_children(parent: nn.Module, dtype: torch.dtype, tuner: Tuner) -> None:
    """A batch norm that is declared right after a convolution is taken to act on its output."""
    children = list(parent.named_children())
    for index, (name, conv) in enumerate(children):
        if type(conv) is not nn.Conv2d or conv.padding_mode != "zeros" or isinstance(conv.padding, str):
            continue
        weight: Tensor = conv.weight.detach()
        bias = None if conv.bias is None else conv.bias.detach()
        # An identity stands where a norm was folded in before.
        later = [child for child in children[index + 1 :] if not isinstance(child[1], nn.Identity)]
        relu = False
        if later and isinstance(norm := later[0][1], nn.BatchNorm2d):
            weight, bias = _folded(conv, norm)
            activation = getattr(norm, "act", nn.Identity())  # timm's norms hold theirs
            relu = isinstance(activation, nn.ReLU)
            setattr(parent, later.pop(0)[0], nn.Identity() if relu else activation)
        if isinstance(parent, nn.Sequential) and later and isinstance(later[0][1], nn.ReLU):
            relu = True
            setattr(parent, later[0][0], nn.Identity())
        setattr(parent, name, FusedConv(conv, weight.to(dtype), None if bias is None else bias.to(dtype), relu, tuner))


def _folded(conv: nn.Conv2d, norm: nn.BatchNorm2d) -> tuple[Tensor, Tensor]:
    assert norm.running_mean is not None and norm.running_var is not None
    weight, bias = nn.utils.fuse_conv_bn_weights(
        conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
    )
    return weight.detach(), bias.detach()


def _convolutions(module: nn.Module) -> list[FusedConv]:
    return [part for part in module.modules() if isinstance(part, FusedConv)]


def _carry_bias(first: FusedConv, second: FusedConv) -> None:
    """A depthwise layer's bias costs a kernel, and is free in the pointwise layer that follows."""
    if not first.relu and second.pointwise and first.bias is not None and second.bias is not None:
        carried = (second.weight.flatten(1).float() * first.bias.float()).sum(1)
        first.bias, second.bias = None, (second.bias.float() + carried).to(second.bias.dtype)


class _FusedBlock(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.spread, self.expand, self.project = _convolutions(block)
        self.project.relu = True
        _carry_bias(self.spread, self.expand)

    def forward(self, x: Tensor) -> Tensor:
        return self.project(self.expand(self.spread(x)), x)
