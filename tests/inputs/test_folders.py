import numpy as np
import pytest
from PIL import Image

from cafcn_deploy.inputs.folders import find_groups, find_photos, list_photos, reference_photos
from cafcn_deploy.inputs.masks import read_reference_mask


def touch(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()


def test_groups_are_found_at_any_depth(tmp_path):
    touch(tmp_path, "cups/1.jpg", "shoes/red/1.jpg", "shoes/red/old/1.jpg", "notes/a.txt", "loose.jpg")
    assert list(find_groups(tmp_path)) == ["cups", "shoes/red", "shoes/red/old"]


def test_links_that_loop_end_nothing(tmp_path):
    touch(tmp_path, "a/1.jpg", "b/2.jpg")
    for link, target in {
        "a/self": "self",
        "a/x.jpg": "x.jpg",
        "a/up": "..",
        "a/to_b": "../b",
        "b/to_a": "../a",
    }.items():
        (tmp_path / link).symlink_to(target)
    assert [photo.name for photo in list_photos(tmp_path / "a")] == ["1.jpg", "x.jpg"]  # which is then reported
    assert [photo.name for photo in find_photos(tmp_path / "a")] == ["1.jpg", "x.jpg", "2.jpg"]


@pytest.mark.parametrize("name", ["r.mask.png", "r.mask.PNG", "r.MASK.Png", "r.jpg.mask.png"])
def test_a_references_mask_is_found_in_any_letter_case(tmp_path, name):
    mask = np.tri(20, dtype=bool)
    Image.new("RGB", (20, 20)).save(photo := tmp_path / "r.jpg")
    Image.fromarray(mask).save(tmp_path / name, "PNG")
    assert reference_photos(tmp_path) == reference_photos(photo) == [photo]
    assert np.array_equal(read_reference_mask(photo), mask)
