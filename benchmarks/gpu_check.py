"""Test and time everything that needs a GPU, with whatever this machine has, and write one JSON report.

It runs from a bare checkout. Each part is a process of its own. Tests run side by side, then timings one by one.
"""

import argparse
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SOURCES = [str(folder) for folder in (ROOT, ROOT / "training", ROOT / "kernels")]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider"]
FIGURES = "{figures}"
TAIL_LINES = 30


@dataclass(frozen=True)
class Part:
    command: list[str]
    needs: tuple[str, ...]
    """Python packages. The command's program must be there too."""
    seconds: int = 120
    environment: dict[str, str] = field(default_factory=dict)

    @property
    def is_timing(self) -> bool:
        return FIGURES in self.command


def timing(script: str, *options: str) -> list[str]:
    return [sys.executable, f"benchmarks/{script}.py", *options, "--json", FIGURES]


def contract(selection: str) -> list[str]:
    return [*PYTEST, "tests/backends/test_contract.py", "-k", selection]


KERNEL_TESTS = [*PYTEST, "tests/kernels/test_gpu.py"]
TORCH, TENSORRT, RTX = ("torch", "timm"), ("tensorrt", "pycuda"), ("tensorrt_rtx_bindings", "pycuda")
PARTS = {
    "kernel-tests": Part(KERNEL_TESTS, ("pytest", "torch", "cuda")),
    "sanitizer": Part(
        # cuda-bindings probes for entry points that the driver may lack, and each miss would count as an error.
        ["compute-sanitizer", "--error-exitcode", "1", "--report-api-errors", "no", *KERNEL_TESTS, "-k", "reference"],
        ("pytest", "torch", "cuda"),
        environment={"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"},
    ),
    "pycuda": Part([*PYTEST, "tests/backends/test_device_runner.py", "-k", "pycuda"], ("pytest", "pycuda", "cuda")),
    "torch-runner": Part([*PYTEST, "tests/backends/test_device_runner.py", "-k", "not pycuda"], ("pytest", *TORCH)),
    "torch-networks": Part([*PYTEST, "tests/backends/test_torch.py"], ("pytest", *TORCH)),
    "torch-fp16": Part(contract("torch and fp16"), ("pytest", *TORCH)),
    "torch-fp32": Part(contract("torch and fp32"), ("pytest", *TORCH)),
    "torch-command": Part([*PYTEST, "tests/engine/test_commands.py"], ("pytest", *TORCH)),
    "replay": Part([*PYTEST, "tests/training/test_whole_model.py"], ("pytest", "pycocotools", *TORCH)),
    "tensorrt-tests": Part(contract("tensorrt and not fp32"), ("pytest", "pycuda"), seconds=240),
    "kernel-timing": Part(timing("kernel"), ("torch", "cuda"), seconds=45),
    "torch-timing": Part(timing("gpu_model"), TORCH),
    "matcher-timing": Part(timing("gpu_model", "--matcher"), TORCH),
    "tensorrt-timing": Part(timing("gpu_model", "--backend", "tensorrt"), TENSORRT, seconds=240),
    "rtx-timing": Part(timing("gpu_model", "--backend", "tensorrt-rtx"), RTX),
}


def run_part(name: str, scratch: Path, seconds: int | None) -> dict[str, Any]:
    part, figures, log = PARTS[name], scratch / f"{name}.json", scratch / f"{name}.log"
    missing = [package for package in part.needs if not find_spec(package)]
    if missing := missing + [program for program in part.command[:1] if not shutil.which(program)]:
        print(f"== {name}: skipped, for want of {', '.join(missing)}", flush=True)
        return {"status": "skipped", "missing": missing}
    environment = os.environ | part.environment | {
        "PYTHONPATH": os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")])),
        "PYTHONUNBUFFERED": "1",
        "PYTHONFAULTHANDLER": "1",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "CAFCN_CACHE": str(scratch / "cache"),
    }  # fmt: skip
    command = [str(figures) if word == FIGURES else word for word in part.command]
    if "pytest" in command:
        command += ["--basetemp", str(scratch / name), "--maxfail", "3"]
    began = time.monotonic()
    status = execute(command, environment, log, seconds or part.seconds)
    output = log.read_text(errors="replace")
    if "pytest" in command and status in ("passed", "exit 5") and not re.search(r"\d+ passed", output):
        status = "skipped"
    result = {"status": status, "seconds": round(time.monotonic() - began, 1), "output": output[-20_000:]}
    if figures.exists():
        result["figures"] = json.loads(figures.read_text())
    shown = TAIL_LINES if part.is_timing or status not in ("passed", "skipped") else 1
    tail = "\n".join(line[:180] for line in output.splitlines()[-shown:])
    print(f"== {name}: {status} in {result['seconds']} s\n{tail}", flush=True)
    return result


def execute(command: list[str], environment: dict[str, str], log: Path, seconds: int) -> str:
    with log.open("wb") as file:
        child = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=file, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        return "passed" if child.wait(seconds) == 0 else f"exit {child.returncode}"
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGABRT)  # Python then prints where each thread was
        with suppress(subprocess.TimeoutExpired):
            child.wait(2)
        return "timed out"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()


def targets(parts: dict[str, Any]) -> dict[str, Any]:
    found = {}
    if rows := parts.get("kernel-timing", {}).get("figures", {}).get("rows"):
        found["least kernel speed-up (target 2)"] = min(row["speedup"] for row in rows)
    for row in parts.get("torch-timing", {}).get("figures", {}).get("rows", []):
        found[f"edge over eager FP32 at batch {row['batch']} (target 3)"] = row["speedup"]
        if row["batch"] == 1:
            found["edge, ms a frame (target 1 on an H100)"] = row["ms"]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--json", type=Path, default=Path("gpu-check.json"), metavar="FILE", help="the report")
    parser.add_argument("--timeout", type=int, metavar="SECONDS", help="for each part, in place of its own limit")
    parser.add_argument("--jobs", type=int, default=max(1, (os.cpu_count() or 1) // 2), help="tests at once")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(sorted(unknown))}")
    sys.path[:0] = SOURCES
    from cafcn_deploy.backends.cuda.gpu import NO_GPU, find_gpu
    from cafcn_deploy.doctor import describe_machine

    if not find_gpu():
        parser.error(NO_GPU)
    names = [name for name in PARTS if name in (options.parts or PARTS)]
    report: dict[str, Any] = {"machine": describe_machine(), "parts": {}}
    print(report["machine"]["GPU"], flush=True)

    def record(name: str, result: dict[str, Any]) -> None:
        report["parts"][name] = result
        report["targets"] = targets(report["parts"])
        options.json.write_text(json.dumps(report, indent=1) + "\n")

    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.jobs) as pool:
        tests = [name for name in names if not PARTS[name].is_timing]
        running = {name: pool.submit(run_part, name, Path(scratch), options.timeout) for name in tests}
        for name in sorted(names, key=lambda name: name not in running):
            record(name, running[name].result() if name in running else run_part(name, Path(scratch), options.timeout))
    statuses = {name: result["status"] for name, result in report["parts"].items()}
    print("; ".join(f"{name}: {status}" for name, status in statuses.items()))
    for name, value in report["targets"].items():
        print(f"{name}: {value:.2f}")
    print(f"The report is {options.json}")
    sys.exit(0 if set(statuses.values()) <= {"passed", "skipped"} else 1)


if __name__ == "__main__":
    main()
