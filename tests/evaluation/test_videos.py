import json

import av
import compose
import cv2
import numpy as np
import pytest
from PIL import Image
from skimage import data

from cafcn_deploy import InputError
from cafcn_deploy.datasets.videos import open_videos
from cafcn_deploy.evaluation.following import Track, score_video, summarise_tracks


@pytest.fixture(scope="module")
def scenes():
    return [
        compose.compose(data.grass, [("cat", 350, 120, 150, 0), ("cup", x, 250, 110, 0)]) for x in (90, 98, 106, 114)
    ]


def write_video(path, pictures):
    with av.open(path, "w") as container:
        stream = container.add_stream("h264", 25, width=480, height=360)
        for frame in [*map(av.VideoFrame.from_image, pictures), None]:
            container.mux(stream.encode(frame))


def test_eval_scores_masks_and_boxes(cli, scenes, tmp_path):
    pictures = [picture for picture, _ in scenes]
    write_video(tmp_path / "masked.mp4", pictures)
    (tmp_path / "masks/masked").mkdir(parents=True)
    for number, (_, masks) in enumerate(scenes):
        masks["cup"].save(tmp_path / f"masks/masked/{number}.png")
    write_video(tmp_path / "boxed.mp4", [*pictures, compose.compose(data.grass, [])[0]])
    boxes = [cv2.boundingRect(np.asarray(masks["cup"])) for _, masks in scenes]
    boxes[3] = (300, 20, 50, 50)  # wrong on purpose
    rows = ["x,y,width,height", *(",".join(map(str, box)) for box in boxes), ",,,"]
    (tmp_path / "boxed.csv").write_text("\r\n".join(rows), "utf-8-sig")
    cli("eval", "--data", tmp_path, "--per-group", "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert min(scores["j"], scores["f"]) > 0.8
    assert (scores["found"], scores["gone"], scores["videos"]) == (pytest.approx(2 / 3), 1, 2)


def test_davis_has_a_track_for_each_object_of_its_validation_split(predictor, scenes, tmp_path):
    for name in ("pair", "trained-on"):
        for kind in ("JPEGImages", "Annotations"):
            (tmp_path / kind / "480p" / name).mkdir(parents=True)
        for number, (picture, masks) in enumerate(scenes):
            picture.save(tmp_path / f"JPEGImages/480p/{name}/{number:05d}.jpg")
            labels = Image.fromarray(np.asarray(masks["cup"]) // 128 + np.asarray(masks["cat"]) // 128 * 2)
            labels.putpalette([0, 0, 0, 128, 0, 0, 0, 128, 0])
            labels.save(tmp_path / f"Annotations/480p/{name}/{number:05d}.png")
    (tmp_path / "ImageSets/2017").mkdir(parents=True)
    (tmp_path / "ImageSets/2017/val.txt").write_text("pair\n")
    (video,) = open_videos(tmp_path)
    tracks = score_video(video, predictor)
    assert [(track.name, len(track.values["j"])) for track in tracks] == [("pair/1", 2), ("pair/2", 2)]
    assert summarise_tracks(tracks)["j"] > 0.8


def test_each_object_counts_the_same_but_each_gone_frame_does():
    tracks = [Track("a", {"found": [1, 1, 1], "gone": [1, 1, 1]}), Track("b", {"found": [0], "gone": [0]})]
    assert summarise_tracks(tracks) == {"found": 0.5, "gone": 0.75}


@pytest.mark.parametrize(("rows", "message"), [("1,2,30,40\n1,2,30,40", "not as many"), ("1,2,3", "line 2")])
def test_labels_that_do_not_fit_are_refused(predictor, scenes, tmp_path, rows, message):
    write_video(tmp_path / "a.mp4", [picture for picture, _ in scenes])
    (tmp_path / "a.csv").write_text(f"x,y,width,height\n{rows}\n")
    with pytest.raises(InputError, match=message):
        score_video(open_videos(tmp_path)[0], predictor)
