"""The part that the CPU back ends share: tensors are arrays, and each thread runs one picture at a time."""

import os
import platform
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from cafcn_deploy.backends.base import Maps
from cafcn_deploy.types import Array, Graph, Pixels

Named = dict[str, Array]


class HostBackend(ABC):
    batch_size = 1

    @abstractmethod
    def run(self, graph: Graph, inputs: Named) -> Named:
        """Run a graph on those of the inputs that it takes."""

    @abstractmethod
    def close(self) -> None: ...

    def encode(self, pixels: Pixels) -> Named:
        return self.run("encoder", {"pixels": pixels})

    def summaries(self, features: Named) -> Array:
        return features["summary"]

    def make_bank(self, inputs: Named) -> Named:
        return self.run("bank", inputs)

    def decode(self, features: Named, bank: Named, weights: Array) -> Maps:
        return Maps(**self.run("decoder", features | bank | {"weights": weights}))


def usable_cores() -> int:
    """The cores that this process may run on, or fewer under a container's or a service's CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([allowed, *cpu_quotas()])


def cpu_quotas(groups: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[int]:
    """In cores, rounded up: the quota of each control group that this process is in or under."""
    for line in groups.read_text(errors="replace").splitlines() if groups.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            top, files = root, ["cpu.max"]
        elif "cpu" in controllers.split(","):
            top, files = root / "cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            with suppress(OSError, ValueError):  # no such group in this container, or the quota is "max"
                quota, period = map(int, " ".join((top / group / file).read_text() for file in files).split())
                if quota > 0:
                    yield -(-quota // period)


def processor_name() -> str:
    return " ".join([platform.machine(), *_cpu_facts("model name")])


def processor() -> str:
    """The CPU's model and instruction sets, which decide what is compiled and what is fastest."""
    return " ".join([processor_name(), *_cpu_facts("flags", "Features")])


def _cpu_facts(*keys: str) -> list[str]:
    info = Path("/proc/cpuinfo")
    first = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    return [line.split(":", 1)[1].strip() for line in first if line.startswith(keys)]
