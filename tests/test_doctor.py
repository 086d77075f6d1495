import os
import sys

import pytest
import typer

from cafcn_deploy.backends import RUNTIMES, installed
from cafcn_deploy.backends.cuda.gpu import find_gpu
from cafcn_deploy.cli.doctor import command
from cafcn_deploy.doctor import KERNEL, OPENCV


def shadow(folder, monkeypatch, **modules):
    for name, source in modules.items():
        (folder / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(folder)


def findings(output):
    """Each back end's line, joined with its fix."""
    lines = output.split("\n\n")[1].replace("\n ", " ").splitlines()
    return {line[:20].strip(): line[21:] for line in lines}


def test_says_what_works_and_gives_a_fix_for_the_rest(capsys):
    command()
    output = capsys.readouterr().out
    found = findings(output)
    assert list(found) == [OPENCV, *RUNTIMES, KERNEL] and os.environ["CAFCN_CACHE"] in output
    assert all(found[name].startswith("works") for name in installed())
    assert all(line.startswith("works") or "fix: " in line for line in found.values())
    assert find_gpu() or all(found[name].startswith("no") for name in ("tensorrt", "tensorrt-rtx", KERNEL))


def test_broken_installs_are_findings(tmp_path, monkeypatch, capsys):
    broken = "raise ImportError('a library is gone')"
    shadow(tmp_path, monkeypatch, openvino="import os; os._exit(11)", onnxruntime=broken, torch=broken)
    with pytest.raises(typer.Exit) as ending:
        command()
    found = findings(capsys.readouterr().out)
    assert ending.value.exit_code == 2
    assert "crashed with status 11" in found["openvino"]
    assert "a library is gone" in found["torch"] and "pip install '.[train]'" in found["torch"]


def test_without_opencv_a_jetson_is_sent_to_its_page(tmp_path, cli, cups):
    (tmp_path / "cv2.py").write_text("raise ModuleNotFoundError(\"No module named 'cv2'\", name='cv2')")
    (tmp_path / "sitecustomize.py").write_text("import platform; platform.release = lambda: '5.15.148-tegra'")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    done = cli("run", "--group", cups, "--out", tmp_path / "out", status=2, env=environment)
    (line,) = done.stderr.splitlines()
    assert "OpenCV" in line and "docs/jetson.md" in line
