"""Power, where the device reports it: a Jetson's rails, or NVML."""

import shutil
import statistics
import subprocess
import threading
from collections.abc import Callable
from pathlib import Path

SENSORS = Path("/sys/bus/i2c/drivers/ina3221")
_WHOLE_MODULE = "VDD_IN"
_NOT_ADDED = ("VDDQ_VDD2_1V8AO", "sum of shunt voltages")  # an AGX Orin counts the first within VIN_SYS_5V0
_GOVERNOR = Path("/sys/devices/system/cpu/cpu0/cpufreq/scaling_governor")
_INTERVAL = 0.02


class Meter:
    """Averages the power drawn inside its block. `watts` is None where nothing reports it."""

    def __init__(self, sensors: Path = SENSORS) -> None:
        self._read = _jetson_reader(sensors) or _nvml_reader()
        self._samples: list[float] = []
        self._stop, self._thread = threading.Event(), threading.Thread(target=self._poll, daemon=True)

    def __enter__(self) -> "Meter":
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self._thread.join()

    @property
    def watts(self) -> float | None:
        return statistics.fmean(self._samples) if self._samples else None

    def _poll(self) -> None:
        while self._read and not (self._stop.wait(_INTERVAL) and self._samples):
            self._samples.append(self._read())


def power_mode() -> str:
    if shutil.which("nvpmodel"):
        return " ".join(subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True).stdout.split())
    return f"CPU governor {_GOVERNOR.read_text().strip()}" if _GOVERNOR.exists() else "not reported"


def _jetson_reader(sensors: Path) -> Callable[[], float] | None:
    def reader() -> float:
        return sum(int(millivolts.read_text()) * int(milliamps.read_text()) for millivolts, milliamps in chosen) / 1e6

    try:
        rails = {}
        for label in sensors.glob("*/hwmon/hwmon*/in*_label"):
            number = label.name.removeprefix("in").removesuffix("_label")
            pair = label.with_name(f"in{number}_input"), label.with_name(f"curr{number}_input")
            if (name := label.read_text().strip()) not in _NOT_ADDED and pair[1].exists():
                rails[name] = pair
        chosen = [rails[_WHOLE_MODULE]] if _WHOLE_MODULE in rails else list(rails.values())
        return reader if reader() else None
    except OSError:  # some releases let only root read them
        return None


def _nvml_reader() -> Callable[[], float] | None:
    try:
        import pynvml
    except ImportError:
        return None
    try:
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByIndex(0)
        pynvml.nvmlDeviceGetPowerUsage(gpu)
    except pynvml.NVMLError:
        return None
    return lambda: float(pynvml.nvmlDeviceGetPowerUsage(gpu)) / 1000
