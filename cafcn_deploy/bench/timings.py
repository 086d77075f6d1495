"""What `bench` asks of its child process, and what it reports."""

import msgspec

from cafcn_deploy.backends.base import Variant


class TimingJob(msgspec.Struct, frozen=True):
    model: str
    engine: str
    answer: str
    seconds: float
    """How long each figure is sampled for."""
    started: float


class Latency(msgspec.Struct, frozen=True):
    batch: int
    samples: int
    p50_ms: float
    p90_ms: float
    p99_ms: float


class Throughput(msgspec.Struct, frozen=True):
    group: int
    pictures_per_second: float
    watts: float | None
    joules_per_picture: float | None


class EngineTimings(msgspec.Struct, frozen=True):
    variant: Variant
    difference_from_fp32: float | None
    cold_start_s: float
    peak_memory_mb: float
    stages_ms: dict[str, float]
    latency: list[Latency]
    throughput: list[Throughput]


class Skipped(msgspec.Struct, frozen=True):
    variant: Variant
    reason: str
