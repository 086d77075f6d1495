"""The one photo reader and resizer, shared by training, calibration, evaluation and `run`."""

from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path

import cv2
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from cafcn_deploy.errors import InputError
from cafcn_deploy.types import Photo, Picture, Pixels

MAX_PIXELS = 256_000_000
# Only these decoders see a file: Pillow would otherwise hand PostScript named .jpg to Ghostscript.
_FORMATS = ("JPEG", "PNG", "HEIF", "WEBP", "AVIF", "TIFF", "BMP", "GIF", "PPM")
_ORIENTATION = ExifTags.Base.Orientation

pillow_heif.register_heif_opener()
if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit refuses a phone's 200 MP
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_PIXELS)


def read_picture(photo: Photo, side: int) -> Picture:
    """Read a photo at the network's size, decoding no more of it than that needs."""
    if isinstance(photo, np.ndarray):
        return Picture(shrink(_checked(photo), side), (photo.shape[1], photo.shape[0]))
    with open_image(photo) as image:
        width, height = image.size
        # A draft changes the image in place, which a caller's own image must be spared.
        draft = None if image is photo else image.draft("RGB", (side, side))
        image.load()
        orientation = image.getexif().get(_ORIENTATION, 1)
        extent = draft[1][2:] if draft else image.size
        rgb = _as_rgb(image)
        if (factor := min(image.size) // (2 * side)) > 1:
            rgb, extent = rgb.reduce(factor), (extent[0] / factor, extent[1] / factor)
        pixels = shrink(np.asarray(rgb), side, extent)
    size = (height, width) if orientation in (5, 6, 7, 8) else (width, height)
    return Picture(_upright(pixels, orientation), size)


def read_full(photo: Photo) -> Pixels:
    """Read a photo as upright RGB at its own size."""
    if isinstance(photo, np.ndarray):
        return _checked(photo)
    with open_image(photo) as image:
        image.load()
        return _upright(np.asarray(_as_rgb(image)), image.getexif().get(_ORIENTATION, 1))


def shrink(pixels: Pixels, side: int, extent: tuple[float, float] | None = None) -> Pixels:
    """Stretch to a square by averaging. `extent` is the true size, if the last pixels are partial."""
    width, height = extent or (pixels.shape[1], pixels.shape[0])
    # Bilinear sampling holds up to 2×, and averaging whole blocks is far quicker than a general filter.
    blocks = max(1, int(np.ceil(max(width, height) / (2 * side))))
    span = side * blocks
    sampled = cv2.resize(pixels, None, fx=span / width, fy=span / height)[:span, :span]
    return np.asarray(cv2.resize(sampled, (side, side), interpolation=cv2.INTER_AREA), np.uint8)


@contextmanager
def open_image(photo: Photo) -> Iterator[Image.Image]:
    """Open a photo undecoded. Whatever then goes wrong with it becomes an `InputError` that names it."""
    try:
        if isinstance(photo, Image.Image):
            yield _within_limit(photo)
        elif not isinstance(photo, str | PathLike):
            raise InputError(f"a photo is a path, a Pillow image or an array, not {type(photo).__name__}")
        else:
            # Given a path, Pillow maps the file and misreads rotated grey TIFFs.
            with Path(photo).open("rb") as file, Image.open(file, formats=_FORMATS) as image:
                yield _within_limit(image)
    except InputError:
        raise
    except UnidentifiedImageError as error:
        raise InputError(f"{photo}: not a photo in a known format") from error
    except Image.DecompressionBombError as error:
        raise InputError(f"{photo}: over the limit of {MAX_PIXELS // 10**6} MP") from error
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"{photo}: {getattr(error, 'strerror', None) or str(error).strip()}") from error


def _within_limit(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    return image


def _checked(array: Pixels) -> Pixels:
    if array.dtype != np.uint8:
        raise InputError(f"an array's dtype must be uint8, not {array.dtype}")
    if array.ndim != 3 or array.shape[2] != 3 or not array.size:
        raise InputError(f"an array's shape must be (height, width, 3) in RGB order, not {array.shape}")
    return array


def _as_rgb(image: Image.Image) -> Image.Image:
    if image.mode in ("I", "F") and image.format != "PPM":
        raise ValueError("32-bit pixels have no fixed white level; save the photo with 8 or 16 bits")
    if image.mode.startswith("I"):  # converting 16-bit grey would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode == "P":  # the direct conversion warns about palettes with transparency
        image = image.convert("RGBA")
    return image if image.mode == "RGB" else image.convert("RGB")


def _upright(pixels: Pixels, orientation: int) -> Pixels:
    if orientation == 1:
        return pixels
    image = Image.fromarray(pixels)
    image.getexif()[_ORIENTATION] = orientation
    return np.asarray(ImageOps.exif_transpose(image))
