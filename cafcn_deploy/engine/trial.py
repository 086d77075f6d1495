"""Builds one variant and tries it on real pictures, in a process of its own: runtimes can crash."""

import statistics
import sys
import time
from pathlib import Path

import msgspec
import numpy as np

from cafcn_deploy.backends import runtime
from cafcn_deploy.backends.base import Backend, pad_bank, reference_weights
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine.calibration import measure_ranges
from cafcn_deploy.engine.graphs import load_graphs
from cafcn_deploy.engine.job import CALIBRATED, MASKS, OUTCOME, Job, Outcome
from cafcn_deploy.engine.lowering import lower
from cafcn_deploy.errors import CafcnError
from cafcn_deploy.manifest import Manifest
from cafcn_deploy.types import Array, Pixels

_TIMING_SECONDS = 0.25


def try_out(backend: Backend, manifest: Manifest, pixels: Pixels) -> tuple[Array, float]:
    """A group's masks, and the median milliseconds to encode and decode one picture."""
    pixels = pixels[: manifest.bank_capacity]
    encoded = [backend.encode(picture[None]) for picture in pixels]
    bank = backend.make_bank(pad_bank([backend.summaries(features)[0] for features in encoded], manifest))
    weights = reference_weights(len(pixels), range(len(pixels)), manifest)
    maps = [backend.decode(features, bank, row[None]) for features, row in zip(encoded, weights, strict=True)]
    seconds: list[float] = []
    while len(seconds) < 3 or sum(seconds) < _TIMING_SECONDS:
        began = time.perf_counter()
        backend.decode(backend.encode(pixels[:1]), bank, weights[:1])
        seconds.append(time.perf_counter() - began)
    # Presence decides whether a mask is kept at all, so it is part of what must agree.
    masks = [
        one.mask[0] * (0.5 + 0.5 * np.tanh(one.presence[0] / 2) if manifest.judges_presence else 1) for one in maps
    ]
    return np.stack(masks), 1000 * statistics.median(seconds)


def _work(job: Job, desk: Path) -> Outcome:
    bundle, folder = open_bundle(job.model), Path(job.folder)
    calibrated = folder / CALIBRATED
    if job.calibration and job.variant.precision == "int8":
        with np.load(job.calibration) as groups:
            ranges = measure_ranges(load_graphs(bundle), bundle.manifest, list(groups.values()))
        calibrated.write_bytes(msgspec.json.encode(ranges))
    module = runtime(job.variant.backend)
    graphs = lower(bundle, job.variant, calibrated.read_bytes() if calibrated.exists() else None)
    module.build(graphs, job.variant, bundle, folder)
    backend = module.load(folder, job.variant, bundle, threads=1)
    try:
        masks, milliseconds = try_out(backend, bundle.manifest, np.load(job.probe))
    finally:
        backend.close()
    np.save(desk / MASKS, masks)
    return Outcome(milliseconds=milliseconds)


def main(desk: Path) -> None:
    try:
        outcome = _work(msgspec.json.decode(sys.stdin.read(), type=Job), desk)
    except (CafcnError, OSError) as error:
        outcome = Outcome(error=str(error))
    (desk / OUTCOME).write_bytes(msgspec.json.encode(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
