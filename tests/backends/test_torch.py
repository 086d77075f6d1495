"""The rewritten networks of `--backend torch`, against the networks as they are trained."""

import copy
from contextlib import closing

import numpy as np
import pytest

pytest.importorskip("timm")

import torch
from torch import nn

from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cuda.device_runner import DeviceRunner
from cafcn_deploy.backends.cuda.gpu import why_kernel_unavailable
from cafcn_deploy.engine.probe import probe_pixels
from cafcn_training.models import build_network
from cafcn_training.models.coattention import coattention, computed_by
from cafcn_training.recipe import CafcnSpec, EdgeSpec, IcnetSpec
from cafcn_training.torch_backend.convolution import FusedConv, Tuner
from cafcn_training.torch_backend.devices import CudaDevice, HostDevice
from cafcn_training.torch_backend.fusion import fuse
from cafcn_training.torch_backend.programs import NetworkPrograms

SPECS = {"edge": EdgeSpec(), "cafcn": CafcnSpec(), "icnet": IcnetSpec(saliency=EdgeSpec())}
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")]


@torch.no_grad()
def stirred(name):
    """Fresh layers hide mistakes: their norms do nothing, and their attention is switched off."""
    torch.manual_seed(0)
    network = build_network(SPECS[name], pretrained=False).eval()
    for module in network.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.running_mean.normal_(0, 0.1), module.running_var.uniform_(1, 2), module.bias.normal_(0, 0.1)
    if name == "cafcn":
        network.attention.gamma.fill_(0.5)
    return network


@pytest.mark.parametrize(
    ("name", "on_gpu"),
    [*((name, False) for name in SPECS), *(pytest.param(name, True, marks=needs_gpu) for name in ("cafcn", "icnet"))],
)
@torch.no_grad()
def test_gives_the_networks_own_maps(name, on_gpu):
    network = stirred(name)
    pixels, weights = probe_pixels(network.input_size)[:1], torch.ones(1, network.bank_capacity)
    summary, features = network.encode(torch.from_numpy(pixels))
    summaries = summary[:, None].repeat_interleave(network.bank_capacity, 1)
    expected = network.decode(features, network.make_bank(summaries, weights), weights)
    variant = Variant(
        "torch", "fp16" if on_gpu else "fp32", "native" if why_kernel_unavailable() or not on_gpu else "plugin"
    )
    device = CudaDevice() if on_gpu else HostDevice()
    with closing(DeviceRunner(device, lambda: NetworkPrograms(network, variant, {}, on_gpu), 1)) as runner:
        bank = runner.make_bank({"summaries": summaries.numpy(), "valid": weights.numpy()})
        maps = runner.decode(encoded := runner.encode(pixels), bank, weights.numpy())
        tolerance = 2e-2 if on_gpu else 1e-4
        assert np.linalg.norm(runner.summaries(encoded) - summary.numpy()) <= tolerance * float(summary.norm())
    assert np.abs(maps.mask - expected.logits[:, 0].sigmoid().numpy()).mean() <= tolerance


@torch.no_grad()
def test_every_route_of_every_layer_agrees_and_no_norm_is_left():
    network = stirred("edge")
    fused, tried = copy.deepcopy(network), set()
    fuse(fused, torch.float32, Tuner({}, None))
    assert not any(isinstance(module, nn.BatchNorm2d | nn.Conv2d) for module in fused.modules())

    def compare(layer, inputs, output):
        x, skip = (*inputs, None)[:2]
        for name, route in layer.routes().items():
            torch.testing.assert_close(route(x, skip), output, atol=1e-4, rtol=1e-4)
            tried.add((name, layer.relu, skip is not None))

    for module in fused.modules():
        if isinstance(module, FusedConv):
            module.register_forward_hook(compare)
    pixels = torch.from_numpy(probe_pixels(64)[:2])
    torch.testing.assert_close(fused.encode(pixels), network.encode(pixels), atol=1e-3, rtol=1e-3)
    assert tried >= {("matmul", True, False), ("matmul", False, False), ("matmul", True, True)}


def test_another_operator_lasts_only_for_its_block():
    inputs = [torch.ones(shape) for shape in [(1, 2, 4), (1, 1, 3, 4), (1, 1, 3, 5), (1, 1, 3), (1, 1)]]
    with computed_by(lambda query, *_: query):
        assert coattention(*inputs) is inputs[0]
    assert coattention(*inputs).shape == (1, 2, 5)
