"""Pictures made from a photo and its result. Colour is RGB until it is encoded."""

import io
from collections.abc import Sequence

import cv2
import numpy as np
from PIL import Image

from cafcn_deploy.outputs.png import encode_png
from cafcn_deploy.types import Array, Pixels

TILE = 192
_TINT = (0, 255, 140)
_COLUMNS = 8
_LONGEST_JPEG = 65_500


def overlay(photo: Pixels, mask: Pixels) -> Pixels:
    """The object tinted, on a dimmed background."""
    inside = cv2.transform(photo, np.column_stack([0.6 * np.eye(3), 0.4 * np.array(_TINT)]))
    outside = cv2.convertScaleAbs(photo, alpha=0.6)
    share = cv2.cvtColor(mask, cv2.COLOR_GRAY2RGB)
    blend = cv2.add(
        cv2.multiply(inside, share, scale=1 / 255), cv2.multiply(outside, cv2.bitwise_not(share), scale=1 / 255)
    )
    return np.asarray(blend, np.uint8)


def cutout(photo: Pixels, mask: Pixels, own_alpha: Pixels | None = None) -> Pixels:
    """RGBA, never more opaque than the photo. What is transparent is blanked, so the file does not carry it."""
    alpha = mask if own_alpha is None else np.minimum(mask, own_alpha)
    rgba = cv2.cvtColor(photo, cv2.COLOR_RGB2RGBA)
    rgba[..., 3] = alpha
    return np.asarray(cv2.bitwise_and(rgba, rgba, mask=alpha), np.uint8)


def heat_map(photo: Pixels, attention: Array) -> Pixels:
    levels = cv2.resize(cv2.convertScaleAbs(attention, alpha=255), photo.shape[1::-1], interpolation=cv2.INTER_CUBIC)
    heat = cv2.cvtColor(cv2.applyColorMap(levels, cv2.COLORMAP_INFERNO), cv2.COLOR_BGR2RGB)
    return np.asarray(cv2.addWeighted(photo, 0.35, heat, 0.65, 0), np.uint8)


def tile(square: Pixels, mask: Pixels, size: tuple[int, int]) -> Pixels:
    """A contact sheet's cell: the photo in its own proportions, above its overlay."""
    width, height = (max(1, round(length * (TILE - 4) / max(size))) for length in size)
    photo, mask = (
        np.asarray(cv2.resize(part, (width, height), interpolation=cv2.INTER_AREA), np.uint8) for part in (square, mask)
    )
    cell = np.full((2, TILE, TILE, 3), 32, np.uint8)
    top, left = (TILE - height) // 2, (TILE - width) // 2
    cell[:, top : top + height, left : left + width] = photo, overlay(photo, mask)
    return cell.reshape(2 * TILE, TILE, 3)


def contact_sheet(tiles: Sequence[Pixels]) -> Pixels:
    columns = min(len(tiles), _COLUMNS)
    cells = [*tiles, *[np.full_like(tiles[0], 32)] * (-len(tiles) % columns)]
    return np.vstack([np.hstack(cells[start : start + columns]) for start in range(0, len(cells), columns)])


def encode(picture: Pixels, suffix: str, profile: bytes | None = None) -> bytes:
    """A PNG or JPEG file's bytes, with the picture's ICC profile. A mask is always PNG."""
    if picture.ndim == 2 or suffix == ".png":
        return encode_png(picture, profile)
    image, file = Image.fromarray(picture), io.BytesIO()
    image.thumbnail((_LONGEST_JPEG, _LONGEST_JPEG))
    image.save(file, "JPEG", quality=90, icc_profile=profile)
    return file.getvalue()
