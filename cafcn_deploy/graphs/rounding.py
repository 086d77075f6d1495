"""Rounds a layer's weights to integers so that its output, and not each weight, stays closest (as GPTQ does)."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import NodeProto

from cafcn_deploy.graphs.editing import attributes
from cafcn_deploy.types import Array

_MOST_INPUTS = 2048  # of one output; the work grows with the cube
_MOST_ROWS = 512  # of one picture
_DAMPING = 0.03  # a few pictures do not show every direction that an input can take


def can_fit(node: NodeProto, weight_shape: tuple[int, ...]) -> bool:
    """Whether `input_moments` reads this layer."""
    if node.op_type == "MatMul":
        return len(weight_shape) == 2 and weight_shape[0] <= _MOST_INPUTS
    own = attributes(node)
    plain = own.get("auto_pad", b"NOTSET") == b"NOTSET" and set(own.get("dilations", [1])) == {1}
    return (
        node.op_type == "Conv" and plain and len(weight_shape) == 4 and np.prod(weight_shape[1:]).item() <= _MOST_INPUTS
    )


def input_moments(node: NodeProto, weight_shape: tuple[int, ...], value: Array) -> Array:
    """XᵀX of the vectors that the layer multiplies in one picture, as [groups, inputs, inputs]."""
    if node.op_type == "MatMul":
        rows = value.reshape(1, -1, weight_shape[0])
    else:
        own = attributes(node)
        top, left, bottom, right = own.get("pads", [0] * 4)
        down, across = own.get("strides", [1, 1])
        padded = np.pad(value[0], [(0, 0), (top, bottom), (left, right)])
        windows = sliding_window_view(padded, weight_shape[2:], (1, 2))[:, ::down, ::across]  # type: ignore[call-overload]
        skip = int(np.ceil(np.sqrt(windows.shape[1] * windows.shape[2] / _MOST_ROWS)))
        windows = windows[:, skip // 2 :: skip, skip // 2 :: skip]
        grouped = windows.reshape(own.get("group", 1), -1, *windows.shape[1:]).transpose(0, 2, 3, 1, 4, 5)
        rows = grouped.reshape(len(grouped), -1, int(np.prod(weight_shape[1:])))
    return np.asarray(rows.transpose(0, 2, 1) @ rows)


def round_weights(steps: Array, limit: int, moments: Array) -> Array:
    """`steps` is [outputs, ...], in units of the scale. Each weight makes up for the errors of those before it."""
    groups, inputs, _ = moments.shape
    exact = np.ascontiguousarray(steps.reshape(groups, -1, inputs).transpose(0, 2, 1))
    energies = np.einsum("gii->gi", moments)
    damping = _DAMPING * (energies + 0.2 * energies.mean(1, keepdims=True)) + 1e-9
    lower = np.linalg.cholesky(moments + damping[:, :, None] * np.eye(inputs))
    feedback = np.ascontiguousarray((lower / np.einsum("gii->gi", lower)[:, None]).transpose(0, 2, 1), np.float32)
    rounded, errors = np.empty_like(exact), np.empty_like(exact)
    for index in reversed(range(inputs)):
        owed = feedback[:, index, None, index + 1 :] @ errors[:, index + 1 :]
        rounded[:, index] = np.rint(exact[:, index] + owed[:, 0]).clip(-limit, limit)
        errors[:, index] = exact[:, index] - rounded[:, index]
    return rounded.transpose(0, 2, 1).reshape(steps.shape)
