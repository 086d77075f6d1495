"""Writes a mask as PNG. General encoders take five times as long, which for a mask is an eighth of the whole run."""

import struct

import numpy as np
from isal import isal_zlib

from cafcn_deploy.types import Pixels

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_GREY, _FILTER_UP = 0, 2


def encode_grey(mask: Pixels) -> bytes:
    height, width = mask.shape
    rows = np.empty((height, 1 + width), np.uint8)
    rows[:, 0], rows[0, 1:] = _FILTER_UP, mask[0]
    np.subtract(mask[1:], mask[:-1], out=rows[1:, 1:])
    header = struct.pack(">IIBB3x", width, height, 8, _GREY)
    return _SIGNATURE + _chunk(b"IHDR" + header) + _chunk(b"IDAT" + isal_zlib.compress(rows.data, 1)) + _chunk(b"IEND")


def _chunk(tagged: bytes) -> bytes:
    return struct.pack(">I", len(tagged) - 4) + tagged + struct.pack(">I", isal_zlib.crc32(tagged))
