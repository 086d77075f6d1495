"""Nothing in an output folder is lost unasked."""

import json
import os
import random
import shutil
import sys
import threading
from pathlib import Path

import pytest
from PIL import Image

from cafcn_deploy import InputError, Output, OutputError, PhotoJob, StreamJob


def files(folder):
    """The visible files, by their path within the folder."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file() and not path.is_symlink()]
    return {str(path): (folder / path).read_bytes() for path in paths if not any(p[0] == "." for p in path.parts)}


@pytest.fixture(scope="module")
def small(cups):
    return [Image.open(path).resize((96, 72)) for path in sorted(cups.iterdir())]


@pytest.fixture
def root(small, tmp_path):
    for number, photo in enumerate(small[1:5]):
        (tmp_path / "root" / "ab"[number // 2]).mkdir(parents=True, exist_ok=True)
        photo.save(tmp_path / "root" / "ab"[number // 2] / f"{number % 2}.jpg")
    return tmp_path / "root"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def run(predictor, root, out):
    def run_groups(save=None, resume=False, overwrite=False, folder=root):
        return PhotoJob(folder, Output(out, save, overwrite), subfolders=True, resume=resume).run(predictor)

    return run_groups


def test_an_exact_repeat_replaces_its_own_outputs(run, out):
    run("mask,coco,yolo,review")
    before = files(out)
    assert run("mask,coco,yolo,review").done == 4
    assert files(out) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("edited", ["results.jsonl", "masks/a/0.png", "labels/coco.json"])
def test_an_edited_file_outlives_the_next_run(run, out, edited, overwrite):
    run("mask,coco")
    with (out / edited).open("ab") as file:
        file.write(b"checked\n")
    before = files(out)
    run("mask,coco", overwrite=overwrite)
    (earlier,) = (out / "earlier").iterdir()
    assert files(earlier) == ({edited: before[edited]} if overwrite else before)


def test_resume_keeps_what_is_finished_whatever_is_saved_now(run, root, out):
    run("cutout,coco")
    (out / "cutouts/a/0.png").write_bytes(b"retouched")
    before = files(out)
    shutil.move(root / "b", root / "c")
    assert run(resume=True).kept == 1
    assert run("mask", resume=True).done == 4
    after = files(out)
    assert all(after[path] == data for path, data in before.items() if path.startswith("cutouts"))
    assert {"cutouts/c/0.png", "masks/a/0.png"} <= after.keys() and not (out / "earlier").exists()
    names = [f"{group}/{number}.jpg" for group in "abc" for number in (0, 1)]
    assert sorted(json.loads(line)["name"] for line in after["results.jsonl"].splitlines()) == names
    assert [image["file_name"] for image in json.loads(after["labels/coco.json"])["images"]] == names


def test_a_changed_mask_beside_a_reference_is_not_resumed_over(predictor, root, out):
    def run(box):
        mask = Image.new("L", (96, 72))
        mask.paste(255, box)
        mask.save(root / "b/0.mask.png")
        os.utime(root / "b/0.mask.png", (box[0], box[0]))
        return PhotoJob(root / "a", Output(out), root / "b/0.jpg", resume=True).run(predictor).done

    assert [run((5, 5, 50, 50)), run((5, 5, 50, 50)), run((9, 9, 60, 60))] == [2, 0, 2]
    assert len(list(out.glob("earlier/*/masks/*"))) == 2


def test_inputs_that_link_to_old_outputs_are_refused(run, out, tmp_path):
    run("overlay")
    before = files(out)
    (tmp_path / "links/a").mkdir(parents=True)
    (tmp_path / "links/a/0.jpg").symlink_to(out / "overlays/a/0.jpg")
    with pytest.raises(OutputError, match="both an input and an output"):
        run(folder=tmp_path / "links", overwrite=True)
    assert files(out) == before


@pytest.mark.parametrize("ran_before", [False, True])
def test_a_subfolder_that_links_to_the_users_files_is_not_written_over(run, out, tmp_path, ran_before):
    if ran_before:
        run()
        shutil.rmtree(out / "masks/a")
    (tmp_path / "drawn").mkdir()
    (tmp_path / "drawn/0.png").write_text("drawn by hand")
    (out / "masks").mkdir(parents=True, exist_ok=True)
    (out / "masks/a").symlink_to(tmp_path / "drawn")
    with pytest.raises(OutputError, match="not from an earlier run"):
        run(overwrite=True)
    assert files(tmp_path / "drawn") == {"0.png": b"drawn by hand"}


def test_groups_may_lie_deeper_and_a_loop_is_no_harm(run, root, out):
    shutil.move(root / "b", root / "a/deeper")
    (root / "a/deeper/up").symlink_to(root)
    assert (run().done, run(resume=True).kept) == (4, 2)
    assert (out / "masks/a/deeper/1.png").exists()


@pytest.mark.parametrize("name", ["../up", "..", "CUP"])
def test_an_object_cannot_write_outside_its_own_folder(root, small, name):
    with pytest.raises(InputError, match="name"):
        PhotoJob(root / "a", references={"cup": small[0], name: small[1]})


def test_a_video_is_repeated_in_place_until_its_overlay_is_edited(predictor, small, out, tmp_path):
    small[1].save(tmp_path / "clip.gif", save_all=True, append_images=small[2:5], duration=40)

    def run_video():
        return StreamJob(tmp_path / "clip.gif", Output(out, "overlay")).run(predictor)

    assert run_video().done == run_video().done == 4 and not (out / "earlier").exists()
    (out / "overlays/000000.mp4").write_bytes(b"trimmed")
    run_video()
    assert [path.read_bytes() for path in out.glob("earlier/*/overlays/*")] == [b"trimmed"]


class Killed(BaseException):
    pass


class Fuse:
    """Stands for `kill -9`: from a chosen moment on, every call that could change the folder fails."""

    EVENTS = frozenset(["open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.symlink", "os.utime"])

    def __init__(self):
        self.folder, self.left, self.lock = None, 0, threading.Lock()
        sys.addaudithook(self.hook)

    def hook(self, event, arguments):
        if self.folder is None or event not in self.EVENTS:
            return
        if event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            return
        if any(str(path).startswith(self.folder) and not str(path).endswith(".lock") for path in arguments[:2]):
            with self.lock:
                self.left -= 1
                if self.left < 0:
                    raise Killed


@pytest.fixture(scope="module")
def fuse():
    return Fuse()


def precious(out, stale):
    """What could not be made again: the user's edits, and whatever came from photos that have since changed."""
    found = set()
    for path, data in files(out).items():
        if Path(path).name == "results.jsonl":
            lines = data.splitlines()
            found |= {
                line for line in lines if b"edit" in line or any(f'"{stem}.jpg'.encode() in line for stem in stale)
            }
        elif b"edit " in data or any(Path(path).with_suffix("").match(stem) for stem in stale):
            found.add(data)
    return found


@pytest.mark.parametrize("seed", range(6))
def test_random_runs_kills_edits_and_resumes_lose_nothing(run, root, out, small, fuse, tmp_path, seed):
    rng, edits = random.Random(seed), 0
    must_stay = set()
    for step in range(14):
        current = [path for path in files(out) if not path.startswith("earlier")]
        if current and rng.random() < 0.5:
            edits += 1
            path = out / rng.choice([*current, *["results.jsonl"] * 3])
            old = path.read_bytes() if path.exists() else b""
            must_stay.discard(old)
            if path.suffix == ".jsonl":
                must_stay.discard((old.splitlines() or [b""])[-1])
                path.write_bytes(old[:-2] + b', "edit": %d}\n' % edits)
            else:
                path.write_bytes(b"edit %d" % edits)
        stale = []
        if rng.random() < 0.35:
            group = rng.choice("ab")
            rng.choice(small).rotate(7 * step).save(root / group / "0.jpg")
            stale = [f"{group}/0", f"{group}/1"]
        must_stay |= precious(out, stale) if out.exists() else set()
        overwrite = not must_stay and rng.random() < 0.3
        fuse.folder, fuse.left = str(out), rng.choice([rng.randrange(50), 10**6])
        try:
            run(rng.choice([None, "mask", "mask,coco", "overlay,yolo"]), rng.random() < 0.6, overwrite)
        except Killed:
            pass
        except OutputError as error:  # the user made a file where none of ours was
            assert "not from an earlier run" in str(error)
            (out / "results.jsonl").rename(out / f"mine-{step}.jsonl")
        finally:
            fuse.folder = None
        after = files(out)
        lines = {line for path, data in after.items() if path.endswith(".jsonl") for line in data.splitlines()}
        assert not must_stay - lines - set(after.values()), step
    (out / "results.jsonl").unlink(missing_ok=True)
    assert run("mask", resume=True).done == 4
