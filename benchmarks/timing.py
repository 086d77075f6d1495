"""Times whole processes, from start to exit."""

import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

COMMAND = [str(Path(sys.executable).with_name("cafcn-deploy"))]
OUT = "{out}"
"""Stands for a new folder in a command."""


class Cost(NamedTuple):
    seconds: float
    megabytes: float = 0


def process(*words, memory=False):
    """Sampling the peak memory disturbs the timing a little, so it is done on request."""
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        command = [str(word).replace(OUT, f"{folder}/out") for word in words]
        began, peak = time.perf_counter(), 0
        with subprocess.Popen(command, stdout=log, stderr=log) as child:
            while memory and child.poll() is None:
                peak = max(peak, psutil.Process(child.pid).memory_info().rss)
                time.sleep(0.02)
            status = child.wait()
        seconds = time.perf_counter() - began
        if status:
            log.seek(0)
            raise SystemExit(f"{' '.join(command)} failed:\n{log.read().decode()}")
        return Cost(seconds, peak / 1e6)


def interleaved(measures, rounds):
    """Each measure's median, after one round that warms caches and builds engines."""
    samples = [{name: measure() for name, measure in measures.items()} for _ in range(rounds + 1)][1:]
    return {name: statistics.median(sample[name] for sample in samples) for name in measures}
