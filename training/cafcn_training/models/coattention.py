"""The one co-attention operator. docs/kernel.md defines it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

MASKED = -1e4
"""The bias that hides a position. It is finite, so a row with nothing left still has a softmax."""

Operator = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]
_operator: ContextVar[Operator | None] = ContextVar("operator", default=None)


@contextmanager
def computed_by(operator: Operator) -> Iterator[None]:
    """On this thread, hand every call of `coattention` to another implementation."""
    token = _operator.set(operator)
    try:
        yield
    finally:
        _operator.reset(token)


def coattention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean over R of softmax(Q Kᵀ + bias) V. A leading dimension of 1 is shared by the batch.

    Q [B, P, d], K [B, R, M, d], V [B, R, M, c], bias [B, R, M] and weights [B, R] give [B, P, c].
    """
    inputs = (query, key, value, bias, weights)
    if torch.onnx.is_in_onnx_export():
        # Shared inputs have a plain 1 here, and the others the symbolic batch size.
        batch = next((t.shape[0] for t in inputs if not isinstance(t.shape[0], int)), query.shape[0])
        shape = (batch, query.shape[1], value.shape[3])
        return torch.onnx.ops.symbolic("cafcn::CoAttention", inputs, dtype=query.dtype, shape=shape, version=1)
    if not torch.compiler.is_compiling() and (operator := _operator.get()):
        return operator(*inputs)
    mixed = torch.is_autocast_enabled(query.device.type)
    q, k, v = (one if mixed else one.float() for one in (query, key, value))
    logits = (q[:, None] @ k.transpose(2, 3)).float() + bias.float()[:, :, None]
    shares = weights.float() / weights.float().sum(1, keepdim=True).clamp_min(1e-20)
    return ((logits.softmax(-1) @ v) * shares[:, :, None, None]).sum(1).to(query.dtype)
