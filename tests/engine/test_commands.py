"""`build-engine`, and the cache behind `run`, with real builds."""

import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
from PIL import Image

import cafcn_deploy
from cafcn_deploy.backends import installed, runtime, why_unavailable
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cuda.gpu import find_gpu, why_kernel_unavailable
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine import check
from cafcn_deploy.engine.build import calibration_groups
from cafcn_deploy.engine.cache import build_engine, obtain_engine
from cafcn_deploy.engine.record import EngineOptions, checksums, read_engine
from cafcn_deploy.errors import BackendError
from cafcn_deploy.graphs.loading import inline_attention, load_graphs

EDGE = open_bundle("edge")
PLAIN = ("--backend", "onnxruntime", "--precision", "fp32")
REFERENCE = Variant("onnxruntime", "fp32")


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFCN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/engines" / EDGE.digest


@pytest.fixture(scope="module")
def first_build(tmp_path_factory, cli):
    folder = tmp_path_factory.mktemp("first")
    cli("build-engine", *PLAIN, env=os.environ | {"CAFCN_CACHE": str(folder / "cache")})
    shutil.copytree(EDGE.folder, folder / "out")
    (engine,) = engines(folder / "cache/engines" / EDGE.digest)
    shutil.copytree(engine, folder / "out/engine")
    return folder


@pytest.fixture
def built(first_build, home, tmp_path):
    """A cache with one explicit build in it, and a model folder that holds the same engine."""
    shutil.copytree(first_build, tmp_path, dirs_exist_ok=True)
    return tmp_path / "out"


def edit_record(folder, **changes):
    path = folder / "engine.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def engines(home):
    return [path for path in home.iterdir() if path.is_dir()]


def test_run_uses_the_last_explicit_build(built, cli, cups, tmp_path):
    assert obtain_engine(EDGE, EngineOptions()).record.variant == REFERENCE
    report = cli("build-engine", "--backend", "onnxruntime", "--precision", "fp16").stdout
    assert "difference from FP32" in report and "Chose onnxruntime fp16" in report
    done = cli("run", "--group", cups, "--out", tmp_path / "masks")
    assert "onnxruntime fp16" in done.stderr and "Building" not in done.stderr
    assert obtain_engine(EDGE, EngineOptions(precision="fp32")).record.variant == REFERENCE
    assert obtain_engine(EDGE.matcher, EngineOptions()).record.variant == Variant("onnxruntime", "fp16")


@pytest.mark.parametrize(
    "wish",
    [
        EngineOptions("onnxruntime", "bf16"),
        EngineOptions("openvino", "auto", "plugin"),
        EngineOptions("tensorrt-rtx", "auto", "plugin"),
    ],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_refused(built, wish):
    with pytest.raises(BackendError):
        obtain_engine(EDGE, wish)
    with pytest.raises(BackendError):
        build_engine(EDGE, wish, None, print)


@pytest.mark.skipif(not why_unavailable("tensorrt"), reason="needs a machine where TensorRT cannot run")
def test_tensorrt_is_refused_in_one_line(built, cli, cups, tmp_path):
    for command in (["build-engine"], ["run", "--group", cups, "--out", tmp_path / "masks"]):
        (line,) = cli(*command, "--backend", "tensorrt", status=2).stderr.splitlines()
        assert line.startswith("error: tensorrt")


def test_a_model_without_attention_refuses_the_plugin(built):
    data = inline_attention(load_graphs(EDGE)["decoder"]).SerializeToString()
    (built / "decoder.onnx").write_bytes(data)
    files = EDGE.manifest.files | {"decoder.onnx": hashlib.sha256(data).hexdigest()}
    (built / "manifest.json").write_bytes(msgspec.json.encode(msgspec.structs.replace(EDGE.manifest, files=files)))
    with pytest.raises(BackendError, match="has no co-attention"):
        build_engine(open_bundle(built), EngineOptions(attention="plugin"), None, print)


def test_an_engine_that_disagrees_is_not_kept(built, monkeypatch):
    monkeypatch.setattr(check, "MOST_DIFFERENCE", 1e-12)
    with pytest.raises(BackendError, match="differ from FP32"):
        build_engine(EDGE, EngineOptions("onnxruntime", "fp16"), None, print)
    assert obtain_engine(EDGE, EngineOptions()).record.variant == REFERENCE


def test_out_runs_without_a_cache_and_leaves_the_cache_alone(home, cli, tmp_path):
    cli("build-engine", "--backend", "openvino", "--precision", "fp32", "--out", tmp_path / "out")
    found = [obtain_engine(part, EngineOptions()).folder for part in open_bundle(tmp_path / "out").parts]
    assert found == [tmp_path / "out/engine", tmp_path / "out/engine/matcher"]
    assert not home.parent.exists()


def test_out_replaces_neither_another_model_nor_other_files(built, cli):
    def contents():
        return {path: path.read_bytes() for path in built.rglob("*") if path.is_file()}

    (built / "manifest.json").write_bytes(msgspec.json.encode(msgspec.structs.replace(EDGE.manifest, licence="mine")))
    before = contents()
    assert "holds another model" in cli("build-engine", *PLAIN, "--out", built, status=2).stderr
    assert contents() == before
    (built / "notes.txt").write_text("mine")
    assert "not a bundle's" in cli("build-engine", *PLAIN, "--model", built, status=2).stderr
    assert (built / "notes.txt").read_text() == "mine"


def test_a_first_run_builds_only_the_likeliest_engine(predictor):
    """The order is fixed, so the choice does not depend on how busy the machine is."""
    likeliest = runtime(installed()[0]).variants()[0]
    assert predictor.engine.record.variant == likeliest
    assert find_gpu() or platform.machine() != "x86_64" or likeliest == Variant("openvino", "int8")


def test_a_change_to_the_code_rebuilds_the_engine(built, cli, cups, tmp_path):
    shutil.copytree(Path(cafcn_deploy.__file__).parent, tmp_path / "clone/cafcn_deploy")
    run = partial(cli, "run", "--group", cups, "--out", tmp_path / "masks", cwd=tmp_path / "clone")
    assert "Building" not in run().stderr
    with (tmp_path / "clone/cafcn_deploy/graphs/rewrites.py").open("a") as source:
        source.write("FIXED = True\n")
    assert "Building" in run().stderr


def test_a_stopped_search_keeps_the_engine_that_it_finished(home):
    def stop(trial):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        build_engine(EDGE, EngineOptions(precision="fp32"), None, stop)
    assert [obtain_engine(EDGE, EngineOptions()).folder] == engines(home)


def test_calibration_reads_subfolders_and_outlives_a_rebuild(home, cups, tmp_path):
    shutil.copytree(cups, tmp_path / "photos/deep")
    engine = build_engine(EDGE, EngineOptions("openvino", "int8"), tmp_path / "photos", print)
    ranges = (engine.folder / "calibrated.json").read_bytes()
    assert json.loads(ranges) != json.loads(EDGE.read("ranges.json"))
    edit_record(engine.folder, fingerprint="an older runtime")
    rebuilt = obtain_engine(EDGE, EngineOptions())
    assert rebuilt.folder != engine.folder and rebuilt.record.variant == engine.record.variant
    assert (rebuilt.folder / "calibrated.json").read_bytes() == ranges


def test_calibration_on_a_grey_wall_is_refused(home, tmp_path):
    rng = np.random.default_rng(0)
    for index in range(8):
        Image.fromarray(rng.normal(128, 4, (96, 96, 3)).astype(np.uint8)).save(tmp_path / f"{index}.jpg")
    with pytest.raises(BackendError, match="IoU with FP32"):
        build_engine(EDGE, EngineOptions("openvino", "int8"), tmp_path, print)


def test_calibration_keeps_the_groups_of_many_subfolders(tmp_path):
    for shade in range(60):
        (tmp_path / str(shade)).mkdir()
        for index in range(5):
            Image.new("L", (8, 8), shade).save(tmp_path / f"{shade}/{index}.png")
    groups = calibration_groups(tmp_path, 8)
    assert {len(group) for group in groups} == {5} and 100 < 5 * len(groups) <= 128
    assert all(group.min() == group.max() for group in groups) and groups[-1].max() > 50


def test_calibration_without_photos_is_refused(home, cli, tmp_path):
    assert "no photos" in cli("build-engine", *PLAIN, "--calibration", tmp_path, status=2).stderr


@pytest.mark.parametrize("harm", ["stale", "corrupt", "missing", "record"])
def test_a_harmed_engine_is_rebuilt_as_it_was_chosen(built, harm):
    first = obtain_engine(EDGE, EngineOptions())
    {
        "stale": lambda: edit_record(first.folder, fingerprint="an older runtime"),
        "corrupt": lambda: (first.folder / "encoder.onnx").write_bytes(b"\xff" * 100),
        "missing": (first.folder / "bank.onnx").unlink,
        "record": lambda: (first.folder / "engine.json").write_bytes(b"\xff{"),
    }[harm]()
    second = obtain_engine(EDGE, EngineOptions("onnxruntime", "fp32") if harm == "record" else EngineOptions())
    assert second.folder != first.folder and second.record.variant == REFERENCE and second.is_usable(EDGE)
    assert obtain_engine(EDGE, EngineOptions("onnxruntime", "fp32")) == second


def test_an_unchecked_engine_is_checked_at_its_first_load(built, home, caplog):
    shutil.rmtree(home)
    with (built / "engine/bank.onnx").open("ab") as file:
        file.write(b"\x32\x01x")  # a description: harmless, and lost in a rebuild
    edit_record(built / "engine", agreement=None, milliseconds=None, files=checksums(built / "engine"))
    engine = obtain_engine(open_bundle(built), EngineOptions())
    assert (
        engine.record.agreement.difference < 1e-4 and engine.record.files == read_engine(built / "engine").record.files
    )
    assert obtain_engine(open_bundle(built), EngineOptions()) == engine


@pytest.mark.skipif(not why_unavailable("tensorrt-rtx"), reason="needs a machine where TensorRT-RTX cannot run")
def test_an_engine_that_cannot_run_here_is_never_picked(built, cli, cups, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    done = cli("build-engine", "--backend", "tensorrt-rtx", "--precision", "fp16", "--out", built)
    assert "unchecked" in done.stdout and "building the encoder" in done.stderr
    assert read_engine(built / "engine").is_unchecked and (built / "engine/encoder.engine").exists()
    for bundle in (EDGE, open_bundle(built)):
        assert obtain_engine(bundle, EngineOptions()).record.variant == REFERENCE
    done = cli("run", "--group", cups, "--out", tmp_path / "masks", "--backend", "tensorrt-rtx", status=2)
    assert "cannot run here" in done.stderr


def test_a_cache_that_cannot_be_written_only_costs_time(cli, cups, tmp_path, read_results):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    environment = os.environ | {"CAFCN_CACHE": str(tmp_path / "file/cache")}
    done = cli("run", "--group", cups, "--out", tmp_path / "out", *PLAIN, env=environment)
    assert "not kept" in done.stderr and len(read_results(tmp_path / "out")) == 8


def test_two_first_runs_at_once_build_one_engine(home, cli, cups, tmp_path):
    with ThreadPoolExecutor() as pool:
        runs = list(pool.map(lambda name: cli("run", "--group", cups, "--out", tmp_path / name, *PLAIN), "ab"))
    assert sum("Building" in run.stderr for run in runs) == len(engines(home)) == 1


def test_a_killed_build_leaves_the_last_engine_and_no_process(built, home, cli):
    before = obtain_engine(EDGE, EngineOptions())
    command = [sys.executable, "-m", "cafcn_deploy", "build-engine", "--backend", "onnxruntime"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as builder:
        while not (list(home.glob("building-*/*/job.json")) and (children := psutil.Process(builder.pid).children())):
            assert builder.poll() is None
            time.sleep(0.02)
        builder.kill()
    _, left = psutil.wait_procs(children, timeout=3)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)
    assert not list(home.glob("building-*/*-native/answer.json")), "the child went on building"
    assert obtain_engine(EDGE, EngineOptions()) == before
    cli("build-engine", *PLAIN)
    assert not list(home.glob("building-*"))


def test_the_builder_imports_nothing_from_the_working_directory(home, tmp_path, monkeypatch):
    (tmp_path / "msgspec.py").write_text("raise SystemExit(7)")
    monkeypatch.setattr(sys, "path", [str(Path(entry).resolve()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    assert obtain_engine(EDGE, EngineOptions("onnxruntime", "fp32")).is_usable(EDGE)


def test_auto_looks_for_a_gpu_without_importing_its_back_ends():
    script = (
        "import sys; from cafcn_deploy.backends import installed; from cafcn_deploy.backends.cuda.gpu import find_gpu;"
        "assert find_gpu() or not {'torch', 'tensorrt', 'tensorrt-rtx'} & set(installed()); installed();"
        "assert not {'torch', 'pycuda', 'tensorrt', 'tensorrt_rtx_bindings'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
@pytest.mark.skipif("torch" not in installed(), reason="needs a GPU and PyTorch")
def test_builds_and_runs_on_the_gpu(home, cli, cups, tmp_path, read_results):
    attention = "native" if why_kernel_unavailable() else "plugin"
    cli("build-engine", "--backend", "torch", "--precision", "fp16", "--attention", attention)
    assert "torch fp16" in cli("run", "--group", cups, "--out", tmp_path / "out").stderr
    assert len(read_results(tmp_path / "out")) == len(list((tmp_path / "out/masks").iterdir())) == 8
