"""A convolution with its bias, skip and ReLU, by whichever route is fastest on this GPU."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cafcn_training.torch_backend.recorder import Recorder

_AGREEMENT = 1e-2


class Tuner:
    """Fills `routes` by timing each layer when it first runs. Without a recorder, it times nothing."""

    def __init__(self, routes: dict[str, str], recorder: Recorder | None) -> None:
        self.routes, self.recorder = routes, recorder
        self.zeros: dict[tuple[int, ...], Tensor] = {}

    def choose(self, layer: "FusedConv", x: Tensor, skip: Tensor | None) -> str:
        traits = [*layer.weight.shape, *layer.stride, *x.shape[1:], layer.relu, layer.bias is None, skip is None]
        key = f"{'single' if len(x) == 1 else 'batch'} {traits}"
        if key not in self.routes and self.recorder:
            self.routes[key] = _fastest(self.recorder, {n: partial(f, x, skip) for n, f in layer.routes().items()})
        return self.routes.get(key, "plain")


def _fastest(recorder: Recorder, routes: dict[str, Callable[[], Tensor]]) -> str:
    expected, right = routes["plain"]().float(), []
    for name, route in routes.items():
        with suppress(RuntimeError):  # cuDNN does not fuse every shape
            if name == "plain" or (route().float() - expected).norm() <= _AGREEMENT * expected.norm():
                right.append(name)
    return min(right, key=lambda name: recorder.milliseconds(routes[name])) if len(right) > 1 else "plain"


class FusedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d, weight: Tensor, bias: Tensor | None, relu: bool, tuner: Tuner) -> None:
        super().__init__()
        self.weight, self.bias = weight.contiguous(memory_format=torch.channels_last), bias
        self.relu, self.tuner = relu, tuner
        self.stride, self.dilation, self.groups = conv.stride, conv.dilation, conv.groups
        self.padding = tuple(map(int, conv.padding))
        self.pointwise = (conv.kernel_size, conv.stride, conv.padding, conv.groups) == ((1, 1), (1, 1), (0, 0), 1)

    def forward(self, x: Tensor, skip: Tensor | None = None) -> Tensor:
        x, skip = self._fitted(x), None if skip is None else self._fitted(skip)
        return self.routes()[self.tuner.choose(self, x, skip)](x, skip)

    def routes(self) -> dict[str, Callable[[Tensor, Tensor | None], Tensor]]:
        routes: dict[str, Callable[[Tensor, Tensor | None], Tensor]] = {"plain": self._plain}
        if self.pointwise and self.bias is not None:
            routes["matmul"] = self._matmul
        if self.relu and self.bias is not None and self.weight.is_cuda:
            routes["cudnn"] = self._cudnn
        return routes

    def _fitted(self, x: Tensor) -> Tensor:
        return x.to(self.weight.dtype, memory_format=torch.channels_last).contiguous(memory_format=torch.channels_last)

    def _plain(self, x: Tensor, skip: Tensor | None) -> Tensor:
        return self._finish(F.conv2d(x, self.weight, self.bias, *self._geometry()), skip, self.relu)

    def _matmul(self, x: Tensor, skip: Tensor | None) -> Tensor:
        """cuBLAS adds the bias, and can apply the ReLU, in the product's own kernel."""
        assert self.bias is not None
        rows, activates = x.permute(0, 2, 3, 1), self.relu and skip is None
        multiply = torch._addmm_activation if activates else torch.addmm
        product = multiply(self.bias, rows.flatten(0, 2), self.weight.flatten(1).T)
        y = product.unflatten(0, rows.shape[:3]).permute(0, 3, 1, 2)
        return self._finish(y, skip, self.relu and not activates)

    def _cudnn(self, x: Tensor, skip: Tensor | None) -> Tensor:
        # PyTorch's form without a skip adds 0 times uninitialised memory, which may hold NaN.
        skip = self._zeros(x) if skip is None else skip
        return torch.cudnn_convolution_add_relu(x, self.weight, skip, 1.0, self.bias, *self._geometry())

    def _zeros(self, x: Tensor) -> Tensor:
        sides = zip(x.shape[2:], self.weight.shape[2:], self.stride, self.padding, self.dilation, strict=True)
        shape = (len(x), len(self.weight), *((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides))
        if shape not in self.tuner.zeros:
            self.tuner.zeros[shape] = self._fitted(x.new_zeros(shape))
        return self.tuner.zeros[shape]

    def _geometry(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...], int]:
        return self.stride, self.padding, self.dilation, self.groups

    @staticmethod
    def _finish(y: Tensor, skip: Tensor | None, relu: bool) -> Tensor:
        y = y if skip is None else y.add_(skip)
        return y.relu_() if relu else y
