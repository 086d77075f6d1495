"""One scene, written as each labelling tool writes it, reads as the same samples."""

import base64
import io
import json
import logging
import unicodedata
from itertools import groupby

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cafcn_deploy.datasets import open_dataset, without_boxes
from cafcn_deploy.datasets.shapes import fill
from cafcn_deploy.errors import InputError

WIDTH, HEIGHT = 80, 50
OUTLINE = [(10, 5), (30, 5), (30, 15), (20, 15), (20, 25), (10, 25)]
BOX = (10, 5, 20, 20)
MASK = np.zeros((HEIGHT, WIDTH), bool)
MASK[5:15, 10:30] = MASK[15:25, 10:20] = True
FLAT = [value for point in OUTLINE for value in point]


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, Image.Image):
        content.save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content), "utf-8")
    return path


def photo(path, size=(WIDTH, HEIGHT), orientation=1):
    exif = Image.Exif()
    exif[274] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, "teal").save(path, exif=exif)


def runs(mask):
    return [0] * bool(mask.flat[0]) + [len(list(same)) for _, same in groupby(mask.flat)]


def coco(names=("a.jpg",), size=(WIDTH, HEIGHT), **changes):
    return {
        "images": [{"id": n, "file_name": name, "width": size[0], "height": size[1]} for n, name in enumerate(names)],
        "categories": [{"id": 0, "name": "everything"}, {"id": 1, "name": "cup"}],
        "annotations": [
            {"id": 1, "image_id": n, "category_id": 1, "bbox": BOX, "area": 0, "segmentation": [FLAT]} | changes
            for n in range(len(names))
        ],
    }


def yolo(boxes):
    values = [20, 15, 20, 20] if boxes else FLAT
    return "1 " + " ".join(str(value / (WIDTH, HEIGHT)[n % 2]) for n, value in enumerate(values)) + "\r\n\r\n"


def labelme(**shape):
    shape = {"label": "cup", "points": OUTLINE, "shape_type": "polygon"} | shape
    return {"shapes": [shape], "imagePath": "..\\old\\x.jpg", "imageWidth": WIDTH, "imageHeight": HEIGHT}


def label_studio(image="/data/upload/3/0a1b2c3d-a.jpg", **value):
    result = {"id": "r", "original_width": WIDTH, "original_height": HEIGHT, "value": value}
    return [{"data": {"image": image}, "annotations": [{"result": [result]}, {"was_cancelled": True, "result": []}]}]


def brush():
    bits = f"{4 * MASK.size:032b}{7:05b}" + "1111" * 4
    bits += "".join(f"100{4 * count - 1:016b}{n % 2 * 255:08b}" for n, count in enumerate(runs(MASK)))
    return [int(bits[start : start + 8].ljust(8, "0"), 2) for start in range(0, len(bits), 8)]


def cvat(shape):
    return f'<annotations><image name="a.jpg" width="{WIDTH}" height="{HEIGHT}">{shape}</image></annotations>'


def encoded(image):
    image.save(file := io.BytesIO(), "PNG")
    return base64.b64encode(file.getvalue()).decode()


PERCENT = [(100 * x / WIDTH, 100 * y / HEIGHT) for x, y in OUTLINE]
PATCH = MASK[5:25, 10:30]
RIMMED = Image.fromarray(np.where(MASK, 1, np.roll(MASK, 2, 1) * 255).astype(np.uint8))
# Each export's photo, and its other files.
OUTLINES = {
    "CVAT COCO": ("images/default/a.jpg", {"annotations/instances_default.json": coco()}),
    "Roboflow COCO": ("valid/a.jpg", {"valid/_annotations.coco.json": coco()}),
    "Label Studio COCO": ("images/a.jpg", {"result.json": coco(["..\\..\\media\\upload\\1\\0a1b2c3d-a.jpg"])}),
    "COCO by URL": ("photos/a.jpg", {"x.json": "\ufeff" + json.dumps(coco(["https://example.org/A.JPG?key=1"]))}),
    "COCO, flat": ("a.jpg", {"x.json": coco(segmentation=FLAT, bbox=[], category_id="1")}),
    "COCO, slivers": ("a.jpg", {"x.json": coco(segmentation=[[1, 2, 1, 9], [], FLAT, [0, 0, 4, 4, 9, 9]])}),
    "COCO, resized": ("a.jpg", {"x.json": coco(size=(160, 100), bbox=None, segmentation=[[2 * v for v in FLAT]])}),
    "COCO runs": ("a.jpg", {"x.json": coco(segmentation={"size": MASK.shape, "counts": runs(MASK.T)})}),
    "Ultralytics": (
        "images/val/a.jpg",
        {"data.yaml": "path: /gone\nnames: {0: no, 1: cup}", "labels/val/a.txt": yolo(0)},
    ),
    "Roboflow YOLO": ("test/images/a.jpg", {"data.yaml": "names: ['x', 'cup']", "test/labels/a.txt": yolo(0)}),
    "Label Studio YOLO": ("images/a.jpg", {"classes.txt": "\ufeffx\ncup", "notes.json": {}, "labels/a.txt": yolo(0)}),
    "LabelMe": ("day 1/a.jpg", {"day 1/a.json": labelme()}),
    "LabelMe mask": (
        "a.jpg",
        {"a.json": labelme(shape_type="mask", points=[(10, 5), (29, 24)], mask=encoded(Image.fromarray(PATCH)))},
    ),
    "Label Studio": ("a.jpg", {"project.json": label_studio(points=PERCENT, polygonlabels=["cup"])}),
    "Label Studio brush": (
        "shelf/a.jpg",
        {"project.json": label_studio("/data/local-files/?d=shelf%5Ca.jpg", rle=brush(), brushlabels=["cup"])},
    ),
    "Label Studio JSON-MIN": (
        "a.jpg",
        {"x.json": [{"image": "a.jpg", "annotation_id": 1, "label": [{"points": PERCENT, "polygonlabels": ["cup"]}]}]},
    ),
    "CVAT": (
        "images/a.jpg",
        {"annotations.xml": cvat(f'<polygon label="cup" points="{";".join(f"{x},{y}" for x, y in OUTLINE)}"/>')},
    ),
    "CVAT mask": (
        "images/a.jpg",
        {"x.xml": cvat(f'<mask label="cup" rle="{str(runs(PATCH))[1:-1]}" left="10" top="5" width="20" height="20"/>')},
    ),
    "CVAT label maps": (
        "JPEGImages/a.jpg",
        {
            "labelmap.txt": "# label:color_rgb:parts:actions\nbackground:0,0,0::\ncup:250,50,83::\n",
            "SegmentationClass/a.png": Image.fromarray(MASK[..., None] * np.array([250, 50, 83], np.uint8)),
            "SegmentationObject/a.png": Image.fromarray(MASK[..., None] * np.array([128, 0, 0], np.uint8)),
        },
    ),
    "Roboflow label maps": (
        "train/a.jpg",
        {"train/_classes.csv": "Pixel Value, Class\n0, background\n1, cup", "train/a_mask.png": RIMMED},
    ),
}
CORNERS = "<xmin>10</xmin><ymin>5</ymin><xmax>30</xmax><ymax>25</ymax>"
BOXES = {
    "COCO": ("a.jpg", {"x.json": coco(segmentation=[])}),
    "CVAT YOLO": (
        "obj_train_data/a.jpg",
        {"obj.names": "x\ncup", "train.txt": "a.jpg", "obj_train_data/a.txt": yolo(1)},
    ),
    "YOLO with scores": ("a.jpg", {"classes.txt": "x\ncup", "a.txt": yolo(1).strip() + " 0.9"}),
    "LabelMe": ("a.jpg", {"a.json": labelme(shape_type="rectangle", points=[(30, 25), (10, 5)])}),
    "Label Studio, turned": (
        "a.jpg",
        {"x.json": label_studio(x=37.5, y=10, width=25, height=40, rotation=90, rectanglelabels=["cup"])},
    ),
    "CVAT": ("a.jpg", {"annotations.xml": cvat('<box label="cup" xtl="10" ytl="5" xbr="30" ybr="25"/>')}),
    "CVAT video": (
        "images/frame_000003.PNG",
        {
            "annotations.xml": '<annotations><track label="cup"><box frame="3" xtl="10" ytl="5" xbr="30" ybr="25"/>'
            '<box frame="4" outside="1"/></track></annotations>'
        },
    ),
    "VOC": (
        "JPEGImages/a.png",
        {"Annotations/a.xml": f"<annotation><object><name>cup</name><bndbox>{CORNERS}</bndbox></object></annotation>"},
    ),
}


def export(root, picture, files):
    photo(root / picture)
    for name, content in files.items():
        write(root / name, content)
    (sample,) = open_dataset(root).samples
    assert (sample.group, sample.photo) == ("cup", root / picture)
    return sample


@pytest.mark.parametrize("name", OUTLINES)
def test_an_export_gives_its_mask(tmp_path, name):
    sample = export(tmp_path, *OUTLINES[name])
    assert np.array_equal(sample.read_mask(), MASK)
    if name != "Roboflow label maps":  # which do not tell objects apart
        (instance,) = sample.instances
        assert instance.box == pytest.approx(BOX) and np.array_equal(instance.read_mask(), MASK)


@pytest.mark.parametrize("name", BOXES)
def test_an_export_gives_its_box(tmp_path, name):
    sample = export(tmp_path, *BOXES[name])
    (instance,) = sample.instances
    assert instance.box == pytest.approx(BOX) and instance.read_mask is None
    with pytest.raises(InputError, match="only a box"):
        sample.read_mask()
    with pytest.raises(InputError, match="only boxes"):
        without_boxes(open_dataset(tmp_path))


def test_training_leaves_out_the_other_splits_of_one_tree(tmp_path):
    write(tmp_path / "data.yaml", "names: [x, cup]")
    for split in ("train", "val"):
        photo(tmp_path / f"images/{split}/a.jpg")
        write(tmp_path / f"labels/{split}/a.txt", yolo(0))
    assert len(open_dataset(tmp_path).samples) == 2
    assert [one.photo.parent.name for one in open_dataset(tmp_path, training=True).samples] == ["train"]


def test_an_export_comes_before_the_masks_of_a_run_beside_it(tmp_path):
    files = {"result.json": coco(), "masks/a.png": Image.fromarray(~MASK)}
    assert np.array_equal(export(tmp_path, "images/a.jpg", files).read_mask(), MASK)


def test_labelme_may_hold_its_photo(tmp_path, monkeypatch):
    monkeypatch.setenv("CAFCN_CACHE", str(tmp_path / "cache"))
    write(tmp_path / "set/a.json", labelme() | {"imageData": encoded(Image.new("RGB", (WIDTH, HEIGHT)))})
    (sample,) = open_dataset(tmp_path / "set").samples
    assert Image.open(sample.photo).size == (WIDTH, HEIGHT) and np.array_equal(sample.read_mask(), MASK)


def test_labels_may_say_where_their_photos_are(tmp_path):
    photo(tmp_path / "in/cups/a.jpg")
    write(tmp_path / "out/labels/coco.json", coco(["cups/a.jpg"]) | {"info": {"image_root": "../../in"}})
    write(tmp_path / "out/labels/yolo/data.yaml", yaml.dump({"names": ["x", "cup"], "image_root": "../../../in"}))
    write(tmp_path / "out/labels/yolo/labels/cups/a.txt", yolo(0))
    for place in ("out", "out/labels/coco.json", "out/labels/yolo", "out/labels/yolo/data.yaml"):
        (sample,) = open_dataset(tmp_path / place).samples
        assert sample.photo == tmp_path / "in/cups/a.jpg" and np.array_equal(sample.read_mask(), MASK)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize(
    "segmentation", [[FLAT], {"size": MASK.shape, "counts": runs(MASK.T)}], ids=["outline", "runs"]
)
def test_labels_drawn_on_a_sideways_photo_are_turned_with_it(tmp_path, orientation, segmentation):
    photo(tmp_path / "a.jpg", orientation=orientation)
    photo(tmp_path / "b.jpg", orientation=3)
    write(tmp_path / "x.json", coco(["a.jpg", "b.jpg"], segmentation=segmentation))
    upright = {5: MASK.T, 6: np.rot90(MASK, -1), 7: np.rot90(MASK, 2).T, 8: np.rot90(MASK)}[orientation]
    sideways, upside_down = open_dataset(tmp_path).samples
    assert np.array_equal(sideways.read_mask(), upright)
    assert np.array_equal(upside_down.read_mask(), np.rot90(MASK, 2))
    rows, columns = np.nonzero(upright)
    assert sideways.instances[0].box == (columns.min(), rows.min(), 20, 20)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
def test_labels_drawn_upright_stay(tmp_path, suffix):
    photo(tmp_path / f"a.{suffix}", (HEIGHT, WIDTH), orientation=6)
    write(tmp_path / "x.json", coco([f"a.{suffix}"]))
    assert np.array_equal(open_dataset(tmp_path).samples[0].read_mask(), MASK)


def test_coordinates_that_fit_only_upright_overrule_a_stated_size(tmp_path):
    photo(tmp_path / "a.jpg", (HEIGHT, WIDTH), orientation=6)
    write(tmp_path / "x.json", coco(size=(HEIGHT, WIDTH), bbox=[60, 5, 15, 9], segmentation=[]))
    assert open_dataset(tmp_path).samples[0].instances[0].box == (60, 5, 15, 9)


def test_a_sideways_mask_file_is_turned_with_its_photo(tmp_path):
    photo(tmp_path / "images/cup/a.jpg", orientation=6)
    write(tmp_path / "masks/cup/a.png", Image.fromarray(MASK))
    assert np.array_equal(open_dataset(tmp_path).samples[0].read_mask(), np.rot90(MASK, -1))


def test_what_is_left_out_is_counted_with_its_reason(tmp_path, caplog):
    names = ["café.jpg", "one/1.jpg", "two/1.jpg", "square.jpg", "text.jpg", "https://example.org/gone.jpg?key=SECRET"]
    photo(tmp_path / "photos" / unicodedata.normalize("NFD", "café.jpg"))
    photo(tmp_path / "photos/one/1.jpg")
    photo(tmp_path / "square.jpg", (50, 50))
    write(tmp_path / "text.jpg", "text")
    document = coco(names)
    document["annotations"] += coco(bbox=[0, 0, 0, 0], segmentation=[])["annotations"] + coco(image_id=9)["annotations"]
    write(tmp_path / "x.json", document)
    caplog.set_level(logging.INFO)
    assert len(open_dataset(tmp_path).samples) == 2
    for text in (
        "2 photos with 2 objects in 1 group (COCO)",
        "2 photos left out: not found (first: two/1.jpg)",
        "1 photo left out: not readable",
        "1 photo left out: labelled on a picture of another shape",
        "1 object left out: no pixel is covered",
        "1 object left out: its image is not listed",
    ):
        assert text in caplog.text
    assert "SECRET" not in caplog.text


@pytest.mark.parametrize("line", ["1 20 15 20 20", "1 0,2 0,3 0,1 0,1", "7 .5 .5 .1 .1", "1 .5", "1 nan .5 .1 .1"])
def test_a_wrong_yolo_line_is_named(tmp_path, line):
    with pytest.raises(InputError, match=r"a\.txt, line 2"):
        export(tmp_path, "a.jpg", {"classes.txt": "x\ncup", "a.txt": f"\n{line}"})


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.tuples(st.floats(-20, 100), st.floats(-20, 70)), min_size=3, max_size=9))
def test_outlines_and_compressed_runs_agree_with_pycocotools(tmp_path_factory, points):
    tools = pytest.importorskip("pycocotools.mask")
    (code,) = tools.frPyObjects([np.ravel(points).tolist()], HEIGHT, WIDTH)
    theirs = tools.decode(code).astype(bool)
    perimeter = np.linalg.norm(np.diff(points, axis=0, append=points[:1]), axis=1).sum()
    assert (fill(np.array(points), (WIDTH, HEIGHT)) != theirs).sum() <= 2 + 0.25 * perimeter
    files = {"x.json": coco(segmentation={"size": code["size"], "counts": code["counts"].decode()})}
    assert np.array_equal(export(tmp_path_factory.mktemp("runs"), "a.jpg", files).read_mask(), theirs)
