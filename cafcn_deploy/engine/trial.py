"""Builds one variant and tries it on real pictures, in a process of its own: runtimes can crash."""

import statistics
import time
from contextlib import closing
from pathlib import Path

import msgspec
import numpy as np

from cafcn_deploy.backends import RUNTIMES, runtime
from cafcn_deploy.backends.base import Backend, Variant, pad_bank, reference_weights
from cafcn_deploy.bundle import Bundle, open_bundle
from cafcn_deploy.bundle.manifest import Manifest
from cafcn_deploy.engine.calibration import measure_ranges
from cafcn_deploy.engine.job import CALIBRATED, JOB, MASKS, OUTCOME, Job, Outcome
from cafcn_deploy.engine.lowering import lower
from cafcn_deploy.errors import CafcnError
from cafcn_deploy.graphs.loading import load_graphs
from cafcn_deploy.types import Array, Pixels

_TIMING_SECONDS = 0.25


def probe_masks(backend: Backend, manifest: Manifest, pixels: Pixels, batch: int) -> Array:
    """A group's masks, from calls of `batch` pictures."""
    pixels = pixels[: manifest.bank_capacity]
    parts = [slice(start, start + batch) for start in range(0, len(pixels), batch)]
    encoded = [backend.encode(pixels[part]) for part in parts]
    bank = backend.make_bank(pad_bank([row for features in encoded for row in backend.summaries(features)], manifest))
    weights = reference_weights(len(pixels), range(len(pixels)), manifest)
    maps = [backend.decode(features, bank, weights[part]) for features, part in zip(encoded, parts, strict=True)]
    masks, presence, _ = map(np.concatenate, zip(*maps, strict=True))
    # Presence decides whether a mask is kept at all, so it is part of what must agree.
    return np.asarray(masks * (0.5 + 0.5 * np.tanh(presence / 2))[:, None, None] if manifest.judges_presence else masks)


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


def write_engine(bundle: Bundle, variant: Variant, folder: Path) -> None:
    """The runtime's files alone, unchecked, with the ranges that the folder holds if it holds any."""
    ranges = (folder / CALIBRATED).read_bytes() if (folder / CALIBRATED).exists() else None
    graphs = lower(bundle, variant, ranges) if RUNTIMES[variant.backend].reads_onnx else {}
    runtime(variant.backend).build(graphs, variant, bundle, folder)


def _work(job: Job, desk: Path) -> Outcome:
    bundle, folder = open_bundle(job.model), Path(job.folder)
    if job.calibration and job.variant.precision == "int8":
        with np.load(job.calibration) as groups:
            ranges = measure_ranges(load_graphs(bundle), bundle.manifest, list(groups.values()))
        (folder / CALIBRATED).write_bytes(msgspec.json.encode(ranges))
    if job.builds:
        write_engine(bundle, job.variant, folder)
    if not job.runs:
        return Outcome()
    pixels = np.load(job.probe)
    with closing(runtime(job.variant.backend).load(folder, job.variant, bundle, threads=1)) as backend:
        # A GPU runs other kernels for a batch than for one picture, so both are checked.
        masks = [probe_masks(backend, bundle.manifest, pixels, batch) for batch in {1, backend.batch_size}]
        np.save(desk / MASKS, np.stack(masks))
        return Outcome(milliseconds=_latency(backend, bundle.manifest, pixels[:1]))


def main(folder: str) -> None:
    desk = Path(folder)
    try:
        outcome = _work(msgspec.json.decode((desk / JOB).read_bytes(), type=Job), desk)
    except (CafcnError, OSError) as error:
        outcome = Outcome(error=str(error))
    (desk / OUTCOME).write_bytes(msgspec.json.encode(outcome))
