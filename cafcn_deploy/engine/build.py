"""Builds every variant that a request admits, checks each against FP32, and keeps the fastest that passes."""

import itertools
import math
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import msgspec
import numpy as np

from cafcn_deploy.backends import installed, obstacle, runtime
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.engine.child import call_in_child
from cafcn_deploy.engine.job import CALIBRATED, JOB, MASKS, OUTCOME, Job, Outcome
from cafcn_deploy.engine.record import RECORD, Engine, Record, Request, checksums, fingerprint
from cafcn_deploy.errors import BackendError, BundleError, InputError
from cafcn_deploy.inputs.folders import find_photos, list_photos, spread
from cafcn_deploy.inputs.photos import read_picture
from cafcn_deploy.types import Array, Pixels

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
    bundle: Bundle,
    request: Request,
    calibration: Calibration,
    scratch: Path,
    report: Callable[[Trial], None],
    unchecked: Engine | None = None,
    thorough: bool = True,
) -> Engine:
    """The engine is left in a subfolder of `scratch`. An `unchecked` one that passes is taken as it is."""
    variants = _suitable(bundle, request)
    for name in bundle.manifest.downloads:  # here, so that a download shows its progress and its error once
        bundle.verified(name)
    bench = _Bench(bundle, calibration, scratch)
    reference = None
    if not all(obstacle(variant.backend) for variant in variants):
        reference = bench.attempt(_REFERENCE)
        if reference.failure:
            raise BundleError(f"{bundle.folder}: the model does not run: {reference.failure}")
    if unchecked and (trial := bench.attempt(unchecked.record.variant, unchecked)).engine and not trial.failure:
        return trial.engine
    trials = []
    for variant in variants:
        trials.append(reference if reference and variant == _REFERENCE else bench.attempt(variant))
        report(trials[-1])
        if not thorough and not trials[-1].failure:
            break
    passed = [trial.engine for trial in trials if trial.engine and not trial.failure]
    if not passed:
        raise BackendError("no engine passed: " + "; ".join(f"{trial.variant}: {trial.failure}" for trial in trials))
    # Where nothing could be timed, FP16 is the one most likely to be both fast and right.
    return min(passed, key=lambda one: (one.record.milliseconds or math.inf, one.record.variant.precision != "fp16"))


def probe_pixels(side: int) -> Pixels:
    """The group of photos that engines are checked on."""
    return np.stack([read_picture(photo, side).pixels for photo in list_photos(PROBE)])


def _suitable(bundle: Bundle, request: Request) -> list[Variant]:
    if request.attention != "plugin" and all(variant.attention == "native" for variant in candidates(request)):
        return candidates(request)
    from cafcn_deploy.graphs.attention import has_attention

    if has_attention(bundle):
        return candidates(request)
    if request.attention == "plugin":
        raise BackendError(f"{bundle.manifest.name} has no co-attention, so --attention plugin does not apply to it")
    return candidates(msgspec.structs.replace(request, attention="native"))


class _Bench:
    def __init__(self, bundle: Bundle, calibration: Calibration, scratch: Path) -> None:
        self.bundle, self.calibration, self.scratch = bundle, calibration, scratch
        self.expected: Array | None = None
        side = bundle.manifest.input_size
        probe = probe_pixels(side)
        if calibration.photos:
            groups = _calibration_groups(calibration.photos, side)
            np.savez(scratch / "calibration.npz", *groups)
            probe = sorted(groups, key=len)[-1]  # an engine fitted to the user's photos is judged on them
        np.save(scratch / "probe.npy", probe)

    def attempt(self, variant: Variant, built: Engine | None = None) -> Trial:
        desk = self.scratch / ("checked" if built else "") / "-".join(msgspec.structs.astuple(variant))
        (folder := desk / "engine").mkdir(parents=True)
        if built:
            for name in built.record.files:
                shutil.copyfile(built.folder / name, folder / name)
        elif self.calibration.ranges and variant.precision == "int8":
            (folder / CALIBRATED).write_bytes(self.calibration.ranges)
        outcome = self._in_child(variant, folder, desk, builds=not built)
        if outcome.error:
            return Trial(variant, None, outcome.error)
        difference = None if outcome.milliseconds is None else self._difference(np.load(desk / MASKS))
        record = Record(
            self.bundle.digest, variant, fingerprint(variant), checksums(folder), difference, outcome.milliseconds
        )
        (folder / RECORD).write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        if difference is None or difference <= TOLERANCE:
            return Trial(variant, Engine(folder, record), None)
        return Trial(variant, Engine(folder, record), f"differs from FP32 by {difference:.4f}, over {TOLERANCE}")

    def _difference(self, masks: Array) -> float:
        """The worst of the batch sizes tried. The first masks seen are the reference's."""
        self.expected = masks[0] if self.expected is None else self.expected
        return float(np.abs(masks - self.expected).mean((1, 2, 3)).max())

    def _in_child(self, variant: Variant, folder: Path, desk: Path, builds: bool) -> Outcome:
        job = Job(
            model=str(self.bundle.folder.absolute()),
            variant=variant,
            folder=str(folder),
            probe=str(self.scratch / "probe.npy"),
            calibration=str(self.scratch / "calibration.npz") if self.calibration.photos else None,
            builds=builds,
            runs=not obstacle(variant.backend),
        )
        (desk / JOB).write_bytes(msgspec.json.encode(job))
        status, last_words = call_in_child("cafcn_deploy.engine.trial", "main", str(desk))
        if status:
            return Outcome(error=f"the builder ended with status {status}. {last_words}".strip())
        outcome = msgspec.json.decode((desk / OUTCOME).read_bytes(), type=Outcome)
        # TensorRT gives its reasons only to its log.
        return Outcome(error=f"{outcome.error} ({last_words})") if outcome.error and "[TRT]" in last_words else outcome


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
