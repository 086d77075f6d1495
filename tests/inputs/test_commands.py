"""Awkward inputs, from the command line to the files that it writes."""

import numpy as np
import pytest
from PIL import Image

pytestmark = pytest.mark.usefixtures("predictor")


def test_erased_pixels_stay_erased_and_a_thin_photo_ends_nothing(cli, cups, tmp_path, read_results):
    photo = np.array(Image.open(cups / "4-rocket.jpg").convert("RGBA"))
    photo[140:170, 100:130, 3] = 0  # the middle of the cup
    Image.fromarray(photo).save(tmp_path / "erased.png")
    Image.new("RGB", (1_200_000, 1), "red").save(tmp_path / "thin.png")
    out = tmp_path / "out"
    cli("run", "--group", tmp_path, "--reference", cups, "--save", "mask,cutout,overlay,attention,sheet", "--out", out)
    cutout, mask = (np.asarray(Image.open(out / kind / "erased.png")) for kind in ("cutouts", "masks"))
    assert cutout[..., 3].max() == 255 and not cutout[140:170, 100:130].any()
    assert not mask[145:165, 105:125].any()
    assert [line["width"] for line in read_results(out)] == [480, 1_200_000]


def test_a_cutout_as_a_reference_is_not_matched_on_what_it_hides(predictor, cups):
    visible = predictor.predict(cups)[3].mask > 127
    cup, hidden = (np.asarray(Image.open(cups / name)) for name in ("4-rocket.jpg", "8-no-cup.jpg"))
    masks = []
    for background in (cup, hidden):
        cutout = Image.fromarray(np.dstack([np.where(visible[..., None], cup, background), visible * np.uint8(255)]))
        masks.append(predictor.predict([cups / "6-grass.jpg"], references=[cutout])[0].mask)
    assert masks[0].any() and np.array_equal(*masks)


def test_a_folder_of_frames_is_searched_for_one_photos_object(cli, cups, tmp_path, read_results):
    cli(
        "run",
        "--video",
        cups,
        "--fps",
        "2",
        "--reference",
        cups / "1-table.jpg",
        "--save",
        "overlay",
        "--out",
        tmp_path,
    )
    assert [line["time"] for line in read_results(tmp_path)] == [number / 2 for number in range(8)]
    assert (tmp_path / "overlays/000000.mp4").exists()


@pytest.mark.parametrize("before", [["--group"], ["--video", "a.mp4"], ["--video", "a.mp4", "--reference"]])
def test_a_url_in_the_wrong_place_is_not_quoted(cli, tmp_path, before):
    done = cli("run", *before, "rtsp://admin:secret@127.0.0.1/live/secret", status=2, cwd=tmp_path)
    assert done.stderr == "error: rtsp://127.0.0.1: only --video and --camera take a URL\n"
