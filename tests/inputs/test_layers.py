"""Transparency, colour profiles and unusual depths: a photo is read as a viewer shows it."""

import io
import struct
import subprocess
import sys
import tracemalloc

import cv2
import numpy as np
import pillow_heif
import pytest
from PIL import Image, ImageCms

from cafcn_deploy import InputError
from cafcn_deploy.inputs.masks import read_mask, read_reference_mask
from cafcn_deploy.inputs.photos import read_alpha, read_full, read_layers, read_picture
from cafcn_deploy.outputs import render

SRGB = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB"))
SHOWN = np.zeros((360, 480), bool)
SHOWN[70:230, 40:200] = True


def difference(a, b):
    return np.abs(np.asarray(a, int) - np.asarray(b)).mean()


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.fixture(scope="module")
def photo(cups):
    return Image.open(cups / "4-rocket.jpg").convert("RGB")


@pytest.fixture(scope="module")
def p3():
    profile = bytearray(SRGB.tobytes())
    primaries = {
        b"rXYZ": (0.5151, 0.2412, -0.0011),
        b"gXYZ": (0.292, 0.6922, 0.0419),
        b"bXYZ": (0.1571, 0.0666, 0.7841),
    }
    for tag, xyz in primaries.items():
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)


def erased(photo, hidden=None):
    colours = np.asarray(photo) if hidden is None else np.where(SHOWN[..., None], photo, np.uint8(hidden))
    return Image.fromarray(np.dstack([colours, SHOWN * np.uint8(255)]))


def test_bytes_read_as_their_file_does(cups):
    path = cups / "1-table.jpg"
    assert np.array_equal(read_picture(path.read_bytes(), 64).pixels, read_picture(path, 64).pixels)
    with pytest.raises(InputError, match=r"^a photo of 6 bytes: not a photo in a known format$"):
        read_full(b"secret")


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("TIFF", "RGBA"), ("WEBP", "RGBA")])
def test_hidden_pixels_change_nothing(photo, kind, mode):
    files = [saved(erased(photo, hidden).convert(mode), kind, lossless=True, exact=True) for hidden in (None, 7)]
    assert np.array_equal(*(read_picture(file, 64).pixels for file in files))
    assert np.array_equal(*map(read_full, files))
    assert np.array_equal(read_alpha(files[0]) > 0, SHOWN)
    assert np.array_equal(read_reference_mask(files[0]), SHOWN)
    assert read_picture(files[0], 64).alpha.mean() == pytest.approx(255 * SHOWN.mean(), abs=0.5)


@pytest.mark.parametrize("mode", ["P", "L", "RGB", "I;16"])
def test_a_transparent_colour_is_alpha(mode):
    image = Image.fromarray(SHOWN * np.uint8(200)).convert(mode)
    file = saved(image, "PNG", transparency=(0, 0, 0) if mode == "RGB" else 0)
    assert np.array_equal(read_alpha(file) > 0, SHOWN)


def test_an_opaque_photo_has_no_alpha(photo):
    assert read_alpha(saved(photo.convert("RGBA"), "PNG")) is None
    assert read_reference_mask(saved(photo, "JPEG")) is None


def test_a_cutout_keeps_hidden_pixels_hidden_and_is_a_mask(photo):
    layers = read_layers(erased(photo))
    file = render.encode(render.cutout(layers.colours, np.full(SHOWN.shape, 255, np.uint8), layers.alpha), ".png")
    assert np.array_equal(Image.open(io.BytesIO(file)), erased(photo, 0))
    assert np.array_equal(read_mask(file), SHOWN)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_a_wide_gamut_photo_reads_as_its_srgb_copy(photo, p3, kind):
    wide = ImageCms.profileToProfile(photo, SRGB, io.BytesIO(p3))
    file = saved(
        wide, kind, icc_profile=p3, lossless=True, **{"quality": 100, "subsampling": 0} if kind == "JPEG" else {}
    )
    assert difference(read_full(file), photo) < 0.5 * difference(wide, photo)
    assert difference(read_picture(file, 256).pixels, read_picture(photo, 256).pixels) < 1
    layers = read_layers(file)
    for suffix in (".png", ".jpg"):
        assert Image.open(io.BytesIO(render.encode(layers.colours, suffix, layers.profile))).info["icc_profile"] == p3


def test_a_heic_may_name_its_primaries(p3):
    file = io.BytesIO()
    orange = Image.new("RGB", (64, 64), (230, 90, 20))
    wide = ImageCms.profileToProfile(orange, SRGB, io.BytesIO(p3))
    pillow_heif.from_bytes("RGB", wide.size, wide.tobytes()).save(file, color_primaries=12)
    assert difference(read_full(file.getvalue()), orange) < 3 < difference(wide, orange)


@pytest.mark.parametrize("profile", [SRGB.tobytes(), SRGB.tobytes()[:200], b"nonsense"], ids=["sRGB", "cut", "junk"])
def test_an_srgb_or_damaged_profile_changes_nothing(photo, profile):
    assert np.array_equal(read_full(saved(photo, "PNG", icc_profile=profile)), photo)


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_fewer_bits_in_a_sixteen_bit_file(photo, bits, suffix, mode):
    image = photo.convert(mode)
    values = np.asarray(image).astype(np.uint16) << (bits - 8)
    file = cv2.imencode(suffix, values[..., ::-1] if mode == "RGB" else values)[1].tobytes()
    assert np.array_equal(read_full(file), image.convert("RGB"))


@pytest.mark.parametrize("size", [(60_000, 8), (1, 1_500_000)])
def test_a_thin_photo_takes_memory_in_step_with_its_pixels(size):
    file = saved(Image.new("RGB", size, (200, 100, 50)), "PNG", compress_level=1)
    tracemalloc.start()
    picture = read_picture(file, 256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * size[0] * size[1]
    assert picture.size == size and difference(picture.pixels, (200, 100, 50)) < 1
    assert Image.open(io.BytesIO(render.encode(read_full(file), ".jpg"))).size == (
        size if size[1] == 8 else (1, 65_500)
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF"])
def test_pillows_own_limit_does_not_apply(photo, monkeypatch, kind):
    file = saved(photo, kind)
    expected = read_full(file)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    assert np.array_equal(read_full(file), expected)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(io.BytesIO(file))


def test_the_hosts_pillow_is_left_as_it_was(cups):
    code = f"""
from PIL import Image
limit = Image.MAX_IMAGE_PIXELS
from cafcn_deploy.inputs.photos import read_full
read_full({str(cups / "1-table.jpg")!r})
assert Image.MAX_IMAGE_PIXELS == limit and "HEIF" not in Image.OPEN
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("dtype", "ignored"), [(np.uint8, 255), (np.uint16, 255), (np.uint16, 65535)])
@pytest.mark.parametrize("label", [1, 15, 38])
def test_an_ignored_rim_is_not_the_object(dtype, ignored, label):
    labels = np.zeros(SHOWN.shape, dtype)
    labels[65:235, 35:205] = ignored
    labels[SHOWN] = label
    assert np.array_equal(read_mask(saved(Image.fromarray(labels), "PNG")), SHOWN)


def test_a_jpeg_mask_is_not_taken_for_labels():
    assert np.array_equal(read_mask(saved(Image.fromarray(SHOWN * np.uint8(255)), "JPEG")), SHOWN)
