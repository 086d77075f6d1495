"""One set of checks for every back end and precision that runs here."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from importlib.util import find_spec

import numpy as np
import pytest

from cafcn_deploy.backends import RUNTIMES, installed, runtime
from cafcn_deploy.backends.base import Variant, pad_bank, reference_weights
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine.check import compare, predict
from cafcn_deploy.engine.probe import probe_groups, probe_pixels
from cafcn_deploy.engine.trial import write_engine
from cafcn_deploy.errors import BackendError

BUNDLE = open_bundle("edge")
MANIFEST = BUNDLE.manifest
THREADS = 4
GROUPS = probe_groups(MANIFEST.input_size)
TIGHTER = {"fp32": 1e-4, "fp16": 5e-3}
"""Mean differences for the precisions that should do far better than the check asks."""


def variants_here():
    found = []
    for name in dict.fromkeys([*installed(), *(["torch"] if find_spec("timm") else [])]):
        marks = [pytest.mark.gpu] if RUNTIMES[name].for_gpus and name in installed() else []
        with suppress(BackendError):
            for variant in runtime(name).variants():
                found.append(pytest.param(variant, marks=marks, id=f"{name}-{variant.precision}-{variant.attention}"))
    return found


def opened(variant, folder, bundle=BUNDLE):
    write_engine(bundle, variant, folder)
    return closing(runtime(variant.backend).load(folder, variant, bundle, THREADS))


@pytest.fixture(scope="module")
def pixels():
    return probe_pixels(MANIFEST.input_size)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    with opened(Variant("onnxruntime", "fp32"), tmp_path_factory.mktemp("reference")) as backend:
        return predict(backend, MANIFEST, GROUPS)


@pytest.fixture(scope="module", params=variants_here())
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def backend(variant, tmp_path_factory):
    with opened(variant, tmp_path_factory.mktemp("engine")) as backend:
        yield backend


def test_passes_the_check_against_another_runtimes_fp32(backend, variant, expected):
    agreement = compare(expected, predict(backend, MANIFEST, GROUPS))
    assert not agreement.faults()
    assert agreement.difference <= TIGHTER.get(variant.precision, 1)


def test_a_batch_gives_each_picture_its_own_result(backend, variant, pixels):
    """Without a GPU, `torch` takes batches through the GPUs' own runner."""
    if backend.batch_size == 1:
        pytest.skip("it takes one picture at a time")
    single = predict(backend, MANIFEST, [pixels])
    for batch in (3, backend.batch_size):  # 3 is padded to 4, and leaves a call of 2
        agreement = compare(single, predict(backend, MANIFEST, [pixels], batch))
        assert not agreement.faults() and agreement.worst_difference <= 10 * TIGHTER.get(variant.precision, 0.005)


def test_threads_get_their_own_results(backend, pixels):
    def bank_of(pictures):
        summaries = [backend.summaries(backend.encode(picture[None]))[0] for picture in pictures]
        return backend.make_bank(pad_bank(summaries, MANIFEST))

    banks, weights = [bank_of(pixels[:2]), bank_of(pixels[6:])], reference_weights(2, [None], MANIFEST)

    def mask(index):
        return backend.decode(backend.encode(pixels[index % 3][None]), banks[index % 2], weights).mask

    alone = [mask(index) for index in range(6)]
    assert not np.array_equal(alone[0], alone[3]), "the bank must matter"
    with ThreadPoolExecutor(2 * THREADS) as pool:
        for index, result in enumerate(pool.map(mask, range(12))):
            np.testing.assert_array_equal(result, alone[index % 6])


def test_the_caller_owns_what_it_gets(backend, pixels):
    features = backend.encode(pixels[:1])
    summaries = backend.summaries(features)
    bank, weights = backend.make_bank(pad_bank(list(summaries), MANIFEST)), reference_weights(1, [0], MANIFEST)
    arrays = [summaries, *backend.decode(features, bank, weights)]
    copies = [array.copy() for array in arrays]
    for picture in pixels[1 : 2 + THREADS]:
        backend.decode(backend.encode(picture[None]), bank, weights)
    for array, copy in zip(arrays, copies, strict=True):
        assert array.dtype == np.float32 and len(array) == 1 and np.isfinite(array).all()
        np.testing.assert_array_equal(array, copy)
    np.testing.assert_array_equal(backend.decode(features, bank, weights).mask, arrays[1])


@pytest.fixture(scope="module")
def expected_matches(tmp_path_factory):
    with opened(Variant("onnxruntime", "fp32"), tmp_path_factory.mktemp("reference"), BUNDLE.matcher) as backend:
        return predict(backend, BUNDLE.matcher.manifest, GROUPS[-2:])


def test_runs_the_matcher(variant, expected_matches, tmp_path):
    with opened(variant, tmp_path, BUNDLE.matcher) as backend:
        found = predict(backend, BUNDLE.matcher.manifest, GROUPS[-2:], backend.batch_size)
    agreement = compare(expected_matches, found)
    assert not agreement.faults() and agreement.difference <= TIGHTER.get(variant.precision, 1)
