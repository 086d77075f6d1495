"""The reference, on cases small enough to work out on paper."""

import numpy as np
import pytest

from cafcn_kernels.reference import coattention

# Unscaled logits of 0 and log 3 attend 1:3, so the two references give 7 and 30.
Q = [[[np.log(3) / 2, np.log(3) / 2]]]
K = [[[[0, 0], [1, 1]], [[0, 0], [1, 1]]]]
V = [[[[4], [8]], [[0], [40]]]]


@pytest.mark.parametrize(
    ("bias", "weights", "expected"),
    [
        ([[0, 0], [0, 0]], [3, 1], (3 * 7 + 30) / 4),
        ([[0, -1e4], [0, -np.inf]], [1, 1], (4 + 0) / 2),
        ([[0, 0], [-np.inf, -np.inf]], [1, 1], 7 / 2),
        ([[0, 0], [np.nan, np.nan]], [2, 0], 7),
        ([[0, 0], [0, 0]], [0, 0], 0),
    ],
)
def test_known_answers(bias, weights, expected):
    np.testing.assert_allclose(coattention(Q, K, V, [bias], [weights]), [[[expected]]])
