"""Builds every variant that a request admits, checks each against FP32, and keeps the fastest that passes."""

import itertools
import os
import subprocess
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from cafcn_deploy.backends import installed, runtime
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.engine.job import CALIBRATED, MASKS, OUTCOME, Job, Outcome
from cafcn_deploy.engine.record import RECORD, Engine, Record, Request, checksums, fingerprint
from cafcn_deploy.errors import BackendError, BundleError, InputError
from cafcn_deploy.folders import find_photos, list_photos, spread
from cafcn_deploy.images import read_picture
from cafcn_deploy.types import Array

PROBE = Path(__file__).parent / "probe"
TOLERANCE = 0.01
"""The largest mean absolute difference from the FP32 masks that an engine may have."""
_REFERENCE = Variant("onnxruntime", "fp32")
_CALIBRATION_PHOTOS = 128
_CALIBRATION_GROUP = 8


@dataclass(frozen=True)
class Trial:
    variant: Variant
    engine: Engine | None
    failure: str | None


@dataclass(frozen=True)
class Calibration:
    """Where INT8 ranges come from, if not from the bundle."""

    photos: Path | None = None
    ranges: bytes | None = None


def candidates(request: Request) -> list[Variant]:
    variants: list[Variant] = []
    for name in installed() if request.backend == "auto" else [request.backend]:
        try:
            variants += runtime(name).variants()
        except BackendError:
            if request.backend != "auto":
                raise
    admitted = [variant for variant in variants if request.admits(variant)]
    if not admitted:
        asked = ", ".join(
            f"--{key} {value}" for key, value in msgspec.structs.asdict(request).items() if value != "auto"
        )
        raise BackendError(f"nothing here can build {asked}; this machine has {', '.join(map(str, variants))}")
    return admitted


def build(
    bundle: Bundle, request: Request, calibration: Calibration, scratch: Path, report: Callable[[Trial], None]
) -> Engine:
    """The engine is left in a subfolder of `scratch`."""
    variants = candidates(request)
    for name in bundle.manifest.downloads:  # here, so that a download shows its progress and its error once
        bundle.verified(name)
    bench = _Bench(bundle, calibration, scratch)
    reference = bench.attempt(_REFERENCE)
    if reference.failure:
        raise BundleError(f"{bundle.folder}: the model does not run: {reference.failure}")
    trials = []
    for variant in variants:
        trials.append(reference if variant == _REFERENCE else bench.attempt(variant))
        report(trials[-1])
    passed = [trial.engine for trial in trials if trial.engine and not trial.failure]
    if not passed:
        raise BackendError("no engine passed: " + "; ".join(f"{trial.variant}: {trial.failure}" for trial in trials))
    return min(passed, key=lambda engine: engine.record.milliseconds or float("inf"))


class _Bench:
    def __init__(self, bundle: Bundle, calibration: Calibration, scratch: Path) -> None:
        self.bundle, self.calibration, self.scratch = bundle, calibration, scratch
        self.expected: Array | None = None
        side = bundle.manifest.input_size
        probe = [read_picture(photo, side).pixels for photo in list_photos(PROBE)]
        if calibration.photos:
            groups = _calibration_groups(calibration.photos, side)
            np.savez(scratch / "calibration.npz", *groups)
            probe = [*sorted(groups, key=len)[-1]]  # an engine fitted to the user's photos is judged on them
        np.save(scratch / "probe.npy", np.stack(probe))

    def attempt(self, variant: Variant) -> Trial:
        desk = self.scratch / "-".join(msgspec.structs.astuple(variant))
        (folder := desk / "engine").mkdir(parents=True)
        if self.calibration.ranges and variant.precision == "int8":
            (folder / CALIBRATED).write_bytes(self.calibration.ranges)
        outcome = self._in_child(variant, folder, desk)
        if outcome.error:
            return Trial(variant, None, outcome.error)
        masks = np.load(desk / MASKS)
        self.expected = masks if self.expected is None else self.expected
        difference = float(np.abs(masks - self.expected).mean())
        record = Record(
            self.bundle.digest, variant, fingerprint(variant), checksums(folder), difference, outcome.milliseconds
        )
        (folder / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        failure = None if difference <= TOLERANCE else f"differs from FP32 by {difference:.4f}, over {TOLERANCE}"
        return Trial(variant, Engine(folder, record), failure)

    def _in_child(self, variant: Variant, folder: Path, desk: Path) -> Outcome:
        job = Job(
            model=str(self.bundle.folder.absolute()),
            variant=variant,
            folder=str(folder),
            probe=str(self.scratch / "probe.npy"),
            calibration=str(self.scratch / "calibration.npz") if self.calibration.photos else None,
        )
        # `-m` imports from the working directory, so the child gets an empty one and this process's path.
        child = subprocess.run(
            [sys.executable, "-m", "cafcn_deploy.engine.trial", desk],
            input=msgspec.json.encode(job),
            capture_output=True,
            cwd=desk,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).resolve()) for entry in sys.path)},
        )
        if child.returncode:
            last_words = child.stderr.decode(errors="replace").strip().splitlines()[-1:]
            return Outcome(error=" ".join([f"the builder ended with status {child.returncode}.", *last_words]))
        return msgspec.json.decode((desk / OUTCOME).read_bytes(), type=Outcome)


def _calibration_groups(folder: Path, side: int) -> list[Array]:
    photos = find_photos(folder)
    if not photos:
        raise InputError(f"{folder}: no photos here or in its subfolders")
    groups = []
    chosen = [photos[index] for index in spread(len(photos), _CALIBRATION_PHOTOS)]
    for _, siblings in itertools.groupby(chosen, key=lambda photo: photo.parent):
        pixels = np.stack([read_picture(photo, side).pixels for photo in siblings])
        groups += np.array_split(pixels, -(-len(pixels) // _CALIBRATION_GROUP))
    return groups
