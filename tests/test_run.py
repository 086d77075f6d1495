"""`run` on folders of photos, as a careful user and a careless one would call it."""

import json
import os
import resource
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
from PIL import Image


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def names(folder):
    return {path.name for path in folder.iterdir()}


@pytest.fixture
def group(cups, tmp_path, predictor):
    return shutil.copytree(cups, tmp_path / "photos")


@pytest.fixture
def groups(cups, tmp_path, predictor):
    for name in "abc":
        shutil.copytree(cups, tmp_path / "root" / name)
    return tmp_path / "root"


def test_every_output(cli, group, tmp_path, predictor, read_results):
    out = tmp_path / "out"
    done = cli("run", "--group", group, "--out", out, "--save", "mask,overlay,cutout,sheet,attention", "--stdout")
    records, expected = read_results(out), predictor.predict(group)
    assert [json.loads(line) for line in done.stdout.splitlines()] == records
    assert [record["name"] for record in records] == sorted(names(group))
    assert records[3] == {"name": "4-rocket.jpg", "present": True, "box": list(expected[3].box)} | {
        "score": round(expected[3].score, 4),
        "area": round(expected[3].area, 6),
        "width": 480,
        "height": 360,
        "quality": round(expected[3].quality, 3),
        "instances": json.loads(json.dumps([instance.as_record() for instance in expected[3].instances])),
    }
    assert np.array_equal(Image.open(out / "masks/4-rocket.png"), expected[3].mask)
    assert (
        Image.open(out / "overlays/4-rocket.jpg").size == Image.open(out / "attention/4-rocket.jpg").size == (480, 360)
    )
    cutout, photo = np.asarray(Image.open(out / "cutouts/4-rocket.png")), np.asarray(Image.open(group / "4-rocket.jpg"))
    shown = cutout[..., 3] > 0
    assert 0.05 < shown.mean() < 0.3
    solid = cutout[..., 3] == 255
    assert np.array_equal(cutout[solid, :3], photo[solid]) and not cutout[~shown].any()
    assert Image.open(out / "sheets/sheet.jpg").size == (8 * 192, 2 * 192)


def test_awkward_names_each_get_a_mask(cli, group, tmp_path, read_results):
    folder = tmp_path / "names"
    folder.mkdir()
    photos = ["a.jpg", "a.png", "a.jpg.jpg", "v1.2.jpg", "v1.3.jpg", "IMG_1.JPG", "café 猫.jpg", "[red]\x1b[2J\n.jpg"]
    for name in [*photos, os.fsdecode(b"latin\xe9.jpg"), "._a.jpg", ".hidden.jpg", "notes.txt"]:
        shutil.copy(group / "1-table.jpg", folder / name)
    (folder / "\x1b[2Jbad.jpg").touch()
    done = cli("run", "--group", folder, "--out", tmp_path / "out", status=1)
    assert "\x1b" not in done.stderr
    masks = names(tmp_path / "out/masks")
    assert len(masks) == 9 and {"a.jpg.png", "a.png.png", "v1.2.png", "IMG_1.png", "café 猫.png"} <= masks
    assert {record["name"] for record in read_results(tmp_path / "out")} >= set(photos)


def test_an_unreadable_photo_is_named_and_the_rest_are_done(cli, group, tmp_path, read_results):
    (group / "half.jpg").write_bytes((group / "1-table.jpg").read_bytes()[:9000])
    os.mkfifo(group / "pipe.jpg")
    done = cli("run", "--group", group, "--out", tmp_path / "out", status=1)
    assert "half.jpg" in done.stderr and len(names(tmp_path / "out/masks")) == 8
    assert [record["name"] for record in read_results(tmp_path / "out") if "error" in record] == ["half.jpg"]


@pytest.mark.parametrize(("option", "folder"), [("--group", "missing"), ("--group", "."), ("--groups", ".")])
def test_an_empty_or_missing_folder_gets_one_line(cli, tmp_path, option, folder):
    done = cli("run", option, tmp_path / folder, "--out", tmp_path / "out", status=2)
    assert len(done.stderr.splitlines()) == 1 and not names(tmp_path)


def test_a_group_of_one_says_so(cli, group, tmp_path, read_results):
    (tmp_path / "one").mkdir()
    shutil.copy(group / "1-table.jpg", tmp_path / "one")
    assert "plain saliency" in cli("run", "--group", tmp_path / "one", "--out", tmp_path / "out").stderr
    assert read_results(tmp_path / "out")[0]["area"] > 0.2


def test_outputs_beside_the_photos_are_never_read_back(cli, groups, read_results):
    before = contents(groups)
    for _ in range(2):
        cli("run", "--groups", groups, "--out", groups, "--save", "mask,sheet")
        assert len(read_results(groups)) == 24
    assert contents(groups).items() >= before.items()


@pytest.mark.parametrize("theirs", ["masks/a/1-table.png", "results.jsonl", "masks"])
def test_files_that_are_not_ours_are_never_replaced(cli, groups, tmp_path, theirs):
    (path := tmp_path / "out" / theirs).parent.mkdir(parents=True)
    path.write_text("drawn by hand")
    assert theirs in cli("run", "--groups", groups, "--out", tmp_path / "out", status=2).stderr
    assert path.read_text() == "drawn by hand"


def test_a_second_run_moves_the_first_aside_and_overwrite_deletes_it(cli, group, tmp_path):
    out = tmp_path / "out"
    cli("run", "--group", group, "--out", out, "--save", "mask,overlay")
    (out / "notes.txt").write_text("mine")
    (out / "masks/notes.txt").write_text("mine too")
    (out / "overlays/3-cat.jpg").write_text("edited")
    (group / "1-table.jpg").unlink()
    first = {path: data for path, data in contents(out).items() if path[0] != "." and "notes" not in path}
    done = cli("run", "--group", group, "--out", out)
    (earlier,) = (out / "earlier").iterdir()
    assert done.stderr.count(str(earlier)) == 1 and contents(earlier).items() >= first.items()
    assert names(out / "masks") == {f"{photo.stem}.png" for photo in group.iterdir()} | {"notes.txt"}
    cli("run", "--group", group, "--out", out, "--save", "none", "--overwrite", "--min-score", "1", "--threads", "1")
    assert names(out / "earlier") == {earlier.name} and names(out / "masks") == {"notes.txt"}
    assert names(out) == {".cafcn", "earlier", "masks", "notes.txt", "results.jsonl"}


def test_several_references_are_several_objects(cli, group, tmp_path, read_results):
    (tmp_path / "cup").mkdir()
    for name in ("4-rocket.jpg", "7-gravel.jpg"):
        shutil.copy(group / name, tmp_path / "cup")
    out, references = tmp_path / "out", ["--reference", tmp_path / "cup", "--reference", group / "8-no-cup.jpg"]
    cli("run", "--group", group, "--out", out, *references, "--save", "mask,overlay")
    lines = read_results(out)
    assert [line["object"] for line in lines] == ["cup", "8-no-cup"] * 8
    assert [line["present"] for line in lines[6:8] + lines[-2:]] == [True, False, False, True]
    assert len(names(out / "masks/cup")) == len(names(out / "masks/8-no-cup")) == len(names(out / "overlays")) == 8
    done = cli("run", "--group", group, "--out", out, *references, *references[:2], status=2)
    assert "two objects are named cup" in done.stderr


def test_what_a_library_prints_stays_out_of_the_results(group, tmp_path):
    noisy = "import atexit, os; atexit.register(os.write, 1, b'noise'); from cafcn_deploy.cli import app; app()"
    command = [sys.executable, "-c", noisy, "run", "--group", group, "--out", tmp_path / "out", "--stdout"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout == (tmp_path / "out/results.jsonl").read_text() and "noise" in done.stderr


def test_a_closed_pipe_ends_the_run_quietly(groups, tmp_path, read_results):
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "cafcn_deploy", "run", "--groups", groups, "--out", tmp_path / "out", "--stdout"]
    done = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    (line,) = done.stderr.splitlines()
    assert (done.returncode, len(read_results(tmp_path / "out"))) == (141, 1) and "output was closed" in line


def test_outputs_cannot_be_the_inputs_of_a_run_that_replaces_them(cli, group, tmp_path):
    cli("run", "--group", group, "--out", tmp_path / "out", "--save", "overlay")
    cli("run", "--group", tmp_path / "out/overlays", "--out", tmp_path / "out", status=2)
    assert len(names(tmp_path / "out/overlays")) == 8


def test_a_killed_run_resumes_to_the_same_files(cli, cups, tmp_path, predictor, read_results):
    for number in range(60):
        shutil.copytree(cups, tmp_path / f"root/{number}")
    arguments = ["run", "--groups", str(tmp_path / "root"), "--out"]
    cli(*arguments, tmp_path / "whole")
    with subprocess.Popen([sys.executable, "-m", "cafcn_deploy", *arguments, tmp_path / "out"]) as child:
        while child.poll() is None and not (tmp_path / "out/masks/12").exists():
            time.sleep(0.002)
        child.kill()
    assert contents(tmp_path / "out/masks").items() <= contents(tmp_path / "whole/masks").items()
    kept = (tmp_path / "out/masks/0/1-table.png").stat().st_mtime_ns
    assert "groups were already done" in cli(*arguments, tmp_path / "out", "--resume").stderr
    assert (tmp_path / "out/masks/0/1-table.png").stat().st_mtime_ns == kept
    assert contents(tmp_path / "out/masks") == contents(tmp_path / "whole/masks")
    assert read_results(tmp_path / "out") == read_results(tmp_path / "whole")


def test_resume_redoes_what_has_changed(cli, groups, tmp_path, read_results):
    arguments = ["run", "--groups", groups, "--out", tmp_path / "out", "--resume"]
    cli(*arguments)
    (groups / "a/1-table.jpg").unlink()
    (tmp_path / "out/masks/b/3-cat.png").unlink()
    assert "1 of 3 groups" in cli(*arguments).stderr
    assert len(read_results(tmp_path / "out")) == len(contents(tmp_path / "out/masks")) == 23
    assert "already done" not in cli(*arguments, "--threshold", "0.7").stderr


def test_a_full_disk_leaves_only_whole_files(cli, group, tmp_path, read_results):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    out = tmp_path / "out"
    done = cli("run", "--group", group, "--out", out, "--save", "mask,cutout", status=2, preexec_fn=limit)
    assert "File too large" in done.stderr
    for path in out.glob("[!.]*/*"):
        Image.open(path).load()
    assert len(read_results(out)) < 8


def test_a_run_opens_no_connection_and_leaves_no_identifier(cups, tmp_path):
    if not shutil.which("strace"):
        pytest.skip("strace is not installed")
    (home := tmp_path / "home").mkdir()
    environment = {"HOME": str(home), "PATH": os.environ["PATH"]}
    trace = ["strace", "-f", "-qq", "--seccomp-bpf", "-e", "trace=socket,connect", "-o", tmp_path / "trace"]
    command = [sys.executable, "-m", "cafcn_deploy", "run", "--group", cups, "--out", tmp_path / "out"]
    subprocess.run([*trace, *command], env=environment, check=True)
    assert "AF_INET" not in (tmp_path / "trace").read_text()
    assert contents(home) and all(path.startswith(".cache/cafcn-deploy/engines/") for path in contents(home))


def test_help_imports_no_runtime():
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "cafcn_deploy", "--help"], capture_output=True)
    imported = {line.split(b"|")[-1].strip() for line in done.stderr.splitlines()}
    assert b"build-engine" in done.stdout and not imported & {b"numpy", b"openvino", b"onnxruntime", b"torch", b"cv2"}
