"""Opens an image file with Pillow, without changing Pillow's limit or formats for the host program."""

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from os import PathLike, fspath
from pathlib import Path
from typing import IO

from PIL import Image

from cafcn_deploy.errors import InputError
from cafcn_deploy.types import Photo, Size

MAX_PIXELS = 256_000_000
# Only these decoders see a file: Pillow would otherwise hand PostScript named .jpg to Ghostscript.
_PLUGINS = ("Jpeg", "Png", "WebP", "Avif", "Tiff", "Bmp", "Gif", "Ppm")
_OTHER_FORMAT = (SyntaxError, IndexError, TypeError, struct.error)  # how a plugin declines a file
_reading = ContextVar("reading", default=False)


@contextmanager
def open_image(photo: Photo) -> Iterator[Image.Image]:
    """Open a photo undecoded. Whatever then goes wrong with it becomes an `InputError` that names it."""
    token = _reading.set(True)
    try:
        if isinstance(photo, Image.Image):
            yield _within_limit(photo)
        elif isinstance(photo, bytes | str | PathLike):
            # Given a path, Pillow maps the file and misreads rotated grey TIFFs.
            file = io.BytesIO(photo) if isinstance(photo, bytes) else Path(photo).open("rb")  # noqa: SIM115
            with file, _identify(file) as image:
                yield _within_limit(image)
        else:
            raise InputError(f"a photo is a path, bytes, a Pillow image or an array, not {type(photo).__name__}")
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, RuntimeError) as error:
        raise InputError(f"{_label(photo)}: {getattr(error, 'strerror', None) or str(error).strip()}") from error
    finally:
        _reading.reset(token)


def _label(photo: Photo) -> str:
    if isinstance(photo, bytes):
        return f"a photo of {len(photo)} bytes"
    return fspath(photo) if isinstance(photo, str | PathLike) else "a Pillow image"


def _identify(file: IO[bytes]) -> Image.Image:
    """`Image.open` for our formats alone, without registering HEIC."""
    prefix = file.read(16)
    for plugin in _PLUGINS:
        import_module(f"PIL.{plugin}ImagePlugin")
        factory, accepts = Image.OPEN[plugin.upper()]
        if accepts and accepts(prefix):
            file.seek(0)
            try:
                return factory(file, "")
            except _OTHER_FORMAT:
                continue
    if prefix[4:8] == b"ftyp":
        from pillow_heif import HeifImageFile

        file.seek(0)
        try:
            heif: Image.Image = HeifImageFile(file)
        except _OTHER_FORMAT:
            pass
        else:
            return heif
    raise ValueError("not a photo in a known format")


def _within_limit(image: Image.Image) -> Image.Image:
    _check_size(image.size)
    if not image.width * image.height:
        raise ValueError("it has no pixels")
    return image


def _check_size(size: Size, **options: bool) -> None:
    """Pillow's decoders call this. Its own limit, which refuses a phone's 200 MP, is global, so the host keeps that."""
    if not _reading.get():
        _pillows_check(size, **options)
    elif size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"over the limit of {MAX_PIXELS // 10**6} MP")


_pillows_check = Image._decompression_bomb_check
Image._decompression_bomb_check = _check_size
