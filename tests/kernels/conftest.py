"""Inputs and tolerances that the emulated and the GPU tests share."""

import numpy as np
import pytest

from cafcn_kernels.reference import coattention


@pytest.fixture(autouse=True, scope="module")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CAFCN_CACHE", str(tmp_path_factory.getbasetemp() / "kernel-cache"))
        yield


def _draw(problem, batches, masking="none"):
    """Seeded inputs. `masking` says how hostile they are."""
    p, r, m, d, c = problem.queries, problem.references, problem.keys, problem.depth, problem.channels
    rng = np.random.default_rng([p, r, m, d, c, *batches])
    shapes = [(p, d), (r, m, d), (r, m, c), (r, m)]
    q, k, v, bias = (rng.standard_normal((b, *shape)) for b, shape in zip(batches, shapes, strict=False))
    q *= 2 / np.sqrt(d)
    weights = rng.uniform(0.2, 2, (batches[4], r))
    if masking == "padded":
        bias[..., 1:] = np.where(rng.random(bias[..., 1:].shape) < 0.4, -1e4, bias[..., 1:])
        weights[:, 1::2] = 0
        k[:, 1::2], v[:, 1::2], bias[:, 1::2] = np.nan, np.inf, np.nan
    elif masking == "infinite":
        bias[..., : m * 3 // 4] = -np.inf
        bias[0, 0] = -np.inf
    elif masking == "weightless":
        weights[0] = 0
        v[0] = np.nan if batches[2] == batches[4] else v[0]
    elif masking == "large":  # logits beyond FP16's range, and whole, so that they are exact
        q, k, bias = np.round(q * np.sqrt(d)) * 128, np.round(k) * 256, np.round(bias)
    dtype = np.float16 if problem.half else np.float32
    return [*(x.astype(dtype) for x in (q, k, v)), bias.astype(np.float32), weights.astype(np.float32)]


def _assert_right(out, inputs):
    expected = coattention(*inputs)
    assert out.shape == expected.shape
    tolerance = 1.5e-3 if out.dtype == np.float16 else 5e-5
    np.testing.assert_allclose(out, expected, 0, tolerance * np.abs(expected).max(), equal_nan=False)


@pytest.fixture
def draw():
    return _draw


@pytest.fixture
def assert_right():
    return _assert_right
