"""`build-engine`, and the cache behind `run`, with real builds."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec
import psutil
import pytest

from cafcn_deploy.backends import installed, obstacle
from cafcn_deploy.backends.base import Variant
from cafcn_deploy.backends.cuda.gpu import kernel_obstacle
from cafcn_deploy.bundle import open_bundle
from cafcn_deploy.engine import build
from cafcn_deploy.engine.cache import build_engine, obtain_engine
from cafcn_deploy.engine.record import Request, checksums, read_engine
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
    cli("build-engine", *PLAIN, "--out", folder / "out", env=os.environ | {"CAFCN_CACHE": str(folder / "cache")})
    return folder


@pytest.fixture
def built(first_build, home, tmp_path):
    """A cache with one explicit build in it, and that build's `--out`."""
    shutil.copytree(first_build, tmp_path, dirs_exist_ok=True)
    return tmp_path / "out"


def edit_record(folder, **changes):
    path = folder / "engine.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def engines(home):
    return [path for path in home.iterdir() if path.is_dir()]


def test_run_uses_the_last_explicit_build(built, cli, cups, tmp_path):
    assert obtain_engine(EDGE, Request()).record.variant == REFERENCE
    report = cli("build-engine", "--backend", "onnxruntime", "--precision", "fp16").stdout
    assert "difference from FP32" in report and "Chose onnxruntime fp16" in report
    done = cli("run", "--group", cups, "--out", tmp_path / "masks")
    assert "onnxruntime fp16" in done.stderr and "Building" not in done.stderr
    assert obtain_engine(EDGE, Request(precision="fp32")).record.variant == REFERENCE


@pytest.mark.parametrize(
    "wish",
    [Request("onnxruntime", "bf16"), Request("openvino", "auto", "plugin"), Request("tensorrt-rtx", "auto", "plugin")],
    ids=str,
)
def test_an_option_that_cannot_be_honoured_is_refused(built, wish):
    with pytest.raises(BackendError):
        obtain_engine(EDGE, wish)
    with pytest.raises(BackendError):
        build_engine(EDGE, wish, None, print)


@pytest.mark.skipif(not obstacle("tensorrt"), reason="needs a machine where TensorRT cannot run")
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
        build_engine(open_bundle(built), Request(attention="plugin"), None, print)


def test_an_engine_that_disagrees_is_not_kept(built, monkeypatch):
    monkeypatch.setattr(build, "TOLERANCE", 1e-12)
    with pytest.raises(BackendError, match="differs from FP32"):
        build_engine(EDGE, Request("onnxruntime", "fp16"), None, print)
    assert obtain_engine(EDGE, Request()).record.variant == REFERENCE


def test_out_runs_without_a_cache_and_overwrites_only_a_bundle(built, home, cli, tmp_path):
    shutil.rmtree(home)
    assert obtain_engine(open_bundle(built), Request()).folder == built / "engine"
    assert not home.exists()
    (built / "notes.txt").write_text("mine")
    assert "not a bundle's" in cli("build-engine", *PLAIN, "--out", built, status=2).stderr
    assert (built / "notes.txt").read_text() == "mine"


def test_calibration_reads_subfolders_and_outlives_a_rebuild(home, cups, tmp_path, monkeypatch):
    monkeypatch.setattr(build, "TOLERANCE", 1)  # the ranges are the subject here, not their quality
    (photos := tmp_path / "photos/deep").mkdir(parents=True)
    for photo in sorted(cups.iterdir())[:3]:
        shutil.copy(photo, photos)
    engine = build_engine(EDGE, Request("onnxruntime", "int8"), photos.parent, print)
    ranges = (engine.folder / "calibrated.json").read_bytes()
    assert json.loads(ranges) != json.loads(EDGE.read("ranges.json"))
    edit_record(engine.folder, fingerprint="an older runtime")
    rebuilt = obtain_engine(EDGE, Request())
    assert rebuilt.folder != engine.folder and rebuilt.record.files == engine.record.files


def test_calibration_without_photos_is_refused(home, cli, tmp_path):
    assert "no photos" in cli("build-engine", *PLAIN, "--calibration", tmp_path, status=2).stderr


@pytest.mark.parametrize("harm", ["stale", "corrupt", "missing", "record"])
def test_a_harmed_engine_is_rebuilt_as_it_was_chosen(built, harm):
    first = obtain_engine(EDGE, Request())
    {
        "stale": lambda: edit_record(first.folder, fingerprint="an older runtime"),
        "corrupt": lambda: (first.folder / "encoder.onnx").write_bytes(b"\xff" * 100),
        "missing": (first.folder / "bank.onnx").unlink,
        "record": lambda: (first.folder / "engine.json").write_bytes(b"\xff{"),
    }[harm]()
    second = obtain_engine(EDGE, Request("onnxruntime", "fp32") if harm == "record" else Request())
    assert second.folder != first.folder and second.record.variant == REFERENCE and second.is_usable(EDGE)
    assert obtain_engine(EDGE, Request("onnxruntime", "fp32")) == second


def test_an_unchecked_engine_is_checked_at_its_first_load(built, home, caplog):
    shutil.rmtree(home)
    with (built / "engine/bank.onnx").open("ab") as file:
        file.write(b"\x32\x01x")  # a description: harmless, and lost in a rebuild
    edit_record(built / "engine", difference=None, milliseconds=None, files=checksums(built / "engine"))
    engine = obtain_engine(open_bundle(built), Request())
    assert engine.record.difference == 0 and engine.record.files == read_engine(built / "engine").record.files
    assert obtain_engine(open_bundle(built), Request()) == engine


@pytest.mark.skipif(not obstacle("tensorrt-rtx"), reason="needs a machine where TensorRT-RTX cannot run")
def test_an_engine_that_cannot_run_here_is_never_picked(built, cli, cups, tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    done = cli("build-engine", "--backend", "tensorrt-rtx", "--precision", "fp16", "--out", built)
    assert "unchecked" in done.stdout and "building the encoder" in done.stderr
    assert read_engine(built / "engine").record.difference is None and (built / "engine/encoder.engine").exists()
    for bundle in (EDGE, open_bundle(built)):
        assert obtain_engine(bundle, Request()).record.variant == REFERENCE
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
    before = obtain_engine(EDGE, Request())
    command = [sys.executable, "-m", "cafcn_deploy", "build-engine", "--backend", "onnxruntime"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as builder:
        while not (list(home.glob("building-*/*/job.json")) and (children := psutil.Process(builder.pid).children())):
            assert builder.poll() is None
            time.sleep(0.02)
        builder.kill()
    _, left = psutil.wait_procs(children, timeout=3)
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)
    assert not list(home.glob("building-*/*/outcome.json")), "the child went on building"
    assert obtain_engine(EDGE, Request()) == before
    cli("build-engine", *PLAIN)
    assert not list(home.glob("building-*"))


def test_the_builder_imports_nothing_from_the_working_directory(home, tmp_path, monkeypatch):
    (tmp_path / "msgspec.py").write_text("raise SystemExit(7)")
    monkeypatch.setattr(sys, "path", [str(Path(entry).resolve()) for entry in sys.path])
    monkeypatch.chdir(tmp_path)
    assert obtain_engine(EDGE, Request("onnxruntime", "fp32")).is_usable(EDGE)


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
    attention = "native" if kernel_obstacle() else "plugin"
    cli("build-engine", "--backend", "torch", "--precision", "fp16", "--attention", attention)
    assert "torch fp16" in cli("run", "--group", cups, "--out", tmp_path / "out").stderr
    assert len(read_results(tmp_path / "out")) == len(list((tmp_path / "out/masks").iterdir())) == 8
