"""SOAP (Vyas et al., 2024): Adam, in the axes along which each weight matrix's gradients vary.

A step costs little beside a small network's passes, and layers without normalisation learn much faster from it.
"""

from typing import Any

import torch
from torch import Tensor

_STEPS_PER_BASIS = 10
_SECOND_MOMENTUM = 0.99


class Soap(torch.optim.Optimizer):
    def __init__(self, groups: list[dict[str, Any]], momentum: float) -> None:
        super().__init__(groups, {"momentum": momentum})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is not None:
                    gradient = parameter.grad.reshape(len(parameter), -1)
                    direction = _direction(self.state[parameter], gradient, group["momentum"])
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    parameter.sub_(direction.view(parameter.shape), alpha=group["lr"])


def _direction(state: dict[str, Tensor], gradient: Tensor, momentum: float) -> Tensor:
    if not state:
        state |= {"step": torch.zeros(()), "mean": torch.zeros_like(gradient), "square": torch.zeros_like(gradient)}
        for side, count in zip(("rows", "columns"), gradient.shape, strict=True):
            state[side] = torch.eye(count, device=gradient.device)
            state[f"{side}_covariance"] = torch.zeros_like(state[side])
    step = int(state["step"].add_(1))
    rows, columns = state["rows"], state["columns"]
    state["mean"].lerp_(gradient, 1 - momentum)
    state["square"].lerp_((rows.T @ gradient @ columns).square(), 1 - _SECOND_MOMENTUM)
    spread = (state["square"] / (1 - _SECOND_MOMENTUM**step)).sqrt() + 1e-8
    turned = (rows.T @ state["mean"] @ columns) / (1 - momentum**step) / spread
    direction = rows @ turned.clamp(-3, 3) @ columns.T
    for axis, (side, matrix) in enumerate({"rows": gradient, "columns": gradient.T}.items()):
        covariance = state[f"{side}_covariance"].lerp_(matrix @ matrix.T, 1 - _SECOND_MOMENTUM)
        if step % _STEPS_PER_BASIS == 0:
            _, basis = torch.linalg.eigh(covariance.double())
            # Each new axis takes its variance from the old axes that it lies along.
            overlap = (basis.float().T @ state[side]).square()
            state["square"] = state["square"] @ overlap.T if axis else overlap @ state["square"]
            state[side] = basis.float().contiguous()
    return direction
