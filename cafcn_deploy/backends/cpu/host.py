"""The part that the CPU back ends share: tensors are arrays, and each thread runs one picture at a time."""

import os
import platform
from abc import ABC, abstractmethod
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
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def processor_name() -> str:
    return " ".join([platform.machine(), *_cpu_facts("model name")])


def processor() -> str:
    """The CPU's model and instruction sets, which decide what is compiled and what is fastest."""
    return " ".join([processor_name(), *_cpu_facts("flags", "Features")])


def _cpu_facts(*keys: str) -> list[str]:
    info = Path("/proc/cpuinfo")
    first = info.read_text().split("\n\n")[0].splitlines() if info.exists() else []
    return [line.split(":", 1)[1].strip() for line in first if line.startswith(keys)]
