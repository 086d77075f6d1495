"""The one photo reader and resizer, shared by training, calibration, evaluation and `run`."""

import math
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from cafcn_deploy.bands import bands
from cafcn_deploy.errors import InputError
from cafcn_deploy.inputs.colour import as_rgb, profile_of, to_srgb
from cafcn_deploy.inputs.decoders import open_image
from cafcn_deploy.types import Array, Photo, Picture, Pixels

BACKDROP = 128
"""The grey that shows through where a photo is transparent."""
_ORIENTATION = ExifTags.Base.Orientation
SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
_THIN = 8  # the ratio of sides beyond which a picture is resized one axis at a time


@dataclass(frozen=True)
class Header:
    size: tuple[int, int]
    """The upright width and height."""
    orientation: int
    """The EXIF turn from the stored pixels to the upright photo."""


@dataclass(frozen=True, eq=False)
class Layers:
    """A photo at its own size, upright, with what a cut-out needs to look the same."""

    colours: Pixels
    """RGB in the photo's own colour space, with transparency not applied."""
    alpha: Pixels | None = None
    """None if the photo is opaque."""
    profile: bytes | None = None
    """The ICC profile of `colours`, or None for sRGB."""

    @cached_property
    def visible(self) -> Pixels:
        """`colours` as a viewer shows them, on grey."""
        return _on_backdrop(self.colours, self.alpha)


def read_header(photo: Path | bytes) -> Header:
    """Read a photo's size without decoding it."""
    with open_image(photo) as image:
        orientation = Image.Image.getexif(image).get(_ORIENTATION, 1)  # PNG's own method decodes the file
        swapped = orientation in SIDEWAYS and image.format != "TIFF"  # which Pillow has swapped already
        return Header((image.height, image.width) if swapped else image.size, orientation)


def read_picture(photo: Photo, side: int) -> Picture:
    """Read a photo at the network's size, decoding no more of it than that needs."""
    if isinstance(photo, np.ndarray):
        return Picture(shrink(checked_array(photo), side), (photo.shape[1], photo.shape[0]))
    with open_image(photo) as image:
        width, height = image.size
        # A draft changes the image in place, which a caller's own image must be spared.
        draft = None if image is photo else image.draft("RGB", (side, side))
        rgb, alpha, profile = _decode(image, photo)
        orientation = image.getexif().get(_ORIENTATION, 1)
        extent = draft[1][2:] if draft else rgb.size
        if alpha is not None:  # before any averaging, which would mix hidden pixels in
            rgb = Image.fromarray(_on_backdrop(np.asarray(rgb), alpha))
            alpha = turn_upright(shrink(alpha, side), orientation)
        if (factor := min(rgb.size) // (2 * side)) > 1:
            rgb, extent = rgb.reduce(factor), (extent[0] / factor, extent[1] / factor)
        pixels = to_srgb(shrink(np.asarray(rgb), side, extent), profile)
    size = (height, width) if orientation in SIDEWAYS else (width, height)
    return Picture(turn_upright(pixels, orientation), size, alpha)


def read_layers(photo: Photo) -> Layers:
    """Read a photo at its own size, keeping its transparency and its colour space."""
    if isinstance(photo, np.ndarray):
        return Layers(checked_array(photo))
    with open_image(photo) as image:
        rgb, alpha, profile = _decode(image, photo)
        orientation = image.getexif().get(_ORIENTATION, 1)
        upright_alpha = None if alpha is None else turn_upright(alpha, orientation)
        return Layers(turn_upright(_as_array(rgb), orientation), upright_alpha, profile)


def read_full(photo: Photo) -> Pixels:
    """Read a photo as upright sRGB at its own size, on grey where it is transparent."""
    layers = read_layers(photo)
    return to_srgb(layers.visible, layers.profile)


def read_alpha(photo: Photo) -> Pixels | None:
    """A photo's upright alpha, or None if it is opaque. A format without alpha is not decoded."""
    if isinstance(photo, np.ndarray):
        return None
    with open_image(photo) as image:
        if not image.has_transparency_data:
            return None
    return read_layers(photo).alpha


def shrink(pixels: Pixels, side: int, extent: tuple[float, float] | None = None) -> Pixels:
    """Stretch to a square by averaging. `extent` is the true size, if the last pixels are partial."""
    width, height = extent or (pixels.shape[1], pixels.shape[0])
    if max(width, height) > max(_THIN * min(width, height), 2 * side):  # the square below would dwarf the photo
        smaller = min(pixels.shape[1], side), min(pixels.shape[0], side)
        return np.asarray(cv2.resize(cv2.resize(pixels, smaller, interpolation=cv2.INTER_AREA), (side, side)), np.uint8)
    while min(width, height) >= 2 * side and max(width, height) > 4 * side:  # the one reduction that is vectorised
        pixels = np.asarray(cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA), np.uint8)
        width, height = min(width / 2, pixels.shape[1]), min(height / 2, pixels.shape[0])
    # Bilinear sampling holds up to 2×, and averaging whole blocks is far quicker than a general filter.
    span = side * math.ceil(max(width, height) / (2 * side))
    sampled = cv2.resize(pixels, None, fx=span / width, fy=span / height)[:span, :span]
    return np.asarray(cv2.resize(sampled, (side, side), interpolation=cv2.INTER_AREA), np.uint8)


def checked_array(array: Pixels) -> Pixels:
    if array.dtype != np.uint8:
        raise InputError(f"an array's dtype must be uint8, not {array.dtype}")
    if array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InputError(f"an array's shape must be (height, width, 3) in RGB order, not {array.shape}")
    return array


def _decode(image: Image.Image, photo: Photo) -> tuple[Image.Image, Pixels | None, bytes | None]:
    """The RGB image, its alpha unless it is opaque, and its profile unless it is sRGB."""
    deep_colour = image is not photo and _has_deep_colour(image)
    image.load()
    profile, alpha = profile_of(image), None
    if image.mode in ("I", "F") and image.format != "PPM":
        raise ValueError("32-bit pixels have no fixed white level; save the photo with 8 or 16 bits")
    if image.mode.startswith("I"):  # converting 16-bit grey would clip it to white
        values = np.asarray(image)
        if "transparency" in image.info:
            alpha = (values != image.info["transparency"]) * np.uint8(255)
        image = Image.fromarray(_eight_bits(values))
    elif image.has_transparency_data:
        image = image if image.mode in ("RGBA", "LA") else image.convert("RGBA")
        alpha = np.asarray(image.getchannel("A"))
    if deep_colour and np.asarray(image)[..., :3].max() < 64:
        image = _with_low_bits(photo) or image
    rgb, profile = as_rgb(image, profile)
    return rgb, None if alpha is None or alpha.min() == 255 else alpha, profile


def _as_array(rgb: Image.Image) -> Pixels:
    pixels = np.empty((rgb.height, rgb.width, 3), np.uint8)
    for band in bands(rgb.height, 3 * rgb.width):
        pixels[band] = np.asarray(rgb.crop((0, band.start, rgb.width, band.stop)))
    return pixels


def _has_deep_colour(image: Image.Image) -> bool:
    """Whether the undecoded file has 16 bits a colour, of which Pillow keeps the upper eight."""
    return image.format in ("PNG", "TIFF") and image.mode in ("RGB", "RGBA") and ";16" in str(vars(image)["tile"][:1])


def _with_low_bits(photo: Photo) -> Image.Image | None:
    data = Path(photo).read_bytes() if isinstance(photo, str | PathLike) else photo
    assert isinstance(data, bytes)
    values = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    return None if values is None else Image.fromarray(_eight_bits(values[..., 2::-1]))


def _eight_bits(values: Array) -> Pixels:
    """Industrial cameras put 10, 12 or 14 bits into 16 unscaled, and the file does not say so."""
    bits = max(8, 2 * math.ceil(int(values.max()).bit_length() / 2))
    if bits < 16 and not (values % 257).any():  # a dark picture that was widened from 8 bits
        bits = 16
    return np.asarray(values >> (bits - 8), np.uint8)


def _on_backdrop(colours: Pixels, alpha: Pixels | None) -> Pixels:
    if alpha is None:
        return colours
    backdrop = Image.new("RGB", alpha.shape[::-1], (BACKDROP,) * 3)
    backdrop.paste(Image.fromarray(colours), mask=Image.fromarray(alpha))
    return np.asarray(backdrop)


def turn_upright(pixels: Pixels, orientation: int) -> Pixels:
    """Apply an EXIF orientation."""
    if orientation == 1:
        return pixels
    image = Image.fromarray(pixels)
    image.getexif()[_ORIENTATION] = orientation
    return np.asarray(ImageOps.exif_transpose(image))
