"""Times one engine. Every timed call ends with its result on the host, so none returns before the device has."""

import itertools
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import msgspec
import numpy as np
import psutil

from cafcn_deploy.backends.cpu.host import usable_cores
from cafcn_deploy.backends.cuda.device_runner import DeviceRunner
from cafcn_deploy.bench.power import Meter
from cafcn_deploy.bench.timings import EngineTimings, Latency, Throughput, TimingJob
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine.probe import PROBE
from cafcn_deploy.engine.record import read_engine
from cafcn_deploy.files import write_whole
from cafcn_deploy.inference.detection import MEMBER_PRIOR
from cafcn_deploy.inference.groups import Group, GroupRunner, Prediction
from cafcn_deploy.inference.model import Model
from cafcn_deploy.inference.pool import WorkerPool
from cafcn_deploy.inference.presence import Postprocessor
from cafcn_deploy.inputs.folders import list_photos
from cafcn_deploy.inputs.loaded import LoadedPhoto
from cafcn_deploy.inputs.photos import read_full, read_picture
from cafcn_deploy.outputs import render
from cafcn_deploy.results import Failure

PHOTO_SIZE = (500, 375)
_BATCHES = (1, 2, 4, 8)
_GROUPS = (2, 8, 64)
_WARM_UP, _FEWEST_SAMPLES = 3, 10


def main(encoded_job: str) -> None:
    job = msgspec.json.decode(encoded_job, type=TimingJob)
    bundle, engine, threads = open_bundle(job.model), read_engine(Path(job.engine)), usable_cores()
    assert engine and engine.record.agreement
    cv2.setNumThreads(1)
    with (
        closing(engine.load(bundle, threads)) as backend,
        closing(WorkerPool(threads)) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        pipeline = GroupRunner(Model(backend, bundle.manifest), pool, bundle.manifest.bank_capacity, Postprocessor())
        list(pipeline.run([Group("", list_photos(PROBE)[:2])], lambda *_: None))
        cold_start = time.time() - job.started
        timer = _Timer(pipeline, Path(folder), job.seconds)
        latency = [timer.latency(batch) for batch in _BATCHES if batch <= backend.batch_size]
        stages, throughput = timer.stages(), [timer.throughput(size) for size in _GROUPS]
    figures = EngineTimings(
        engine.record.variant,
        engine.record.agreement.difference,
        cold_start,
        _peak_memory() / 1e6,
        stages,
        latency,
        throughput,
    )
    Path(job.answer).write_bytes(msgspec.json.encode(figures))


class _Timer:
    def __init__(self, pipeline: GroupRunner, folder: Path, seconds: float) -> None:
        self.pipeline, self.inference, self.folder, self.seconds = pipeline, pipeline.model, folder, seconds
        self.serials = itertools.count()  # replacing a file costs more than writing a new one, as `run` does
        self.photos = [folder / photo.name for photo in list_photos(PROBE)]
        for photo in self.photos:
            enlarged = np.asarray(cv2.resize(read_full(PROBE / photo.name), PHOTO_SIZE), np.uint8)
            photo.write_bytes(render.encode(enlarged, ".jpg"))
        self.pictures = [read_picture(photo, self.inference.manifest.input_size) for photo in self.photos]
        self.summaries = [self.inference.summaries(self.inference.encode([one]))[0] for one in self.pictures]
        self.bank = self.inference.make_bank(self.summaries[: pipeline.capacity], MEMBER_PRIOR)

    def latency(self, batch: int) -> Latency:
        pictures = self.pictures[:batch]
        samples = self._sample(lambda: self.inference.decode(self.inference.encode(pictures), self.bank))
        return Latency(batch, len(samples), *np.percentile(samples, [50, 90, 99]).tolist())

    def stages(self) -> dict[str, float]:
        inference, picture = self.inference, self.pictures[1]
        encoded = inference.encode([picture])
        photo = LoadedPhoto(self.photos[1], len(picture.pixels), picture)
        (result,) = self.pipeline.postprocessor.results("", photo, inference.decode(encoded, self.bank))

        def median(work: Callable[[], object]) -> float:
            return statistics.median(self._sample(work))

        def co_attend() -> None:
            inference.make_bank(self.summaries[: self.pipeline.capacity], MEMBER_PRIOR)
            if device:
                device.wait()

        device = inference.backend if isinstance(inference.backend, DeviceRunner) else None
        upload = median(partial(device.upload_only, picture.pixels[None])) if device else 0.0
        return {
            "read": median(lambda: read_picture(self.photos[1], inference.manifest.input_size)),
            "upload": upload,
            "encode": median(lambda: inference.summaries(inference.encode([picture]))) - upload,
            "co-attend": median(co_attend),
            "decode": median(lambda: inference.decode(encoded, self.bank)),
            "write": median(lambda: self._write(Group("", ()), 0, Prediction(photo, [replace(result)]))),
        }

    def throughput(self, size: int) -> Throughput:
        group = Group("", list(itertools.islice(itertools.cycle(self.photos), size)))
        list(self.pipeline.run([group] * (_GROUPS[-1] // size), self._write))  # enough for every thread to warm up
        with Meter() as meter:
            began = time.perf_counter()
            groups = itertools.takewhile(lambda _: time.perf_counter() - began < self.seconds, itertools.repeat(group))
            count = sum(1 for _ in self.pipeline.run(itertools.chain([group], groups), self._write))
            rate = count / (time.perf_counter() - began)
        return Throughput(size, rate, meter.watts, meter.watts and meter.watts / rate)

    def _write(self, group: Group, index: int, outcome: Prediction | Failure) -> None:
        assert isinstance(outcome, Prediction)
        (result,) = outcome.results
        result.as_record()
        write_whole(self.folder / f"{next(self.serials)}.png", render.encode(result.mask, ".png"))

    def _sample(self, work: Callable[[], object]) -> list[float]:
        for _ in range(_WARM_UP):
            work()
        milliseconds: list[float] = []
        end = time.perf_counter() + self.seconds
        while len(milliseconds) < _FEWEST_SAMPLES or time.perf_counter() < end:
            began = time.perf_counter()
            work()
            milliseconds.append(1000 * (time.perf_counter() - began))
        return milliseconds


def _peak_memory() -> int:
    """Bytes of host memory. Linux's `getrusage` would count the parent's, from before the fork."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    memory = psutil.Process().memory_info()
    return int(getattr(memory, "peak_wset", memory.rss))
