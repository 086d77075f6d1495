"""`--save coco,yolo`, read back by the tools that users load them with."""

import json
import shutil

import compose
import cv2
import numpy as np
import pycocotools.mask
import pytest
import supervision
from PIL import Image
from pycocotools.coco import COCO
from skimage import data

from cafcn_deploy import Output, PhotoJob, StreamJob
from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.outputs.rle import encode_rle
from cafcn_deploy.outputs.sinks.yolo import outline

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:pycocotools")
NAMES = {"cup": "cup: 'tasse' 猫", "cat": "no"}
SCENES = {
    "a/both.jpg": [("cat", 350, 200, 200, 5), ("cup", 120, 160, 200, 0)],
    "a/two.cups.png": [("cup", 110, 110, 170, 0), ("cup", 360, 250, 170, 10)],
    "b/both.jpg": [("cat", 130, 200, 200, 5), ("cup", 360, 160, 200, 0)],
    "b/none.jpg": [],
}


def iou(first, second):
    return (first & second).sum() / (first | second).sum() if (first | second).any() else 1


def load_yolo(out, group=""):
    yolo = out / "labels/yolo"
    return supervision.DetectionDataset.from_yolo(
        *map(str, [yolo / "images" / group, yolo / "labels" / group, yolo / "data.yaml"])
    )


def union(detections, class_id, shape):
    masks = detections.mask[detections.class_id == class_id] if len(detections) else np.zeros((0, *shape), bool)
    return masks.any(0)


@pytest.fixture(scope="module")
def labelled(predictor, views, tmp_path_factory):
    """The photos' folder, the output folder, and each photo's masks by class."""
    home = tmp_path_factory.mktemp("labels") / "first"
    for name, places in SCENES.items():
        (home / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        compose.compose(data.gravel, places)[0].save(home / "photos" / name)
    references = {name: views[kind] for kind, name in NAMES.items()}
    PhotoJob(home / "photos", Output(home / "out", "mask,coco,yolo"), references, subfolders=True).run(predictor)
    home = home.rename(home.with_name("moved"))
    masks = {
        photo: [np.asarray(Image.open(home / f"out/masks/{name}/{photo[:-4]}.png")) > 127 for name in NAMES.values()]
        for photo in SCENES
    }
    assert [[mask.any() for mask in own] for own in masks.values()] == [[1, 1], [1, 0], [1, 1], [0, 0]]
    return home / "photos", home / "out", masks


def test_pycocotools_loads_the_masks(labelled):
    _, out, masks = labelled
    coco = COCO(out / "labels/coco.json")
    assert [category["name"] for category in coco.cats.values()] == list(NAMES.values())
    assert [(image["file_name"], len(coco.imgToAnns[id_])) for id_, image in coco.imgs.items()] == [
        (name, len(places)) for name, places in SCENES.items()
    ]
    for id_, image in coco.imgs.items():
        found = np.zeros((2, image["height"], image["width"]), bool)
        for annotation in coco.imgToAnns[id_]:
            found[annotation["category_id"] - 1] |= coco.annToMask(annotation) > 0
            assert pycocotools.mask.toBbox(annotation["segmentation"]).tolist() == annotation["bbox"]
            assert pycocotools.mask.area(annotation["segmentation"]) == annotation["area"]
        assert min(map(iou, found, masks[image["file_name"]])) >= 0.97


def test_supervision_loads_both_formats(labelled):
    photos, out, masks = labelled
    coco = supervision.DetectionDataset.from_coco(str(photos), str(out / "labels/coco.json"))
    loaded = [*coco, *load_yolo(out, "a"), *load_yolo(out, "b")]
    assert coco.classes == load_yolo(out, "a").classes == list(NAMES.values()) and len(loaded) == 8
    for path, image, detections in loaded:
        for class_id, mask in enumerate(masks["/".join(path.split("/")[-2:])]):
            assert iou(union(detections, class_id, image.shape[:2]), mask) >= 0.97


@pytest.mark.parametrize("labels", ["labels/coco.json", "labels/yolo"])
def test_training_reads_them_back(labelled, labels):
    photos, out, masks = labelled
    samples = open_dataset(out / labels, training=True).samples
    assert len(samples) == 5
    for sample in samples:
        mask = masks[sample.photo.resolve().relative_to(photos).as_posix()][list(NAMES.values()).index(sample.group)]
        assert iou(sample.read_mask(), mask) >= 0.97


@pytest.mark.parametrize("seed", range(12))
def test_holes_and_pieces_survive(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.integers(1, 90, 2).tolist()
    mask = cv2.blur(rng.random((height, width)), (1 + seed % 6,) * 2) > 0.47
    left, top = rng.integers(0, 2, 2).tolist()
    padded = np.pad(mask, ((top, seed % 2), (left, seed % 3)))
    expected = pycocotools.mask.encode(np.asfortranarray(padded, np.uint8))["counts"].decode()
    assert encode_rle(mask, (left, top, width, height), padded.shape[::-1])["counts"] == expected
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    for label in range(1, count):
        drawn = supervision.polygon_to_mask(outline(labels == label), (width, height)) > 0
        assert iou(drawn, labels == label) >= 0.97


def test_a_resumed_run_gives_the_labels_of_a_whole_one(predictor, labelled, tmp_path):
    def run(out, stop_at=None, **options):
        def on_record(record):
            if record["name"] == stop_at:
                raise KeyboardInterrupt

        job = PhotoJob(labelled[0], Output(tmp_path / out, "coco,yolo"), subfolders=True, **options)
        return job.run(predictor, on_record)

    run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("resumed", stop_at="b/both.jpg")
    assert run("resumed", resume=True).kept == 1
    for name in ("coco.json", "yolo/data.yaml", "yolo/labels/b/both.txt"):
        assert (tmp_path / "resumed/labels" / name).read_bytes() == (tmp_path / "whole/labels" / name).read_bytes()
    assert load_yolo(tmp_path / "resumed", "b").classes == ["a", "b"]


def test_a_video_keeps_its_frames_beside_its_labels(predictor, views, tmp_path):
    frames = [compose.compose(data.gravel, [("cup", 150 + 10 * step, 180, 200, 0)])[0] for step in range(3)]
    frames[0].save(tmp_path / "clip.gif", save_all=True, append_images=frames[1:], duration=40)
    masks, out = [], tmp_path / "out"
    job = StreamJob(tmp_path / "clip.gif", Output(out, "coco,yolo"), {"cup": views["cup"]})
    job.run(predictor, on_frame=lambda _, results: masks.append(results[0].mask > 127))
    coco = supervision.DetectionDataset.from_coco(str(out / "frames"), str(out / "labels/coco.json"))
    for dataset in (coco, load_yolo(out)):
        for (_, image, detections), mask in zip(dataset, masks, strict=True):
            assert mask.any() and iou(union(detections, 0, image.shape[:2]), mask) >= 0.97
    assert [one["track_id"] for one in json.loads((out / "labels/coco.json").read_text())["annotations"]] == [1] * 3
    shutil.rmtree(out / "labels/yolo")
    assert len(open_dataset(out / "labels/coco.json").samples) == 3
