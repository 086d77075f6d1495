import json
import shutil

import pytest
from PIL import Image


def test_a_model_and_predictions_side_by_side(cli, dataset, tmp_path):
    cli("run", "--groups", dataset / "images", "--out", tmp_path / "out")
    written, perfect, report = tmp_path / "out/masks", dataset / "masks", tmp_path / "new/scores.json"
    sources = ["--model", "edge", "--predictions", written, "--predictions", perfect]
    done = cli("eval", "--data", dataset, *sources, "--per-group", "--json", report, "--plots", tmp_path / "plots")
    scores = json.loads(report.read_text())
    compared = scores.pop("compared")
    assert scores == compared["edge"]
    assert scores["photos"] == 18
    for key in ("s_measure", "max_f", "mae", "weighted_f"):
        assert compared[str(written)][key] == pytest.approx(scores[key])
        assert compared[str(perfect)][key] == pytest.approx(0 if key == "mae" else 1, abs=0.03)  # soft edges
    assert len(scores["groups"]) == 3
    assert all(group in done.stdout for group in scores["groups"])
    assert [Image.open(tmp_path / "plots" / name).format for name in ("pr.png", "roc.png", "f.png")] == ["PNG"] * 3


@pytest.mark.parametrize("options", [["--protocol", "paper"], ["--references", "3", "--refine"]])
def test_smaller_groups_still_score_every_photo(cli, dataset, tmp_path, options):
    cli("eval", "--data", dataset, *options, "--json", tmp_path / "scores.json")
    assert json.loads((tmp_path / "scores.json").read_text())["photos"] == 18


@pytest.mark.parametrize("folder", ["data/images", "data/masks", "predictions"])
def test_an_input_is_never_overwritten(cli, dataset, tmp_path, folder):
    shutil.copytree(dataset, tmp_path / "data")
    shutil.copytree(dataset / "masks", tmp_path / "predictions")
    target = next((tmp_path / folder).glob("*/*"))
    before = target.read_bytes()
    done = cli("eval", "--data", "data", "--predictions", "predictions", "--json", target, status=2, cwd=tmp_path)
    assert "one of the inputs" in done.stderr
    assert target.read_bytes() == before


def test_bad_predictions_are_named(cli, dataset, tmp_path):
    shutil.copytree(dataset / "masks", folder := tmp_path / "predictions")
    Image.new("L", (8, 8)).save(path := next(folder.glob("*/*")))
    assert "(8, 8)" in cli("eval", "--data", dataset, "--predictions", folder, status=2).stderr
    path.unlink()
    assert f"{path}: missing" in cli("eval", "--data", dataset, "--predictions", folder, status=2).stderr


def test_json_goes_through_a_link_and_does_not_replace_it(cli, dataset, tmp_path):
    (link := tmp_path / "link.json").symlink_to(tmp_path / "scores.json")
    cli("eval", "--data", dataset, "--predictions", dataset / "masks", "--json", link)
    assert link.is_symlink() and json.loads((tmp_path / "scores.json").read_text())["mae"] < 0.01
