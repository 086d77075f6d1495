"""The operator in NumPy float64: the ground truth for the kernel."""

import numpy as np
from numpy.typing import ArrayLike, NDArray


def coattention(q: ArrayLike, k: ArrayLike, v: ArrayLike, bias: ArrayLike, weights: ArrayLike) -> NDArray[np.float64]:
    """The weighted mean over references of `softmax(Q Kᵀ + bias) V`.

    A reference of weight 0 is ignored, whatever it holds. One whose bias is all -inf attends to zeros.
    """
    queries, keys, values, offsets, shares = (np.asarray(x, np.float64) for x in (q, k, v, bias, weights))
    with np.errstate(invalid="ignore"):  # ignored references may hold NaN and infinities
        logits = queries[:, None] @ keys.swapaxes(-1, -2) + offsets[:, :, None]
        peak = np.maximum(logits.max(-1, keepdims=True), np.finfo(np.float64).min)
        exponentials = np.exp(logits - peak)
        attended = exponentials / np.maximum(exponentials.sum(-1, keepdims=True), 1) @ values
        shares = shares[:, :, None, None]
        weighted = np.where(shares != 0, shares * attended, 0).sum(1)
    total = shares.sum(1)
    return np.asarray(weighted / np.where(total != 0, total, 1))
