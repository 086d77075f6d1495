"""The builder's work with the runtimes, which it does in child processes: even importing one can crash."""

import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from cafcn_deploy.backends import RUNTIMES, runtime
from cafcn_deploy.backends.base import Backend, Variant, pad_bank, reference_weights
from cafcn_deploy.bundle import Bundle, open_bundle
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.engine.check import predict
from cafcn_deploy.engine.messages import ANSWER, CALIBRATED, JOB, PREDICTIONS, Answer, TrialJob
from cafcn_deploy.engine.record import fingerprint
from cafcn_deploy.errors import CafcnError
from cafcn_deploy.types import Pixels

_TIMING_SECONDS = 0.25


def write_engine(bundle: Bundle, variant: Variant, folder: Path) -> None:
    """The runtime's files alone, unchecked, with the ranges that the folder holds if it holds any."""
    from cafcn_deploy.engine.lowering import lower

    ranges = (folder / CALIBRATED).read_bytes() if (folder / CALIBRATED).exists() else None
    graphs = lower(bundle, variant, ranges) if RUNTIMES[variant.backend].reads_onnx else {}
    runtime(variant.backend).build(graphs, variant, bundle, folder)


def list_variants(folder: str, backend: str) -> None:
    _answer(folder, lambda: Answer(variants=runtime(backend).variants(), uses_gpu=runtime(backend).uses_gpu()))


def try_variant(folder: str) -> None:
    _answer(folder, lambda: _try(msgspec.json.decode(Path(folder, JOB).read_bytes(), type=TrialJob), Path(folder)))


def _answer(folder: str, work: Callable[[], Answer]) -> None:
    try:
        answer = work()
    except (CafcnError, OSError) as error:
        answer = Answer(error=str(error))
    Path(folder, ANSWER).write_bytes(msgspec.json.encode(answer))


def _try(job: TrialJob, workplace: Path) -> Answer:
    bundle, folder = open_bundle(job.model), Path(job.folder)
    bundle = (job.matcher and bundle.matcher) or bundle
    if job.calibration and job.variant.precision == "int8":
        from cafcn_deploy.engine.calibration import calibrate

        ranges = calibrate(bundle, _read_groups(job.calibration))
        (folder / CALIBRATED).write_bytes(msgspec.json.encode(ranges))
    if job.builds:
        write_engine(bundle, job.variant, folder)
    if not job.runs:
        return Answer(fingerprint=fingerprint(job.variant))
    groups = _read_groups(job.pictures)
    with closing(runtime(job.variant.backend).load(folder, job.variant, bundle, threads=1)) as backend:
        # A GPU runs other kernels for a batch than for one picture, so both are checked.
        runs = [predict(backend, bundle.manifest, groups, batch) for batch in sorted({1, backend.batch_size})]
        np.savez(workplace / PREDICTIONS, masks=[run.masks for run in runs], presence=[run.presence for run in runs])
        milliseconds = _latency(backend, bundle.manifest, groups[0][:1])
    return Answer(fingerprint=fingerprint(job.variant), milliseconds=milliseconds)


def _read_groups(path: str) -> list[Pixels]:
    with np.load(path) as groups:
        return list(groups.values())


def _latency(backend: Backend, manifest: Manifest, picture: Pixels) -> float:
    """The median milliseconds to encode and decode one picture."""
    bank = backend.make_bank(pad_bank(list(backend.summaries(backend.encode(picture))), manifest))
    weights = reference_weights(1, [0], manifest)
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < _TIMING_SECONDS:
        began = time.perf_counter()
        backend.decode(backend.encode(picture), bank, weights)
        seconds.append(time.perf_counter() - began)
    return 1000 * statistics.median(seconds)
