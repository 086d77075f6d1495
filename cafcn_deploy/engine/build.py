"""Builds the variants that the options admit, likeliest first, and checks each against FP32."""

import itertools
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import numpy as np

from cafcn_deploy.backends import RUNTIMES, installed, why_unavailable
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cuda.gpu import gpu_setup
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.engine.check import Agreement, Predictions, compare
from cafcn_deploy.engine.child import call_in_child
from cafcn_deploy.engine.messages import ANSWER, CALIBRATED, JOB, PREDICTIONS, Answer, TrialJob
from cafcn_deploy.engine.probe import probe_groups
from cafcn_deploy.engine.record import Engine, EngineOptions, EngineRecord, GpuFailure, checksums
from cafcn_deploy.errors import BackendError, BundleError, InputError, OutputError
from cafcn_deploy.files import cache_folder, write_whole
from cafcn_deploy.types import Pixels

log = logging.getLogger(__name__)

REFERENCES = (Variant("openvino", "fp32"), Variant("onnxruntime", "fp32"))
"""Engines are compared with the first of these that runs."""
_CLEARLY_FASTER = 0.9
_CALIBRATION_PHOTOS = 128
_CALIBRATION_GROUP = 8


@dataclass(frozen=True)
class Trial:
    """One attempt. A back end that could not start has one, whose variant's precision is `auto`."""

    variant: Variant
    engine: Engine | None
    failure: str | None


class Builder:
    """Leaves its engines in subfolders of `scratch`. INT8's ranges come from `photos`, or `ranges`, or the bundle."""

    def __init__(self, bundle: Bundle, scratch: Path, photos: Path | None = None, ranges: bytes | None = None) -> None:
        self._bundle, self._scratch, self._photos, self._ranges = bundle, scratch, photos, ranges
        self._done: dict[Variant, Trial] = {}
        self._expected: Predictions | None = None
        side = bundle.manifest.input_size
        groups = probe_groups(side)
        if photos:
            own = calibration_groups(photos, side)
            np.savez(scratch / "calibration.npz", *own)
            groups.append(max(own, key=len))
        np.savez(scratch / "pictures.npz", *groups)

    def trials(self, options: EngineOptions, thorough: bool) -> Iterator[Trial]:
        """Each is made when it is asked for. Unless `thorough`, a precision is tried with only one attention."""
        if options.attention == "plugin" and not self._has_attention():
            model = self._bundle.manifest.name
            raise BackendError(f"{model} has no co-attention, so --attention plugin does not apply to it")
        offered: list[Variant] = []
        tried = False
        for name in installed() if options.backend == "auto" else [options.backend]:
            answer = self._call("list_variants", Path(tempfile.mkdtemp(dir=self._scratch)), name, name)
            if options.backend == "auto" and not answer.error and RUNTIMES[name].for_gpus and not answer.uses_gpu:
                answer = Answer(error="this build of it does not see the GPU")
            if answer.error and options.backend != "auto":
                raise BackendError(answer.error if name in answer.error else f"{name}: {answer.error}")
            if answer.error:
                tried = True
                yield Trial(Variant(name, "auto"), None, answer.error)
            offered += answer.variants
            for variant in self._candidates(answer.variants, options, thorough):
                tried = True
                yield self._checked(variant)
        if not tried:
            raise BackendError(f"nothing here can build {options}; this machine has {', '.join(map(str, offered))}")

    def check(self, engine: Engine) -> Trial:
        """Try an engine that was built where it could not run."""
        self._run_reference()
        return self._attempt(engine.record.variant, engine)

    def _has_attention(self) -> bool:
        from cafcn_deploy.graphs.attention import has_attention

        return has_attention(self._bundle)

    def _candidates(self, variants: list[Variant], options: EngineOptions, thorough: bool) -> list[Variant]:
        admitted = [variant for variant in variants if options.admits(variant)]
        if any(variant.attention == "plugin" for variant in admitted) and not self._has_attention():
            admitted = [variant for variant in admitted if variant.attention == "native"]
        if thorough:
            return admitted
        firsts: dict[str, Variant] = {}
        for variant in admitted:
            firsts.setdefault(variant.precision, variant)
        return list(firsts.values())

    def _checked(self, variant: Variant) -> Trial:
        for name in self._bundle.manifest.downloads:  # here, so that a download shows its progress and its error once
            self._bundle.verified(name)
        if not why_unavailable(variant.backend):
            self._run_reference()
        if variant not in self._done and RUNTIMES[variant.backend].build_time:
            log.info("Building %s, which takes %s.", variant, RUNTIMES[variant.backend].build_time)
        return self._done.get(variant) or self._attempt(variant)

    def _run_reference(self) -> None:
        for variant in REFERENCES:
            if self._expected is None:
                self._done[variant] = self._attempt(variant)
        if self._expected is None:
            raise BundleError(f"{self._bundle.folder}: the model does not run: {_failures(list(self._done.values()))}")

    def _attempt(self, variant: Variant, built: Engine | None = None) -> Trial:
        name = "-".join(msgspec.structs.astuple(variant))
        workplace = self._scratch / ("checked" if built else "") / name
        folder = workplace / "engine"
        folder.mkdir(parents=True)
        if built:
            for file in built.record.files:
                shutil.copyfile(built.folder / file, folder / file)
        elif self._ranges and variant.precision == "int8":
            (folder / CALIBRATED).write_bytes(self._ranges)
        job = TrialJob(
            model=str(self._bundle.folder.absolute()),
            matcher=bool(self._bundle.prefix),
            variant=variant,
            folder=str(folder),
            pictures=str(self._scratch / "pictures.npz"),
            calibration=str(self._scratch / "calibration.npz") if self._photos else None,
            builds=not built,
            runs=not why_unavailable(variant.backend),
        )
        (workplace / JOB).write_bytes(msgspec.json.encode(job))
        answer = self._call("try_variant", workplace, name)
        if answer.error:
            return Trial(variant, None, answer.error)
        agreement = self._compare(workplace / PREDICTIONS) if job.runs else None
        files = checksums(folder)
        record = EngineRecord(self._bundle.digest, variant, answer.fingerprint, files, agreement, answer.milliseconds)
        faults = agreement.faults() if agreement else []
        return Trial(variant, Engine(folder, record).saved(), "; ".join(faults) or None)

    def _compare(self, path: Path) -> Agreement:
        """The worst of the batch sizes tried. The first predictions seen are the reference's."""
        with np.load(path) as saved:
            runs = list(map(Predictions, saved["masks"], saved["presence"]))
        self._expected = self._expected or runs[0]
        agreements = [compare(self._expected, run) for run in runs]
        return max(agreements, key=lambda one: (len(one.faults()), one.difference))

    def _call(self, function: str, workplace: Path, log_name: str, *arguments: str) -> Answer:
        child = call_in_child("cafcn_deploy.engine.trial", function, str(workplace), *arguments)
        if child.status:
            error = child.describe_crash()
        else:
            answer = msgspec.json.decode((workplace / ANSWER).read_bytes(), type=Answer)
            if not answer.error or not child.output:
                return answer
            error = answer.error
        # TensorRT gives its reasons only to its log, and the first is the cause of the rest.
        cause = next((line for line in child.output if "[TRT]" in line), "")
        if cause not in error:
            error += f" ({cause})"
        path = cache_folder() / "logs" / f"{self._bundle.digest}-{log_name}.log"
        with suppress(OSError, OutputError):  # a read-only cache keeps no log
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, "\n".join([*child.output, ""]).encode())
            error += f" [log: {path}]"
        return Answer(error=error)


def choose(trials: Sequence[Trial]) -> Engine:
    """The fastest engine that passed. A likelier one wins a close race, since the timings are short."""
    passed = [trial.engine for trial in trials if trial.engine and not trial.failure]
    if not passed:
        raise BackendError(f"no engine passed: {_failures(trials)}")
    best = passed[0]
    for engine in passed:
        if (engine.record.milliseconds or np.inf) < _CLEARLY_FASTER * (best.record.milliseconds or np.inf):
            best = engine
    on_gpu = [trial for trial in trials if RUNTIMES[trial.variant.backend].for_gpus]
    if on_gpu and all(trial.failure for trial in on_gpu):
        failure = GpuFailure(_failures(on_gpu[:1]), gpu_setup())
        return replace(best, record=msgspec.structs.replace(best.record, gpu_failure=failure)).saved()
    return best


def calibration_groups(folder: Path, side: int) -> list[Pixels]:
    """Groups of photos that lie in one folder, spread over all those in and below this one."""
    from cafcn_deploy.inputs.folders import find_photos, spread
    from cafcn_deploy.inputs.photos import read_picture

    groups = []
    for _, found in itertools.groupby(find_photos(folder), key=lambda photo: photo.parent):
        siblings = list(found)
        count = -(-len(siblings) // _CALIBRATION_GROUP)
        groups += [siblings[first::count] for first in range(count)]
    if not groups:
        raise InputError(f"{folder}: no photos here or in its subfolders")
    chosen = spread(len(groups), _CALIBRATION_PHOTOS // max(map(len, groups)))
    return [np.stack([read_picture(photo, side).pixels for photo in groups[index]]) for index in chosen]


def _failures(trials: Sequence[Trial]) -> str:
    return "; ".join(f"{trial.variant}: {trial.failure}" for trial in trials)
