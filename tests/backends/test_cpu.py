"""The CPU back ends as guests: of a container, of another program, and of a machine where one of them crashes."""

import os
import subprocess
import sys

import pytest

from cafcn_deploy.backends.cpu.host import cpu_quotas


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "150000 100000"}, [2]),
        ("0::/", {"cpu.max": "max 100000"}, []),
        ("0::/a.slice/b", {"a.slice/cpu.max": "50000 100000", "a.slice/b/cpu.max": "max 100000"}, [1]),
        (
            "3:cpu,cpuacct:/docker/x\n2:cpuset:/",
            {"cpu/cpu.cfs_quota_us": "300000", "cpu/cpu.cfs_period_us": "100000"},
            [3],
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, []),
    ],
)
def test_reads_the_quota_of_either_kind_of_control_group(groups, files, cores, tmp_path):
    for name, text in (files | {"groups": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert list(cpu_quotas(tmp_path / "groups", tmp_path)) == cores


def test_the_host_keeps_openvinos_converter_which_we_never_import():
    script = """
import sys, types
import cafcn_deploy.backends.cpu.openvino
assert not [name for name in sys.modules if "telemetry" in name or "ovc" in name]
sys.modules["openvino.tools.ovc"] = types.SimpleNamespace(convert_model=print)  # the real one reports to Intel
from openvino import convert_model
assert convert_model is print
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("crashing", "other"), [("onnxruntime", "openvino"), ("openvino", "onnxruntime")])
def test_a_runtime_that_aborts_on_import_does_not_stop_the_other(crashing, other, cli, tmp_path):
    (tmp_path / f"{crashing}.py").write_text("import os; os._exit(134)")
    paths = os.pathsep.join([str(tmp_path), *sys.path])
    done = cli(
        "build-engine", "--precision", "fp32", env=os.environ | {"PYTHONPATH": paths, "CAFCN_CACHE": str(tmp_path)}
    )
    assert f"Chose {other} fp32" in done.stdout and "crashed with status 134" in done.stdout


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_two_threads_may_be_the_first_to_read_openvinos_tensors():
    """Only a process's first reading can deadlock, and not every time, so many processes try."""
    script = """
import os, signal, threading
from concurrent.futures import ThreadPoolExecutor
from cafcn_deploy.backends.cpu.openvino import openvino

def read(tensor):
    together.wait()
    return tensor.data.size

given = openvino.op.Parameter(openvino.Type.f32, openvino.Shape([3]))
model = openvino.Core().compile_model(openvino.Model([given], [given]), "CPU")
together, tensors = threading.Barrier(2), [model.create_infer_request().get_input_tensor() for _ in range(2)]
for _ in range(200):
    if not os.fork():
        signal.alarm(20)
        os._exit(sum(ThreadPoolExecutor(2).map(read, tensors)))
    assert os.waitstatus_to_exitcode(os.wait()[1]) == 6
"""
    subprocess.run([sys.executable, "-c", script], check=True)
