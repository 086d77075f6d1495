"""Times every engine that works on this machine. docs/benchmarks.md defines the figures."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec

from cafcn_deploy.backends import why_unavailable
from cafcn_deploy.backends.cpu.host import processor_name, usable_cores
from cafcn_deploy.bench.power import power_mode
from cafcn_deploy.bench.timings import EngineTimings, Skipped, TimingJob
from cafcn_deploy.bundle import Bundle
from cafcn_deploy.doctor import describe_machine
from cafcn_deploy.engine.build import Builder, choose
from cafcn_deploy.engine.child import call_in_child
from cafcn_deploy.engine.record import EngineOptions


def describe_hardware() -> dict[str, str]:
    facts = {"processor": processor_name(), "cores": str(usable_cores()), "power mode": power_mode()}
    return facts | {name: value for name, value in describe_machine().items() if name != "cache"}


def bench(bundle: Bundle, options: EngineOptions, seconds: float) -> Iterator[EngineTimings | Skipped]:
    """Engines are built apart from the cache, so what `run` uses does not change."""
    with tempfile.TemporaryDirectory(prefix="cafcn-bench-") as scratch:
        trials = list(Builder(bundle, Path(scratch)).trials(options, thorough=True))
        choose(trials)  # raises, with the reasons, if none passed
        for trial in trials:
            if not trial.engine or trial.failure or why_unavailable(trial.variant.backend):
                yield Skipped(trial.variant, trial.failure or why_unavailable(trial.variant.backend) or "")
                continue
            # A process of its own gives an honest cold start and peak memory.
            answer = trial.engine.folder.with_name("timings.json")
            job = TimingJob(str(bundle.folder.absolute()), str(trial.engine.folder), str(answer), seconds, time.time())
            child = call_in_child("cafcn_deploy.bench.measure", "main", msgspec.json.encode(job).decode())
            if child.status:
                yield Skipped(trial.variant, child.describe_crash())
            else:
                yield msgspec.json.decode(answer.read_bytes(), type=EngineTimings)
