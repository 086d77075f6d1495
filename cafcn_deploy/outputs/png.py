"""Writes PNG. General encoders take five times as long, which for a mask is an eighth of the whole run."""

import struct
from collections.abc import Iterator

import numpy as np
from isal import isal_zlib

from cafcn_deploy.bands import bands
from cafcn_deploy.types import Pixels

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels
_FILTER_UP = 2


def encode_png(picture: Pixels, profile: bytes | None = None) -> bytes:
    """`picture` is grey, RGB or RGBA, and `profile` its ICC profile."""
    height, width = picture.shape[:2]
    lines = picture.reshape(height, -1)
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, 8, _COLOUR_TYPES[lines.shape[1] // width])]
    if profile:
        chunks.append(b"iCCPICC profile\0\0" + isal_zlib.compress(profile))
    chunks += [*(b"IDAT" + piece for piece in _compressed(lines) if piece), b"IEND"]
    return b"".join([_SIGNATURE, *map(_framed, chunks)])


def _compressed(lines: Pixels) -> Iterator[bytes]:
    compressor, above = isal_zlib.compressobj(1), np.zeros_like(lines[0])
    for band in bands(*lines.shape):
        part = lines[band]
        rows = np.empty((len(part), 1 + lines.shape[1]), np.uint8)
        rows[:, 0], rows[0, 1:], above = _FILTER_UP, part[0] - above, part[-1]
        np.subtract(part[1:], part[:-1], out=rows[1:, 1:])
        yield compressor.compress(rows.data)
    yield compressor.flush()


def _framed(tagged: bytes) -> bytes:
    return struct.pack(">I", len(tagged) - 4) + tagged + struct.pack(">I", isal_zlib.crc32(tagged))
