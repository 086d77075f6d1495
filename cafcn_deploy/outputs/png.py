"""Writes PNG. General encoders take five times as long, which for a mask is an eighth of the whole run."""

import struct

import numpy as np
from isal import isal_zlib

from cafcn_deploy.types import Pixels

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_COLOUR_TYPES = {1: 0, 3: 2, 4: 6}  # by the number of channels
_FILTER_UP = 2


def encode_png(picture: Pixels, profile: bytes | None = None) -> bytes:
    """`picture` is grey, RGB or RGBA, and `profile` its ICC profile."""
    height, width = picture.shape[:2]
    lines = picture.reshape(height, -1)
    rows = np.empty((height, 1 + lines.shape[1]), np.uint8)
    rows[:, 0], rows[0, 1:] = _FILTER_UP, lines[0]
    np.subtract(lines[1:], lines[:-1], out=rows[1:, 1:])
    chunks = [b"IHDR" + struct.pack(">IIBB3x", width, height, 8, _COLOUR_TYPES[lines.shape[1] // width])]
    if profile:
        chunks.append(b"iCCPICC profile\0\0" + isal_zlib.compress(profile))
    chunks += [b"IDAT" + isal_zlib.compress(rows.data, 1), b"IEND"]
    return b"".join([_SIGNATURE, *map(_framed, chunks)])


def _framed(tagged: bytes) -> bytes:
    return struct.pack(">I", len(tagged) - 4) + tagged + struct.pack(">I", isal_zlib.crc32(tagged))
