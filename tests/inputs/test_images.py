"""Every ordinary photo reads as its clean copy does, and anything else is refused by name."""

import io
import struct
import zlib

import numpy as np
import pillow_heif
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from cafcn_deploy import InputError
from cafcn_deploy.inputs.masks import read_mask
from cafcn_deploy.inputs.photos import read_full, read_picture, shrink

UNDO = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE", 6: "ROTATE_90", 7: "TRANSVERSE"}
UNDO |= {8: "ROTATE_270"}


def difference(a, b):
    return np.abs(a.astype(int) - b).mean()


@pytest.fixture(scope="module")
def photo(cups):
    return Image.open(cups / "2-astronaut.jpg").resize((1101, 803))


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp"])
@pytest.mark.parametrize("orientation", UNDO)
def test_every_orientation_comes_out_upright(tmp_path, photo, suffix, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    path = tmp_path / f"turned.{suffix}"
    photo.transpose(Image.Transpose[UNDO[orientation]]).save(path, exif=exif, compress_level=1, method=0)
    picture = read_picture(path, 256)
    assert picture.size == photo.size
    assert difference(picture.pixels, read_picture(photo, 256).pixels) < 3
    assert difference(read_full(path), np.asarray(photo)) < 3


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("CMYK", "jpg"), ("CMYK", "tif"), ("RGBA", "png"), ("P", "gif"), ("RGB", "bmp"), ("RGB", "avif"), ("RGB", "heic")],
)
def test_modes_and_formats(tmp_path, photo, mode, suffix):
    pillow_heif.register_heif_opener()
    small = photo.reduce(2)
    (small.quantize() if mode == "P" else small.convert(mode)).save(path := tmp_path / f"a.{suffix}")
    assert difference(read_picture(path, 64).pixels, read_picture(small, 64).pixels) < 3


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_sixteen_bit_grey_keeps_its_greys(tmp_path, photo, suffix):
    grey = np.asarray(photo.convert("L"))
    Image.fromarray(grey.astype(np.uint16) * 257).save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(read_full(path)[..., 1], grey)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.integers(1, 3000), st.integers(1, 700), st.booleans())
def test_any_size_becomes_the_square_and_keeps_its_colour(width, height, upright):
    size = (height, width) if upright else (width, height)
    file = io.BytesIO()
    Image.new("RGB", size, (200, 100, 50)).save(file, "JPEG")
    picture = read_picture(Image.open(file), 64)
    assert (picture.size, picture.pixels.shape) == (size, (64, 64, 3))
    assert difference(picture.pixels, np.array([200, 100, 50])) < 2


def test_shrinking_averages_fine_detail_and_does_not_sample_it():
    grain = np.random.default_rng(0).integers(0, 256, (1500, 2000, 3), np.uint8)
    averaged = np.asarray(Image.fromarray(grain).resize((256, 256), Image.BOX))
    assert shrink(grain, 256).std() < 1.3 * averaged.std()


def test_a_callers_image_is_left_as_it_was(cups):
    with Image.open(cups / "1-table.jpg") as image:
        read_picture(image, 64)
        assert image.size == (480, 360)


@pytest.mark.parametrize("side", [17_000, 60_000])
def test_a_photo_over_the_limit_is_refused_from_its_header(tmp_path, cli, side):
    def chunk(kind, data):
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
    (tmp_path / "vast.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT", b""))
    done = cli("run", "--group", tmp_path, "--out", tmp_path / "out", status=2)
    assert "vast.png: over the limit of 256 MP" in done.stderr


def test_sample_files_equal_their_reference(test_data):
    made = test_data / "formats/made"
    for path in set(made.iterdir()) - {made / "alpha_hidden_background.png"}:
        expected = Image.open(made / "reference.png").convert("L" if path.name.startswith("grey") else "RGB")
        assert difference(read_full(path), np.asarray(expected.convert("RGB"))) <= 3, path.name
        assert read_picture(path, 256).size == (300, 200), path.name


def test_sample_files_have_their_upright_sizes(test_data):
    sizes = {"exif/*": (1800, 1200), "heic/arrow.heic": (3024, 4032), "heic/*.heif": (29, 100), "mpo/*": (640, 480)}
    sizes |= {"avif/fox*": (1204, 800), "avif/rot*": (640, 427), "tiff/g4*": (590, 88), "png/b*": (32, 32)}
    sizes |= {"png/s01*": (1, 1), "cmyk/*": (100, 100), "webp/*": (200, 150), "huge/*": (16320, 12240)}
    for pattern, size in sizes.items():
        assert {read_picture(path, 256).size for path in (test_data / "formats").glob(pattern)} == {size}, pattern


def test_broken_sample_files_are_named(test_data):
    for path in (test_data / "formats/broken").iterdir():
        if path.stem not in ("zeroed_middle", "no_end_marker"):
            with pytest.raises(InputError, match=path.name):
                read_picture(path, 256)


def test_sample_masks_give_exactly_their_square(test_data):
    expected = np.zeros((200, 300), bool)
    expected[50:150, 100:200] = True
    for path in (test_data / "formats/masks").iterdir():
        assert np.array_equal(read_mask(path), expected), path.name


@pytest.mark.parametrize(
    "labels", [(0, 1, 2), (0, 40, 90), (0, 100, 200), (0, 128, 255), ((0, 0, 0), (255, 0, 0), (0, 255, 0))]
)
def test_a_mask_of_several_labels_is_refused_by_name(tmp_path, labels):
    Image.fromarray(np.array([labels], np.uint8).repeat(20, 0).repeat(20, 1)).save(tmp_path / "labels.png")
    with pytest.raises(InputError, match=r"labels\.png.*2 labels"):
        read_mask(tmp_path / "labels.png")


def test_a_mask_with_soft_edges_is_cut_at_half(tmp_path):
    row = np.array([0] * 20 + [60, 190] + [255] * 20, np.uint8)
    Image.fromarray(np.tile(row, (30, 1))).save(tmp_path / "soft.png")
    assert np.array_equal(read_mask(tmp_path / "soft.png")[0], row > 127)
