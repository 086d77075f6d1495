"""What a user is told when the GPU cannot be used. The driver is a small C library that only describes a GPU."""

import os
import shutil
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux and g++")

DRIVER = """
#include <cstdlib>
#include <cstring>
extern "C" {
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int) { *device = 0; return 0; }
int cuDeviceGetName(char* name, int, int) { strcpy(name, "Mock"); return 0; }
int cuDriverGetVersion(int* version) { *version = atoi(getenv("MOCK_CUDA")); return 0; }
int cuDeviceGetAttribute(int* value, int which, int) {
  *value = which == 75 ? atoi(getenv("MOCK_SM")) / 10 : atoi(getenv("MOCK_SM")) % 10;
  return 0;
}
}
"""
TENSORRT = """
import os, sys
__version__ = "10.16.0"
class Logger:
    ERROR = 1
    def __init__(self, severity): pass
class Builder:
    def __init__(self, logger):
        if "MOCK_STARTS" not in os.environ:
            print("[TRT] [E] CUDA initialization failure with error: 35", file=sys.stderr)
            print("a later line", file=sys.stderr)
            raise TypeError("pybind11::init(): factory function returned nullptr")
    def __getattr__(self, name):
        print("[TRT] [E] out of memory", file=sys.stderr, flush=True)
        os._exit(9)
"""


@pytest.fixture
def machine(tmp_path):
    """Gives the environment of a machine with such a GPU, and a TensorRT that fails."""
    (mocks := tmp_path / "mocks").mkdir()
    subprocess.run(
        ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", mocks / "libcuda.so.1"], input=DRIVER.encode(), check=True
    )
    (mocks / "tensorrt.py").write_text(TENSORRT)
    (mocks / "pycuda.py").touch()
    (mocks / "sitecustomize.py").write_text("import sys; sys.modules['timm'] = None")  # no `torch` back end
    paths = {"LD_LIBRARY_PATH": str(mocks), "PYTHONPATH": os.pathsep.join([str(mocks), *sys.path])}
    common = os.environ | paths | {"CAFCN_CACHE": str(tmp_path / "cache")}
    return lambda sm=75, cuda=13000, **more: common | {"MOCK_SM": str(sm), "MOCK_CUDA": str(cuda)} | more


def test_auto_says_why_it_is_on_the_cpu_and_tries_again_after_a_driver_upgrade(machine, cli, cups, tmp_path):
    def run(cuda):
        return cli(
            "run", "--group", cups, "--out", tmp_path / "out", "--precision", "fp32", env=machine(cuda=cuda)
        ).stderr

    first, second, upgraded = run(13000), run(13000), run(13010)
    for output in (first, second):
        assert "Running on the CPU" in output and "error: 35" in output and "openvino fp32" in output
    assert "Building" in first and "Building" not in second and "Building" in upgraded
    (log,) = (tmp_path / "cache/logs").glob("*tensorrt.log")
    assert str(log) in first and "a later line" in log.read_text() and "TypeError" not in first


def test_a_first_run_starts_with_fp16_and_says_how_long_it_may_take(machine, cups, tmp_path):
    command = [sys.executable, "-m", "cafcn_deploy", "run", "--group", cups, "--out", tmp_path / "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=machine(MOCK_STARTS="1")) as run:
        line = next(line for line in run.stderr if "tensorrt" in line)
        run.terminate()
    assert line.startswith("Building tensorrt fp16,") and "minutes" in line


def test_a_cuda_12_driver_gets_the_cause_and_the_cure(machine, cli, tmp_path):
    (record := tmp_path / "mocks/tensorrt_cu13-10.16.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: tensorrt-cu13\nVersion: 10.16.0\n")
    environment = machine(cuda=12060)
    built = cli("build-engine", "--backend", "tensorrt", status=2, env=environment).stderr
    for output in (built, cli("doctor", env=environment).stdout):
        assert "tensorrt-cu13 needs a CUDA 13 driver" in output and "pip install '.[tensorrt-cu12]'" in output


def test_tensorrt_rtx_refuses_a_turing_card_at_once(machine, cli):
    pytest.importorskip("tensorrt_rtx_bindings")
    (line,) = cli("build-engine", "--backend", "tensorrt-rtx", status=2, env=machine(sm=75)).stderr.splitlines()
    assert "SM 80, 86, 89, 120, 121" in line and "SM 75" in line
