import os
import shutil
import threading

import pytest

from cafcn_deploy.inputs import watch

SETTLE = ["--settle", "0.3"]


@pytest.fixture
def inbox(tmp_path):
    (tmp_path / "inbox").mkdir()
    return tmp_path / "inbox"


def names(running):
    return [line["name"] for line in running.results]


def drop(folder, *photos):
    folder.mkdir(exist_ok=True)
    for photo in photos:
        shutil.copy(photo, folder)


def test_groups_run_as_they_come_and_again_when_they_change(start, cli, inbox, cups, read_results, tmp_path):
    table, astronaut, cat, *_ = sorted(cups.iterdir())
    drop(inbox / "old", table, cat)
    running = start("--watch", inbox, *SETTLE)
    running.until(lambda: len(running.results) == 2)
    drop(inbox / "new", table, astronaut)
    running.until(lambda: len(running.results) == 4)
    (inbox / "new" / table.name).rename(inbox / "new/renamed.jpg")
    running.until(lambda: "new/renamed.jpg" in names(running))
    assert running.stop() == 0

    cli("run", "--groups", inbox, "--out", tmp_path / "batch")
    assert sorted(map(str, running.results)) == sorted(map(str, read_results(tmp_path / "batch")))
    assert sorted(path.name for path in (running.out / "masks/new").iterdir()) == ["2-astronaut.png", "renamed.png"]

    drop(inbox / "later", cat, astronaut)
    shutil.move(inbox / "old", tmp_path / "archived")
    resumed = start("--watch", inbox, "--stdout", *SETTLE)
    resumed.until(lambda: "later: 2 photos" in resumed.log)
    assert resumed.stop() == 0
    assert (len(resumed.results), resumed.log.count('{"name"')) == (6, 2)
    assert (resumed.out / "masks/old/3-cat.png").exists()


def test_a_name_that_is_used_again_moves_the_old_batch_aside(start, inbox, cups):
    table, astronaut, cat, *_ = sorted(cups.iterdir())
    drop(inbox / "a", table, cat)
    running = start("--watch", inbox, *SETTLE)
    running.until(lambda: len(running.results) == 2)
    (edited := running.out / "masks/a/3-cat.png").write_bytes(b"retouched")
    drop(inbox / "a", astronaut)
    running.until(lambda: len(running.results) == 3)
    assert running.stop() == 0
    (earlier,) = (running.out / "earlier").iterdir()
    assert (earlier / edited.relative_to(running.out)).read_bytes() == b"retouched"
    assert len((earlier / "results.jsonl").read_text().splitlines()) == 2


def test_a_clash_a_loop_and_an_inbox_that_goes_away_do_not_end_the_watch(start, inbox, cups, tmp_path):
    table, astronaut, *_ = sorted(cups.iterdir())
    (mine := tmp_path / "out/masks/a/1-table.png").parent.mkdir(parents=True)
    mine.write_text("drawn by hand")
    drop(inbox / "a", table, astronaut)
    drop(inbox / "b", table, astronaut)
    (inbox / "b/up").symlink_to(inbox)
    (inbox / "self").symlink_to(inbox / "self")
    running = start("--watch", inbox, *SETTLE, "--save", "mask,coco")
    running.until(lambda: "is not from an earlier run" in running.log and len(running.results) == 2)
    inbox.rename(tmp_path / "away")
    running.until(lambda: "waiting until it is back" in running.log)
    (tmp_path / "away").rename(inbox)
    drop(inbox / "c", table, astronaut)
    running.until(lambda: "c/1-table.jpg" in (running.out / "labels/coco.json").read_text())
    assert running.stop() == 1
    assert [name[0] for name in names(running)] == list("bbcc") and mine.read_text() == "drawn by hand"


def test_half_copied_folders_are_waited_for(inbox, cups, monkeypatch):
    monkeypatch.setattr(watch, "PATIENCE", 10_000)
    whole = (cups / "3-cat.jpg").read_bytes()
    for name, file, data in [("a", "1.jpg", whole[:9000]), ("b", "2.jpg.part", whole), ("c", "1.jpg", whole)]:
        drop(inbox / name, cups / "1-table.jpg")
        (inbox / name / file).write_bytes(data)
    folders = filter(None, watch.settled_groups(inbox, 0.05, threading.Event()))
    assert list(next(folders)) == ["c"]
    (inbox / "a/1.jpg").write_bytes(whole)
    assert list(next(folders)) == ["a"]
    (inbox / "b/2.jpg.part").rename(inbox / "b/2.jpg")
    assert [photo.name for photo in next(folders)["b"]] == ["1-table.jpg", "2.jpg"]


def test_a_photo_that_stays_broken_is_reported_and_the_watch_goes_on(start, inbox, cups):
    running = start("--watch", inbox, "--settle", "0.05")
    running.until(lambda: "Watching" in running.log)
    drop(inbox / "a", cups / "1-table.jpg", cups / "3-cat.jpg")
    (inbox / "a/broken.jpg").write_bytes(b"not a photo")
    running.until(lambda: "a/broken.jpg" in names(running))
    odd = os.fsdecode(b"caf\xe9")
    drop(inbox / odd, cups / "1-table.jpg")
    running.until(lambda: f"{odd}/1-table.jpg" in names(running))
    assert running.stop() == 1
    assert ["error" in line for line in running.results] == [False, False, True, False]
