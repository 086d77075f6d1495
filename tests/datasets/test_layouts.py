import json
import shutil

import numpy as np
import pytest
from PIL import Image

from cafcn_deploy.datasets import open_dataset
from cafcn_deploy.errors import InputError

MASK = np.zeros((30, 40), bool)
MASK[5:20, 10:30] = True


def save(path, pixels=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(np.full((30, 40, 3), 90, np.uint8) if pixels is None else pixels).save(path)


def fill(photos, masks, photo_suffix="jpg", mask_suffix="png"):
    for name in ("red fox/10", "red fox/2", "zebra/1.5"):
        save(photos / f"{name}.{photo_suffix}")
        save(masks / f"{name}.{mask_suffix}", MASK * np.uint8(255))


LAYOUTS = {
    "own": ("", "images", "masks"),
    "COCO-9213": ("", "img", "gt", "png"),
    "COCO-9213 at 224": ("", "img_bilinear_224", "gt_bilinear_224", "png"),
    "CoCA": ("", "image", "binary"),
    "CoSOD3k": ("", "Image", "GroundTruth"),
    "grouped MSRC": ("", "Image", "GroundTruth", "bmp", "bmp"),
    "iCoseg": ("", "dataset_public/images", "dataset_public/ground_truth"),
    "in its archive's folder": ("", "CoSal2015/Image", "CoSal2015/GroundTruth"),
    "collection": ("images/DUTS_class", "images/DUTS_class", "gts/DUTS_class"),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_reads_as_groups(tmp_path, layout):
    root, photos, masks, *suffixes = LAYOUTS[layout]
    fill(tmp_path / photos, tmp_path / masks, *suffixes)
    samples = open_dataset(tmp_path / root).samples
    assert [(one.group, one.stem) for one in samples] == [("red fox", "2"), ("red fox", "10"), ("zebra", "1.5")]
    assert all(np.array_equal(one.read_mask(), MASK) for one in samples)


@pytest.mark.parametrize(("name", "expected"), [("iCoseg", True), ("x/dataset_public", True), ("icoseg/CoCA", False)])
def test_icoseg_is_known_by_its_folder(tmp_path, name, expected):
    fill(tmp_path / name / "images", tmp_path / name / "masks")
    assert open_dataset(tmp_path / name).is_icoseg == expected


def test_the_original_msrc_gives_each_row_its_own_class(tmp_path):
    cow_on_grass = np.where(MASK[..., None], (0, 0, 128), (0, 128, 0)).astype(np.uint8)
    for stem in ("1_1_s", "5_1_s", "9_1_s"):  # the rows of grass, cows and sheep
        save(tmp_path / f"MSRC_ObjCategImageDatabase_v2/Images/{stem}.bmp")
        save(tmp_path / f"MSRC_ObjCategImageDatabase_v2/GroundTruth/{stem}_GT.bmp", cow_on_grass)
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.group, sample.stem) == ("cow", "5_1_s")
    assert np.array_equal(sample.read_mask(), MASK)


@pytest.fixture
def coco(tmp_path):
    def box(number, category, left, top, right, bottom):
        corners = [left, top, right, top, right, bottom, left, bottom]
        area = (right - left) * (bottom - top)
        return {"id": number, "image_id": 7, "category_id": category, "segmentation": [corners], "area": area}

    crowd = {"id": 4, "image_id": 7, "category_id": 2, "area": 300, "iscrowd": 1}
    crowd["segmentation"] = {"size": [30, 40], "counts": [0, 300, 900]}
    save(tmp_path / "val2017/007.jpg")
    (file := tmp_path / "annotations/instances_val2017.json").parent.mkdir()
    content = {
        "images": [{"id": 7, "file_name": "007.jpg", "width": 40, "height": 30}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(["cat", "dog", "ant"], start=1)],
        "annotations": [box(1, 1, 10, 5, 20, 20), box(2, 1, 20, 5, 30, 20), box(3, 3, 0, 0, 2, 2), crowd],
    }
    file.write_text(json.dumps(content))
    return file


def test_coco_joins_a_categorys_instances_and_keeps_small_ones(coco, tmp_path, capsys):
    (coco.parent / "instances_train2017.json").write_text("{}")  # its photos were not downloaded
    for root in (coco, tmp_path):
        ant, cat, dog = open_dataset(root).samples
        assert (cat.group, dog.group, cat.stem) == ("cat", "dog", "007")
        assert np.array_equal(cat.read_mask(), MASK) and ant.read_mask().sum() == 4
        assert [one.box for one in cat.instances] == [(10, 5, 10, 15), (20, 5, 10, 15)]
        assert dog.read_mask()[:, :10].all() and not dog.read_mask()[:, 10:].any()
    assert not capsys.readouterr().out


def test_training_leaves_out_the_splits_for_testing(coco, tmp_path, caplog):
    (coco.parent / "instances_train2017.json").write_bytes(coco.read_bytes())
    save(tmp_path / "train2017/007.jpg")
    assert {one.stem for one in open_dataset(tmp_path).samples} == {"train2017_007", "val2017_007"}
    assert {one.photo.parent.name for one in open_dataset(tmp_path, training=True).samples} == {"train2017"}
    assert "1 split left out: kept for testing" in caplog.text


@pytest.mark.parametrize("name", ["a_mask.png", "a.mask.png", "a-GT.bmp", "a.jpg.png", "a.PNG"])
@pytest.mark.parametrize("folder", ["masks", "labels"])
def test_photos_in_no_subfolder_are_one_group(tmp_path, folder, name):
    save(tmp_path / "cups/images/a.jpg")
    save(tmp_path / "cups" / folder / name, MASK * np.uint8(255))
    (sample,) = open_dataset(tmp_path).samples
    assert (sample.group, sample.stem) == ("cups", "a") and np.array_equal(sample.read_mask(), MASK)


@pytest.mark.parametrize("pattern", ["{split}/{kind}", "{kind}/{split}"])
def test_masks_in_splits(tmp_path, pattern):
    for split in ("train", "val"):
        fill(*(tmp_path / pattern.format(split=split, kind=kind) for kind in ("images", "masks")))
    assert [one.group for one in open_dataset(tmp_path).samples] == ["red fox"] * 4 + ["zebra"] * 2
    assert [one.stem for one in open_dataset(tmp_path, training=True).samples] == ["2", "10", "1.5"]


def test_two_datasets_are_not_merged(tmp_path):
    for name in ("old", "new"):
        fill(tmp_path / name / "images", tmp_path / name / "masks")
    with pytest.raises(InputError, match="several datasets"):
        open_dataset(tmp_path)


def test_the_masks_of_a_run_are_a_dataset(tmp_path, cups, cli):
    shutil.copytree(cups, tmp_path / "images/cups")
    cli("run", "--groups", tmp_path / "images", "--out", tmp_path)
    assert [one.read_mask().any() for one in open_dataset(tmp_path).samples] == [True] * 7 + [False]


@pytest.mark.parametrize("text", ["", "[]", '{"annotations": [{}]}'])
def test_other_json_is_refused(coco, text):
    coco.write_text(text)
    with pytest.raises(InputError, match="not COCO"):
        open_dataset(coco)


def test_what_is_wrong_is_named(tmp_path):
    with pytest.raises(InputError, match="No such file"):
        open_dataset(tmp_path / "nowhere")
    with pytest.raises(InputError, match="known layout"):
        open_dataset(tmp_path)
    fill(tmp_path / "images", tmp_path / "masks")
    (tmp_path / "masks/zebra/1.5.png").unlink()
    with pytest.raises(InputError, match=r"1\.5\.png is missing"):
        open_dataset(tmp_path)
    save(tmp_path / "images/loose.jpg")
    with pytest.raises(InputError, match=r"loose\.jpg: in no group"):
        open_dataset(tmp_path)


@pytest.mark.parametrize(("name", "photos", "groups"), [("icoseg", 643, 38), ("msrc", 497, 17), ("swap", 385, 29)])
def test_the_public_sets_are_whole(test_data, name, photos, groups):
    dataset = open_dataset(test_data / "data" / name)
    assert (len(dataset.samples), len({sample.group for sample in dataset.samples})) == (photos, groups)
    assert (dataset.references is not None) == (name == "swap")
