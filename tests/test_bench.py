import json

import pytest
from PIL import Image

from cafcn_deploy.bench.power import Meter


def test_bench_writes_a_table_json_and_a_plot(cli, tmp_path):
    options = ["--backend", "onnxruntime", "--precision", "fp32", "--seconds", "0.01"]
    done = cli("bench", *options, "--json", tmp_path / "b.json", "--plot", tmp_path / "b.png")
    report = json.loads((tmp_path / "b.json").read_text())
    (engine,) = report["engines"]
    assert "onnxruntime fp32" in done.stdout and engine["difference_from_fp32"] < 1e-4
    assert list(engine["stages_ms"]) == ["read", "upload", "encode", "co-attend", "decode", "write"]
    assert [point["group"] for point in engine["throughput"]] == [2, 8, 64]
    assert {"processor", "power mode", "onnxruntime"} <= report["hardware"].keys()
    assert Image.open(tmp_path / "b.png").format == "PNG"


@pytest.mark.parametrize(
    ("rails", "watts"),
    [(["VDD_IN", "VDD_CPU_GPU_CV", "VDD_SOC"], 5), (["VDD_GPU_SOC", "VIN_SYS_5V0", "VDDQ_VDD2_1V8AO"], 10)],
)
def test_no_rail_is_counted_twice(tmp_path, rails, watts):
    (sensor := tmp_path / "1-0040/hwmon/hwmon1").mkdir(parents=True)
    for number, rail in enumerate(rails, start=1):
        for name, value in {f"in{number}_label": rail, f"in{number}_input": 5000, f"curr{number}_input": 1000}.items():
            (sensor / name).write_text(f"{value}\n")
    with Meter(tmp_path) as meter:
        pass
    assert meter.watts == watts
