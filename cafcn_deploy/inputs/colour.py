"""Colour profiles: which one an image has, and conversion to the sRGB that the models were trained on."""

import io
import struct
from functools import lru_cache
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from cafcn_deploy.types import Pixels

if TYPE_CHECKING:
    from PIL.ImageCms import ImageCmsTransform

_MODES = {b"RGB ": "RGB", b"GRAY": "L", b"CMYK": "CMYK"}
# HEIF may name its primaries by an H.273 code. These are red, green and blue in XYZ under D50, as ICC wants them.
_PRIMARIES = {
    9: ((0.6735, 0.2790, -0.0019), (0.1657, 0.6753, 0.0300), (0.1250, 0.0456, 0.7968)),  # BT.2020
    12: ((0.5151, 0.2412, -0.0011), (0.2920, 0.6922, 0.0419), (0.1571, 0.0666, 0.7841)),  # Display P3
}


def profile_of(image: Image.Image) -> bytes | None:
    """The image's ICC profile, if it has one."""
    if profile := image.info.get("icc_profile"):
        return profile if isinstance(profile, bytes) else None
    primaries = (image.info.get("nclx_profile") or {}).get("color_primaries")
    return _profile_with(primaries) if primaries in _PRIMARIES else None


def as_rgb(image: Image.Image, profile: bytes | None) -> tuple[Image.Image, bytes | None]:
    """An RGB image, and its profile unless that is sRGB. Grey and CMYK go through their profile to sRGB."""
    transform = _transform(profile) if profile else None
    if transform and transform.input_mode == "CMYK" == image.mode:
        return transform.apply(image), None
    if transform and transform.input_mode == "L" and image.mode in ("L", "LA"):
        return transform.apply(image.getchannel("L")), None
    rgb = image if image.mode == "RGB" else image.convert("RGB")
    return rgb, profile if transform and transform.input_mode == "RGB" else None


def to_srgb(pixels: Pixels, profile: bytes | None) -> Pixels:
    """`profile` is an RGB one, as `as_rgb` returns."""
    transform = _transform(profile) if profile else None
    return np.asarray(transform.apply(Image.fromarray(pixels))) if transform else pixels


@lru_cache(maxsize=16)
def _transform(profile: bytes) -> "ImageCmsTransform | None":
    """None for a profile that changes nothing, and for a damaged one, which viewers ignore too."""
    from PIL import ImageCms

    mode = _MODES.get(profile[16:20])
    if mode is None:
        return None
    try:
        # Without its one-pixel cache, a transform can be shared by threads.
        transform = ImageCms.buildTransform(
            io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB", flags=ImageCms.Flags.NOCACHE
        )
    except ImageCms.PyCMSError:
        return None
    lattice = np.stack(np.meshgrid(*[np.arange(0, 256, 51, dtype=np.uint8)] * 3), -1).reshape(1, -1, 3)
    probe = Image.fromarray(lattice).convert(mode)
    change = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"))
    return transform if np.abs(change).mean() > 0.5 else None


@lru_cache
def _profile_with(primaries: int) -> bytes:
    """The sRGB profile with other primaries."""
    from PIL import ImageCms

    profile = bytearray(ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes())
    for tag, xyz in zip((b"rXYZ", b"gXYZ", b"bXYZ"), _PRIMARIES[primaries], strict=True):
        (start,) = struct.unpack_from(">I", profile, profile.index(tag) + 4)
        struct.pack_into(">3i", profile, start + 8, *(round(value * 65536) for value in xyz))
    return bytes(profile)
